// The 2-D view: the scatter plot of y against x, with its fitted lines.

/** Return a function `(scene, width, height)` that draws a scene (see display.js) in `svg`. */
function createChart2d(svg) {
  const [grid, axes, trails] = ["grid", "axes", "trails"].map((name) => addSvgElement(svg, "path", { class: name }));
  const [ringLayer, pointLayer, labelLayer] = ["rings", "points", "labels"].map((name) => addSvgElement(svg, "g", { class: name }));
  const [effectLine, rawLine, mistakeLine, adjustedLine, groupLineOutlines, groupLines, fittedLine] = [
    "effect", "raw", "mistake", "adjusted", "halo", "within", "fitted",
  ].map((name) => addSvgElement(svg, "path", { class: `line ${name}` }));

  return (scene, width, height) => {
    const { sample, statistics, points, stageFit, mistakePoints, limits, pointColors, axisTitles, stage, model } = scene;
    const rem = getRemPixels();
    const [left, right, top, bottom] = [3.5 * rem, width - 0.5 * rem, 0.6 * rem, height - 3 * rem];
    const toPixel = ([x, y]) => [
      left + ((x / limits.x + 1) / 2) * (right - left),
      bottom - ((y / limits.y + 1) / 2) * (bottom - top),
    ];
    const toPixels = ({ x, y }) => x.map((value, i) => toPixel([value, y[i]]));
    const { means } = statistics;
    const buildLineThroughMeans = (slope) =>
      clipToYRange([-limits.x, limits.x].map((x) => [x, means.y + slope * (x - means.x)]), limits.y).map(toPixel);

    const [xTicks, yTicks] = [computeTicks(limits.x, 4), computeTicks(limits.y, 4)];
    const buildVerticalLine = (x) => [toPixel([x, -limits.y]), toPixel([x, limits.y])];
    const buildHorizontalLine = (y) => [toPixel([-limits.x, y]), toPixel([limits.x, y])];
    drawPolylines(grid, [...xTicks.map(buildVerticalLine), ...yTicks.map(buildHorizontalLine)]);
    drawPolylines(axes, [buildVerticalLine(0), buildHorizontalLine(0)]);
    drawLabels(labelLayer, [
      { position: [(left + right) / 2, bottom + 2.2 * rem], text: axisTitles.x, className: "axis-name" },
      { position: [0.7 * rem, (top + bottom) / 2], text: axisTitles.y, className: "axis-name", rotation: -90 },
      ...xTicks.map((x) => ({ position: [toPixel([x, 0])[0], bottom + 0.8 * rem], text: formatDecimal(x, 0) })),
      ...yTicks.map((y) => ({ position: [left - rem, toPixel([0, y])[1]], text: formatDecimal(y, 0) })),
    ]);

    // During a transition, a trail joins each point to its position at the previous stage.
    const positions = toPixels(points);
    const hasTrails = !Number.isInteger(stage) && positions.length <= MAX_TRAIL_COUNT;
    const previousPositions = hasTrails ? toPixels(partialOutZ(sample, Math.floor(stage), 0)) : [];
    drawPolylines(trails, previousPositions.map((start, i) => [start, positions[i]]));
    trails.style.opacity = Math.min(4 * (Math.ceil(stage) - stage), 1);

    const radius = computePointRadius(positions.length, width, height);
    drawMarkers(pointLayer, positions.map((position, i) => ({ position, fill: pointColors[i] })), radius);
    drawMarkers(ringLayer, mistakePoints ? toPixels(mistakePoints).map((position) => ({ position })) : [], 0.8 * radius);
    drawPolylines(rawLine, stage > 0 ? [buildLineThroughMeans(statistics.raw)] : []);
    drawPolylines(mistakeLine, mistakePoints ? [buildLineThroughMeans(statistics.mistake)] : []);
    drawPolylines(adjustedLine, mistakePoints && stage < 1 ? [buildLineThroughMeans(statistics.adjusted)] : []);
    drawPolylines(effectLine, model && scene.reveal ? [buildLineThroughMeans(statistics.effect)] : []);
    const groupSegments = model?.grouped ? [0, 1].map((z) => clipToYRange(fitGroupLine(points, z), limits.y).map(toPixel)) : [];
    drawPolylines(groupLineOutlines, groupSegments);
    drawPolylines(groupLines, groupSegments);
    drawPolylines(fittedLine, [buildLineThroughMeans(stageFit.raw)]);
  };
}
