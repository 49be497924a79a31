const PAGE = 50;
const data = JSON.parse(document.getElementById("data").textContent);
const [search, verdict, more, body] = ["#search", "#verdict", "#more", "#models tbody"].map((name) => document.querySelector(name));
const collator = new Intl.Collator(undefined, { numeric: true });
const view = { key: "score", direction: -1, rows: [], shown: 0 };

for (const row of data.rows) {
  row.text = [row.id, row.uri, row.sha, row.reason, row.change, row.cause && `cause:${row.cause}`, ...Object.values(row.columns ?? {})].join("\n").toLowerCase();
}

function compare(first, second) {
  const a = first[view.key], b = second[view.key];
  if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
  return view.direction * (typeof a === "number" ? a - b : collator.compare(a, b));
}

function tableRow(row) {
  const tags = [row.acknowledged && "acknowledged", row.change].map((tag) => tag && html("span", { class: "tag" }, tag));
  const probability = row.probability > 0.995 ? "> 0.99" : row.probability < 0.005 ? "< 0.01" : row.probability?.toFixed(2);
  const element = html("tr", { class: "row", tabindex: 0, "aria-expanded": false },
    html("td", { class: "id" }, row.id), html("td", { class: "verdict" }, html("b", { class: row.verdict }, row.verdict), tags),
    html("td", { class: "score" }, probability), html("td", { class: "target" }, row.target), html("td", { class: "reason" }, row.reason.replace(/class (?=\d)/g, "class\u00a0")));
  element.addEventListener("click", () => {
    const open = element.getAttribute("aria-expanded") === "true";
    element.setAttribute("aria-expanded", !open);
    if (open) element.nextSibling.remove();
    else element.after(html("tr", { class: "finding" }, findingCell(row)));
  });
  element.addEventListener("keydown", (event) => event.key === "Enter" && element.click());
  return element;
}

function showMore() {
  const added = view.rows.slice(view.shown, view.shown + Math.max(PAGE, Math.min(view.shown, 500)));
  body.append(...added.map(tableRow));
  view.shown += added.length;
  more.hidden = view.shown === view.rows.length;
  document.getElementById("shown").textContent = `${view.shown} of ${view.rows.length} shown`;
}

function refresh() {
  const wanted = search.value.trim().toLowerCase();
  view.rows = data.rows.filter((row) => (!verdict.value || row.verdict === verdict.value) && row.text.includes(wanted)).sort(compare);
  view.shown = 0;
  body.replaceChildren();
  for (const button of document.querySelectorAll("[data-sort]")) {
    button.parentNode.setAttribute("aria-sort", button.dataset.sort !== view.key ? "none" : view.direction > 0 ? "ascending" : "descending");
  }
  showMore();
}

function onClick(attribute, change) {
  for (const button of document.querySelectorAll(`[data-${attribute}]`)) {
    button.addEventListener("click", () => { change(button.dataset[attribute]); refresh(); });
  }
}

onClick("sort", (key) => Object.assign(view, { key, direction: key === view.key ? -view.direction : key === "score" ? -1 : 1 }));
onClick("verdict", (chosen) => { verdict.value = verdict.value === chosen ? "" : chosen; });
onClick("cause", (cause) => { search.value = `cause:${cause}`; verdict.value = ""; search.scrollIntoView(); });
search.addEventListener("input", refresh);
verdict.addEventListener("change", refresh);
more.addEventListener("click", showMore);
refresh();
if (view.rows[0].evidence) body.firstChild.click();

if (data.curves?.roc.at(-1).every(Boolean)) {
  document.getElementById("curves").append(
    figure("ROC", "", square("false alarms", "trojans caught", 1, (x, y) => curve(data.curves.roc, x, y))),
    figure("Calibration", "", square("probability given", "share trojaned", 1, (x, y) => [curve(data.curves.calibration, x, y),
      data.curves.calibration.map(([given, found, count]) => svg("circle", { cx: x(given), cy: y(found), r: 3.5, fill: BLUE }, svg("title", {}, `${count} models`)))])));
}
if (data.depth) {
  const section = document.getElementById("depth");
  section.hidden = false;
  section.append(depthPanels(data.depth));
}
