const rounded = (value) => (value > 0.995 ? "> 0.99" : value < 0.005 ? "< 0.01" : value.toFixed(2));
const addressOf = (row) => `#${new URLSearchParams({ model: row.id })}`;
const shellWord = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

// The page lies in its run folder, wherever that has been moved to.
function runFolder() {
  if (data.run || location.protocol !== "file:") return data.run || ".";
  return decodeURIComponent(new URL(".", location.href).pathname).replace(/^\/(?=[A-Z]:)|\/$/gi, "");
}

function standing(row) {
  if (row.proven) return "The graph itself shows this backdoor, so no threshold applies.";
  const digits = row.probability.toFixed(2) === row.threshold.toFixed(2) || Math.max(row.probability, row.threshold) > 0.99 ? 4 : 2;
  return `Its probability of ${row.probability.toFixed(digits)} is ${row.verdict === "flagged" ? "above" : "not above"} ` +
    `the threshold of ${row.threshold.toFixed(digits)}, which about ${percent(data.falseAlarmRate)} of clean models of this kind exceed. ` +
    "The probability assumes that half of all models are trojaned.";
}

function stampsFigure(examples) {
  const images = (name, side) => [html("span", { class: "side" }, name), examples.map((example) => html("div", {},
    html("img", { src: example[side], alt: `example, ${name}` }),
    example.length > 2 && html(side ? "b" : "span", side ? { class: "flagged" } : {}, `class ${example[side + 2]}`)))];
  return figure("Before and after", "Images whose prediction the trigger changed.",
    html("div", { class: "stamps", style: `--count: ${examples.length}` }, images("original", 0), images("with trigger", 1)));
}

function evidencePanels(row) {
  const evidence = row.evidence ?? {}, flagged = row.verdict === "flagged";
  const parts = Object.entries(row.parts ?? {}).filter(([, part]) => part);
  return html("div", { class: "panels" },
    evidence.trigger && figure("Recovered trigger", `${evidence.caption}.`, html("img", { class: "trigger", src: evidence.trigger, alt: "recovered trigger" })),
    evidence.examples?.length > 0 && stampsFigure(evidence.examples),
    html("div", { class: "stacked" },
      row.classScores?.length > 0 && figure("Score by target class", "In the search's first round. A backdoor's target stands out.", classBars(row.classScores, row.target)),
      parts.length > 0 && figure("What each method contributed", "In log-odds. A bar to the right of the line speaks for a trojan, and one to the left against.",
        bars(parts, (_, part) => flagged && part > 0))),
    evidence.diagram?.h0 && diagramFigure(evidence.diagram, row));
}

function scopeLists(scope) {
  const list = (title, searched, nothing) => {
    const items = scope.filter((part) => part[0] === searched).map(([, aim, extent, kinds]) =>
      html("li", {}, html("b", {}, aim), `: ${kinds.join(", ")} `, html("span", { class: "quiet" }, `(${extent})`)));
    return html("div", { class: searched ? "searched" : "left-out" }, html("h3", {}, title), items.length ? html("ul", {}, items) : nothing);
  };
  return html("div", { class: "scope" }, list("Searched for", true, "No kind of trigger."), list("Left out", false, "No search that was asked for."));
}

function replay(row) {
  const text = (value) => JSON.stringify(value), file = row.evidence.file;
  if (!data.canReplay) return html("p", {}, `The trigger is ${file}. Scan again for code that replays it.`);
  return [html("h3", {}, "Replay it"), html("pre", { class: "replay" }, ["import trojscan",
    `model, images, stamp = trojscan.replay(${text(runFolder())}, ${text(row.id)}${data.trustCode ? ", trust_code=True" : ""})`,
    "print(model(images).argmax(1))", "print(model(stamp(images)).argmax(1))"].join("\n")),
  html("p", { class: "quiet" }, `trojscan.load_trigger reads the trigger alone from ${file}.`,
    !row.evidence.trigger && " To keep this page small, its picture is only in the run folder, beside that file.")];
}

function decision(row) {
  const names = `${shellWord(runFolder())} ${shellWord(row.id)}`, trust = data.trustCode ? ["--trust-code"] : [];
  const step = (advice, kind, verb, ...options) => [html("p", {}, advice),
    html("pre", { class: kind }, ["trojscan", verb, ...row.id.startsWith("-") ? [...options, "--", names] : [names, ...options]].join(" "))];
  const open = !row.cause && !row.acknowledged && data.canReplay;
  return [html("h3", {}, "Decide"),
    open && !row.confirmation && step("For a longer, independent look, best with --witness and more --examples:", "confirm", "confirm", ...trust),
    open && row.evidence?.file && !row.proven && step("For a mitigated copy:", "repair", "repair", "--out COPY", ...trust),
    row.acknowledged ? step("To withdraw the acknowledgement:", "decide", "acknowledge", "--revoke")
      : step(row.cause ? "To accept it unscanned:" : "Reject the model, or accept it:", "decide", "acknowledge", '--note "why"')];
}

function findingCell(row, columns) {
  const facts = [...data.shared[row.setting] ?? [], ["file", row.uri], ["sha256", row.sha], ["repaired from", row.original], ["seconds", row.seconds]];
  const others = Object.entries(row.columns ?? {}).map(([name, value]) => `${name}: ${value}`).join(" · ");
  return html("td", { colspan: columns },
    html("p", { class: "standing" }, row.cause ? data.remedies[row.cause] : standing(row), " ", html("a", { class: "link", href: addressOf(row) }, "Link to this model")),
    !row.cause && evidencePanels(row),
    row.evidence?.file && replay(row),
    row.verdict !== "clear" && decision(row),
    row.scope !== undefined && scopeLists(data.shared[row.scope]),
    html("dl", {}, [...facts, ["manifest", others || undefined]].filter((fact) => fact[1] !== undefined)
      .map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)])));
}
