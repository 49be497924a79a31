const curve = (points, x, y) => svg("polyline", { points: points.map((p) => `${x(p[0])},${y(p[1])}`).join(" "), fill: "none", stroke: BLUE, "stroke-width": 2 });

function evaluationFigures({ curves, fused }) {
  const thresholds = data.rows.filter((row) => "label" in row && "threshold" in row).map((row) => row.threshold).sort((a, b) => a - b);
  const threshold = thresholds[thresholds.length >> 1] ?? 0.5, name = thresholds[0] === thresholds.at(-1) ? "threshold" : "median threshold";
  const beside = (x, at, y, text) => label(x(at) + (at > 0.5 ? -9 : 9), y, text, at > 0.5 ? "end" : "start");
  return [
    figure("ROC", `What each threshold would give. The one in use catches ${percent(fused.caught)} of the trojans, and flags ${percent(fused.false_alarms)} of the clean models.`,
      square("false alarms", "trojans caught", 1, 340, (x, y) => [curve(curves.roc, x, y), svg("g", { class: "mark" },
        svg("circle", { cx: x(fused.false_alarms), cy: y(fused.caught), r: 6, fill: AMBER }),
        beside(x, fused.false_alarms, y(fused.caught) + (fused.caught > 0.5 ? 17 : -9), "threshold"))])),
    figure("Calibration", "Models grouped by probability; a larger dot holds more. Honest probabilities lie on the diagonal if half of the zoo is trojaned.",
      square("probability given", "share trojaned", 1, 340, (x, y) => [curve(curves.calibration, x, y),
        curves.calibration.map(([given, found, count]) => svg("circle", { cx: x(given), cy: y(found), r: 3 + 5 * Math.sqrt(count / (fused.clean + fused.trojaned)), fill: BLUE },
          svg("title", {}, `${count} models`))),
        svg("g", { class: "mark" }, line(x(threshold), y(0), x(threshold), y(1), AMBER, { "stroke-width": 2 }), beside(x, threshold, y(0.1) + 4, `${name} ${threshold.toFixed(2)}`))])),
  ];
}
