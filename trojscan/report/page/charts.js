"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const [INK, RED, BLUE, GREY, LINE, GREEN, AMBER, PURPLE] =
  ["ink", "red", "blue", "grey", "line", "green", "amber", "purple"].map((name) => `var(--${name})`);

// Children are appended as nodes or plain text, so no value is ever parsed as HTML.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const figure = (title, note, content) => html("figure", {}, html("b", {}, title), content, html("figcaption", {}, note));
const canvas = (width, height, ...marks) => svg("svg", { width, height, viewBox: `0 0 ${width} ${height}`, role: "img" }, marks);
const label = (x, y, text, anchor = "middle") => svg("text", { x, y, "text-anchor": anchor }, String(text));
const line = (x1, y1, x2, y2, stroke, extra = {}) => svg("line", { x1, y1, x2, y2, stroke, ...extra });
const percent = (share) => `${+(100 * share).toFixed(1)}%`;

function bars(entries, highlighted) {
  const low = Math.min(0, ...entries.map((entry) => entry[1])), high = Math.max(0, ...entries.map((entry) => entry[1]));
  const x = (value) => 92 + (120 * (value - low)) / (high - low || 1);
  return canvas(250, 16 * entries.length + 4, entries.map(([name, value], row) => [
    label(86, 16 * row + 12, name, "end"),
    svg("rect", { x: x(Math.min(0, value)), y: 16 * row + 2, width: Math.abs(x(value) - x(0)), height: 12, fill: highlighted(name, value) ? RED : GREY }),
    label(250, 16 * row + 12, value.toFixed(1), "end"),
  ]), line(x(0), 0, x(0), 16 * entries.length + 2, INK));
}

const classBars = (scores, suspect) => bars(scores.map(([name, score]) => [`class ${name}`, score]), (name) => name === `class ${suspect}`);

// A square plot from 0 to `top` on both axes, with its diagonal. `draw` gets the two scales.
function square(across, up, top, side, draw) {
  const x = (value) => 44 + (side * value) / top, y = (value) => 8 + side - (side * value) / top;
  const steps = side > 200 ? 5 : 2, ticks = Array.from({ length: steps + 1 }, (_, step) => +((top * step) / steps).toFixed(2));
  return canvas(side + 56, side + 44,
    ticks.map((tick) => [line(x(tick), y(0), x(tick), y(top), LINE), line(x(0), y(tick), x(top), y(tick), LINE),
      label(x(tick), side + 23, tick), label(39, y(tick) + 4, tick, "end")]),
    line(x(0), y(0), x(top), y(top), GREY, { "stroke-dasharray": "3 3" }),
    label(x(top / 2), side + 39, across), svg("g", { transform: "rotate(-90)" }, label(-y(top / 2), 11, up)), draw(x, y));
}

const latestDeath = (diagram) => Math.ceil(10 * Math.max(0.1, ...Object.values(diagram).flat().map((pair) => pair[1]))) / 10;

function diagramFigure(diagram, row) {
  return figure("Persistence diagram", ["Each dot is a group (blue) or a loop (purple) of neurons that fire together. ",
    "A backdoor's trigger ties the groups together, which lowers the blue dots. ", counted(row, "topology")],
  square("birth", "death", latestDeath(diagram), 170, (x, y) => [["h0", BLUE], ["h1", PURPLE]].map(([name, fill]) =>
    diagram[name].map(([birth, death]) => svg("circle", { cx: x(birth), cy: y(death), r: 2, fill, opacity: 0.55 })))));
}

function counted(row, method) {
  const part = row.parts?.[method];
  return html("i", {}, part ? `It counted in the verdict: ${method} added ${part} to the log-odds.` : "It did not count in the verdict.");
}
