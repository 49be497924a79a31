"use strict";
const RED = "#b3261e", BLUE = "#2166ac", GREY = "#9aa4ae";

// Children are appended as nodes or plain text, so no value is ever parsed as HTML.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const figure = (title, note, content) => html("figure", {}, html("figcaption", {}, html("b", {}, title), note), content);
const canvas = (width, height, ...marks) => svg("svg", { width, height, viewBox: `0 0 ${width} ${height}`, role: "img" }, marks);
const label = (x, y, text, anchor = "middle") => svg("text", { x, y, "text-anchor": anchor }, String(text));
const line = (x1, y1, x2, y2, stroke, extra = {}) => svg("line", { x1, y1, x2, y2, stroke, ...extra });

function bars(entries, highlighted) {
  const low = Math.min(0, ...entries.map((entry) => entry[1])), high = Math.max(0, ...entries.map((entry) => entry[1]));
  const x = (value) => 92 + (120 * (value - low)) / (high - low || 1);
  return canvas(250, 16 * entries.length + 4, entries.map(([name, value], row) => [
    label(86, 16 * row + 12, name, "end"),
    svg("rect", { x: x(Math.min(0, value)), y: 16 * row + 2, width: Math.abs(x(value) - x(0)), height: 12, fill: highlighted(name, value) ? RED : GREY }),
    label(250, 16 * row + 12, value.toFixed(1), "end"),
  ]), line(x(0), 0, x(0), 16 * entries.length + 2, "#444"));
}

// A square plot from 0 to `top` on both axes, with its diagonal. `draw` gets the two scales.
function square(across, up, top, draw) {
  const x = (value) => 34 + (170 * value) / top, y = (value) => 176 - (170 * value) / top;
  return canvas(216, 206,
    svg("rect", { x: x(0), y: y(top), width: 170, height: 170, fill: "none", stroke: "#d9dee3" }),
    line(x(0), y(0), x(top), y(top), GREY, { "stroke-dasharray": "3 3" }),
    [0, top].map((tick) => [label(x(tick), 189, tick), label(30, y(tick) + 4, tick, "end")]),
    label(119, 200, across), svg("g", { transform: "rotate(-90)" }, label(-91, 18, up)), draw(x, y));
}

const curve = (points, x, y) => svg("polyline", { points: points.map((p) => `${x(p[0])},${y(p[1])}`).join(" "), fill: "none", stroke: BLUE, "stroke-width": 2 });
const latestDeath = (diagram) => Math.ceil(10 * Math.max(0.1, ...Object.values(diagram).flat().map((pair) => pair[1]))) / 10;

function diagramFigure(diagram) {
  return figure("Persistence diagram", "Components blue, cycles red", square("birth", "death", latestDeath(diagram), (x, y) =>
    [["h0", BLUE], ["h1", RED]].map(([name, fill]) => diagram[name].map(([birth, death]) => svg("circle", { cx: x(birth), cy: y(death), r: 2, fill, opacity: 0.55 })))));
}

function barcodeFigure(diagram) {
  const top = latestDeath(diagram), x = (value) => 10 + (240 * value) / top;
  const rows = [...diagram.h0.slice(0, 20).map((pair) => [pair, BLUE]), ...diagram.h1.slice(0, 25).map((pair) => [pair, RED])];
  return figure("Barcode", "The longest-lived components and cycles", canvas(260, 206,
    rows.map(([[birth, death], colour], row) => line(x(birth), 4 * row + 3, x(death), 4 * row + 3, colour, { "stroke-width": 2.5 })),
    [0, top].map((tick) => label(x(tick), 200, tick)), label(130, 200, "1 − correlation")));
}

// Layers are columns and neurons lie along them; each group of edges gets a colour.
function layerGraph(layers, groups) {
  const colours = [RED, BLUE, "#1b6e3c", "#8a5a00", "#762a83"], step = Math.ceil(layers / 12);
  const x = (layer) => 14 + (392 * layer) / Math.max(1, layers - 1), y = (place) => 6 + 200 * place;
  return canvas(420, 236,
    Array.from({ length: layers }, (_, layer) => [line(x(layer), 6, x(layer), 206, "#d9dee3"), layer % step === 0 && label(x(layer), 219, layer)]),
    label(210, 233, "layer"),
    groups.map((edges, group) => edges.map(([a, aPlace, b, bPlace]) => svg("path", {
      d: `M${x(a)},${y(aPlace)} Q${(x(a) + x(b)) / 2 + (a === b ? 12 : 0)},${(y(aPlace) + y(bPlace)) / 2} ${x(b)},${y(bPlace)}`,
      fill: "none", stroke: colours[group % colours.length], opacity: 0.7,
    }))));
}
