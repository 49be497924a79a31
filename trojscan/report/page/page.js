const PAGE = 50, LEAST_HASH = 8;
const [search, verdict, more, body, notice] = ["#search", "#verdict", "#more", "#models tbody", "#notice"].map((name) => document.querySelector(name));
const sorters = [...document.querySelectorAll("[data-sort]")], labelled = sorters.some((button) => button.dataset.sort === "label");
const collator = new Intl.Collator(undefined, { numeric: true });
const view = { key: "urgency", direction: -1, open: new Set(), rows: [], shown: 0 };
const STATES = ["flagged", "clear", "unscanned", "acknowledged"], LABELS = ["clean", "trojaned"];

for (const row of data.rows) {
  const tier = row.acknowledged ? 0 : row.verdict === "clear" ? 1 : row.verdict === "flagged" ? 4 : row.cause === "unsafe" ? 3 : 2;
  row.urgency = 1e6 * tier + 1e3 * ({ confirmed: 1, dismissed: -1 }[row.confirmation] ?? 0) + (row.score ?? 0);
  row.text = [row.id, row.verdict, row.reason, row.acknowledgement, row.confirmation, LABELS[row.label], row.cause && `cause:${row.cause}`,
    ...row.changes ?? [], ...Object.values(row.columns ?? {})].join("\n").toLowerCase();
}

const isIn = (row, state) => row.verdict === state || (state === "acknowledged" && row.acknowledged);

// A closed row shows neither its path nor its hash, so those match only what looks like one.
function matches(row, word) {
  if (STATES.includes(word)) return isIn(row, word) || row.id.toLowerCase().includes(word);
  return row.text.includes(word) || (word.length >= LEAST_HASH && row.sha?.startsWith(word)) || (word.includes("/") && row.uri?.toLowerCase().includes(word));
}

function compare(first, second) {
  const a = first[view.key], b = second[view.key];
  if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
  return view.direction * (typeof a === "number" ? a - b : collator.compare(a, b));
}

function expand(element, row) {
  const open = view.open.has(row.id);
  element.setAttribute("aria-expanded", open);
  if (open) element.after(html("tr", { class: "finding" }, findingCell(row, sorters.length)));
  else if (element.nextSibling?.className === "finding") element.nextSibling.remove();
}

function addRow(row) {
  const tags = [row.acknowledged ? "acknowledged" : row.verdict !== "clear" && !row.fails && "passes the gate", row.confirmation, row.original && "mitigated", ...row.changes ?? []];
  const element = body.appendChild(html("tr", { class: row.acknowledged ? "row accepted" : "row", tabindex: 0 },
    html("td", { class: "id" }, row.id),
    html("td", { class: "verdict" }, html("b", { class: row.verdict }, row.verdict), tags.map((tag) => tag && html("span", { class: "tag" }, tag))),
    html("td", { class: "score" }, "probability" in row && [rounded(row.probability), !row.proven && html("span", { class: "tag" }, `threshold ${rounded(row.threshold)}`)]),
    html("td", { class: "target" }, row.target), labelled && html("td", { class: "label" }, LABELS[row.label]),
    html("td", { class: "reason" }, row.reason?.replace(/class (?=\d)/g, "class\u00a0"), [row.look, row.acknowledgement].map((words) => words && html("span", { class: "review" }, words)))));
  element.addEventListener("click", () => {
    if (!view.open.delete(row.id)) view.open.add(row.id);
    expand(element, row);
    remember();
  });
  element.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    element.click();
  });
  expand(element, row);
}

function showFirst(count) {
  const rows = view.rows.slice(0, count);
  rows.slice(view.shown).forEach(addRow);
  view.shown = Math.max(view.shown, rows.length);
  more.hidden = view.shown === view.rows.length;
  document.getElementById("shown").textContent = `${view.shown} of ${view.rows.length} shown`;
}

function refresh(count = PAGE) {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  view.rows = data.rows.filter((row) => (!verdict.value || isIn(row, verdict.value)) && words.every((word) => matches(row, word))).sort(compare);
  view.shown = 0;
  body.replaceChildren();
  for (const button of sorters) {
    button.parentNode.setAttribute("aria-sort", button.dataset.sort !== view.key ? "none" : view.direction > 0 ? "ascending" : "descending");
  }
  showFirst(count);
}

// The address holds the view, so that a reload or a colleague gets the same one.
function remember() {
  const visible = new Set(view.rows.slice(0, view.shown).map((row) => row.id));
  const state = [...view.open].filter((id) => visible.has(id)).map((id) => ["model", id]);
  state.push(["filter", search.value], ["verdict", verdict.value], ["sort", `${view.direction < 0 ? "-" : ""}${view.key}`], ["rows", view.shown > PAGE && view.shown]);
  history.replaceState(null, "", `#${new URLSearchParams(state.filter((pair) => pair[1]))}`);
}

function restore() {
  const state = new URLSearchParams(location.hash.slice(1)), sort = state.get("sort") ?? "-urgency", wanted = state.getAll("model");
  Object.assign(view, { key: sort.replace(/^-/, ""), direction: sort.startsWith("-") ? -1 : 1, open: new Set(wanted) });
  search.value = state.get("filter") ?? "";
  verdict.value = STATES.includes(state.get("verdict")) ? state.get("verdict") : "";
  refresh(Number(state.get("rows")) || PAGE);
  showFirst(view.rows.findLastIndex((row) => view.open.has(row.id)) + 1);
  const absent = wanted.filter((id) => !data.rows.some((row) => row.id === id));
  notice.textContent = absent.length ? `This audit has no model named ${absent.join(", ")}.` : "";
  const [first] = view.rows;
  if (!location.hash && !first.acknowledged && (first.verdict === "flagged" || data.rows.length === 1)) {
    view.open.add(first.id);
    expand(body.firstChild, first);
  }
  body.querySelectorAll(".row")[view.rows.findIndex((row) => row.id === wanted.at(-1))]?.scrollIntoView();
}

function change(apply) {
  return () => { apply(); view.open.clear(); refresh(); remember(); };
}

function onClick(attribute, apply) {
  for (const button of document.querySelectorAll(`[data-${attribute}]`)) button.addEventListener("click", change(() => apply(button.dataset[attribute])));
}

onClick("sort", (key) => Object.assign(view, { key, direction: key === view.key ? -view.direction : key === "score" ? -1 : 1 }));
onClick("verdict", (chosen) => { verdict.value = verdict.value === chosen ? "" : chosen; });
onClick("filter", (words) => { search.value = words; verdict.value = ""; search.scrollIntoView(); });
search.addEventListener("input", change(() => {}));
verdict.addEventListener("change", change(() => {}));
more.addEventListener("click", () => { showFirst(view.shown + Math.min(view.shown, 500)); remember(); });
addEventListener("hashchange", restore);
addEventListener("beforeprint", () => {
  showFirst(view.rows.length);
  for (const details of document.querySelectorAll("details")) details.open = true;
});
restore();

if (data.evaluation?.fused.auc != null) document.getElementById("curves").append(...evaluationFigures(data.evaluation));
if (data.inside) fill(document.getElementById("inside"), {}, insidePanels(data.inside, data.rows[0])).hidden = false;
