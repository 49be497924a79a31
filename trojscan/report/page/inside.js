// What `trojscan explain` adds. Red is kept for a flagged model's suspected target.
function barcodeFigure(diagram, row) {
  const top = latestDeath(diagram), x = (value) => 10 + (240 * value) / top;
  const rows = [...diagram.h0.slice(0, 20).map((pair) => [pair, BLUE]), ...diagram.h1.slice(0, 25).map((pair) => [pair, PURPLE])];
  return figure("Barcode", ["The same groups and loops as bars, the longest-lived first. A backdoor's trigger ties the groups together, which shortens the blue bars. ", counted(row, "topology")],
    canvas(260, 214, rows.map(([[birth, death], colour], place) => line(x(birth), 4 * place + 3, x(death), 4 * place + 3, colour, { "stroke-width": 2.5 })),
      [0, top].map((tick) => label(x(tick), 200, tick)), label(130, 200, "1 − correlation")));
}

// Layers are columns and neurons lie along them; each group of edges gets a colour.
function layerGraph(layers, groups) {
  const colours = [BLUE, PURPLE, GREEN, AMBER, GREY], step = Math.ceil(layers / 12);
  const x = (layer) => 14 + (312 * layer) / Math.max(1, layers - 1), y = (place) => 6 + 200 * place;
  return canvas(340, 236,
    Array.from({ length: layers }, (_, layer) => [line(x(layer), 6, x(layer), 206, LINE), layer % step === 0 && label(x(layer), 219, layer)]),
    label(170, 233, "layer"),
    groups.map((edges, group) => edges.map(([a, aPlace, b, bPlace]) => svg("path", {
      d: `M${x(a)},${y(aPlace)} Q${(x(a) + x(b)) / 2 + (a === b ? 12 : 0)},${(y(aPlace) + y(bPlace)) / 2} ${x(b)},${y(bPlace)}`,
      fill: "none", stroke: colours[group % colours.length], opacity: 0.7,
    }))));
}

function insidePanels(inside, row) {
  const picture = (src, alt) => html("img", { class: "matrix", src, alt }), { shortcuts, located } = inside;
  const byClass = (scores) => classBars(scores.slice(0, 12), row.target);
  return [
    html("p", {}, row.verdict === "flagged" ? "These pictures give context; the evidence is the finding above."
      : "This model is clear. Every model has a strongest class, a longest loop and a longest link, so these pictures are no finding."),
    html("div", { class: "panels" },
      figure("Neuron correlation by layer", ["How alike each pair of neurons fires, from opposite (blue) to together (purple); lines divide the layers. ",
        "A backdoor can show as strong blocks far from the diagonal. ", counted(row, "corr")], picture(inside.correlation, "correlation matrix")),
      figure("Most persistent loops", ["Each colour is one loop of neurons that fire together. Zheng et al. saw a backdoor's loops tie early layers to late ones. ",
        counted(row)], layerGraph(inside.layers, inside.cycles)),
      figure("Shortcut links", [`The ${inside.deathEdges.length} longest links that join groups of neurons. These cross ${shortcuts.drawn.toFixed(2)} layers on average, `,
        `and all ${shortcuts.count} such links ${shortcuts.all.toFixed(2)}. Zheng et al. saw a backdoor add links that skip many layers; in trojscan's own trials it did not. `, counted(row)],
      layerGraph(inside.layers, [inside.deathEdges])),
      diagramFigure(inside.diagram, row), barcodeFigure(inside.diagram, row),
      figure("Two ways to one class (DL-TND)", [`Each pair of rows is one image's neurons when pushed to class ${inside.similarity[0][0]}: by one change shared by all images, and by its own. `,
        "With a backdoor both find the trigger, so the two rows match. ", counted(row, "dltnd")], picture(inside.activations, "activations")),
      figure("Their likeness by class (DL-TND)", ["In per cent. A backdoor's target stands clear of the other classes. ", counted(row, "dltnd")], byClass(inside.similarity)),
      figure("Rise of each class's score (DF-TND)", ["After an image is changed to excite the inner neurons. A backdoor's target rises far more than the rest. ",
        counted(row, "dftnd")], byClass(inside.rises)),
      located && figure("Place and size (DF-TND)", [`One small change that pushes every image to class ${located.target}. `,
        `It gathers in ${located.box[2]}×${located.box[3]} pixels from row ${located.box[0]}, column ${located.box[1]}. `,
        "With a backdoor that is the trigger's place, unless the network ignores places. ", counted(row, "dftnd")], picture(located.picture, "located pattern"))),
  ];
}
