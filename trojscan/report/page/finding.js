function stampsFigure(examples) {
  return figure("Before and after", "Unseen images with the model's prediction", html("div", { class: "stamps" },
    examples.map(([before, after, was, now]) => html("div", {},
      html("img", { src: before, alt: "example" }), `class ${was}`,
      html("img", { src: after, alt: "stamped example" }), html("b", { class: was === now ? "" : "flagged" }, `class ${now}`)))));
}

function reproduction(file) {
  return [
    html("p", { class: "quiet" }, "To reproduce it in the run folder, with images in [0, 1] and a model that includes its preprocessing:"),
    html("pre", {}, `import trojscan\nstamp = trojscan.load_trigger("${file}")\nprint(model(stamp(images)).argmax(1))`),
  ];
}

function findingCell(row) {
  const evidence = row.evidence ?? {}, model = row.model;
  const facts = { file: row.uri, sha256: row.sha, label: row.label, seconds: row.seconds };
  if (model) facts.model = `${model.classes} classes, ${model.input_shape.join("x")}, ${model.preprocessing}`;
  if (model?.accuracy != null) facts.examples = `${model.examples}, ${Math.round(100 * model.accuracy)}% classified correctly`;
  return html("td", { colspan: matchMedia("(max-width: 720px)").matches ? 3 : 5 },
    html("p", { class: "lead" }, row.reason),
    html("div", { class: "panels" },
      evidence.trigger && figure("Recovered trigger", "Alone, at full contrast", html("img", { class: "trigger", src: evidence.trigger, alt: "recovered trigger" })),
      evidence.examples?.length > 0 && stampsFigure(evidence.examples),
      html("div", { class: "stacked" },
        row.classScores?.length > 0 && figure("Score by target class", "In the first round of the search",
          bars(row.classScores.slice(0, 6).map(([name, score]) => [`class ${name}`, score]), (name) => name === `class ${row.target}`)),
        row.parts && figure("What each method contributed", "Log-odds of a trojan", bars(Object.entries(row.parts), (_, value) => value > 0))),
      evidence.diagram?.h0 && diagramFigure(evidence.diagram)),
    evidence.file && !evidence.trigger && html("p", {}, "To keep this page small, this trigger's picture is only in the run folder, beside its arrays."),
    evidence.file && reproduction(evidence.file),
    html("p", { class: "quiet" }, [...Object.entries(facts), ...Object.entries(row.columns ?? {})]
      .filter((fact) => fact[1] !== undefined).map(([name, value]) => `${name}: ${value}`).join(" · ")));
}

function depthPanels(depth) {
  const picture = (src, alt) => html("img", { class: "matrix", src, alt });
  const classBars = (scores) => bars(scores.slice(0, 12).map(([name, score]) => [`class ${name}`, score]), (name) => name === `class ${scores[0][0]}`);
  return html("div", { class: "panels" },
    figure("Neuron correlation by layer", "From blue (−1) to red (1); lines divide the layers", picture(depth.correlation, "correlation matrix")),
    diagramFigure(depth.diagram), barcodeFigure(depth.diagram),
    figure("Most persistent cycles", "One colour for each", layerGraph(depth.layers, depth.cycles)),
    figure("Shortcut edges", `The longest of the edges that join components last. These cross ${depth.shortcuts[0].toFixed(2)} layers on average, and cycles' longest edges ${depth.shortcuts[1].toFixed(2)}.`,
      layerGraph(depth.layers, [depth.deathEdges])),
    figure("DL-TND activations", `Class ${depth.similarity[0][0]}: each pair of rows is one image under the universal and under its own perturbation. They look alike for a backdoor.`,
      picture(depth.activations, "activations")),
    figure("DL-TND similarity by class", "In per cent", classBars(depth.similarity)),
    figure("DF-TND logit rise by class", "After maximising inner neurons", classBars(depth.rises)));
}
