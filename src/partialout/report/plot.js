// The SVG renderer of the animated plot, at any size. scene.py computes every stage.

const { stages, rows, steps: quantizationSteps, legend } = JSON.parse(document.getElementById("page-data")?.textContent ?? "{}");

/** Return a stage's geometry as arrays that can be interpolated. `limits` is [left, right, bottom, top]. */
function decodeGeometry({ frame: limits, points, line }) {
  const dequantize = (steps, min, max) => steps.map((step) => min + (step / quantizationSteps) * (max - min));
  return { x: dequantize(points[0], limits[0], limits[1]), y: dequantize(points[1], limits[2], limits[3]), limits, line };
}

/** Draw the legend `entries` in rows of at most `maxWidth` pixels. Return the height in pixels. */
function drawLegend(parent, entries, maxWidth) {
  let [x, y] = [0, 0];
  for (const { text, symbol, ...style } of entries) {
    const [label] = wrapText(text, 13, 0.88 * maxWidth - 28, 1);
    const indent = !symbol ? 0 : symbol.r ? 15 : 28;
    const width = indent + (style["font-weight"] ? 1.16 : 1.02) * measureTextWidth(label, 13);
    if (x && x + width > maxWidth) [x, y] = [0, y + 18];
    if (symbol?.r) addSvgElement(parent, "circle", { cx: x + 5, cy: y + 9, ...symbol });
    else if (symbol) addSvgElement(parent, "line", { x1: x, x2: x + 22, y1: y + 9, y2: y + 9, ...symbol });
    addSvgElement(parent, "text", { x: x + indent, y: y + 13.5, "font-size": 13, fill: "var(--ink)", ...style }, label);
    x += width + 14;
  }
  return entries.length ? y + 20 : 0;
}

/** A scatter plot in `svg`. Call `layOutStage` once per stage, and `drawGeometry` once per frame. */
class StagePlot {
  constructor(svg) {
    const pointCount = stages[0].points[0].length;
    const clipId = `frame-${svg.id}`;
    this.svg = svg;
    this.pointRadius = Math.min(Math.max(60 / Math.sqrt(pointCount), 2.2), 5.5);
    this.clipRect = addSvgElement(addSvgElement(svg, "clipPath", { id: clipId }), "rect");
    this.labelLayer = addSvgElement(svg, "g");
    this.tickLayer = addSvgElement(svg, "g", { fill: "var(--muted)" });
    const clippedLayer = addSvgElement(svg, "g", { "clip-path": `url(#${clipId})` });
    this.pointLayer = addSvgElement(clippedLayer, "g", { class: "points", "fill-opacity": pointCount > 1000 ? 0.35 : 0.65 });
    this.circles = (rows?.names ?? []).map((_, i) =>
      addSvgElement(this.pointLayer, "circle", legend ? { fill: legend.colours.at(rows.codes[i]) } : {}),
    );
    this.ellipse = rows ? null : addSvgElement(this.pointLayer, "polygon", { "fill-opacity": 0.16 });
    this.rawLine = addSvgElement(clippedLayer, "line");
    this.lineOutline = addSvgElement(clippedLayer, "line", { stroke: "var(--card)", "stroke-width": 5.5, opacity: 0.7 });
    this.fittedLine = addSvgElement(clippedLayer, "line", { "stroke-width": 3, "stroke-linecap": "round" });
  }

  toPixelX = (x) => this.scaleToPixels(x, 0, this.plotArea.left, this.plotArea.right);
  toPixelY = (y) => this.scaleToPixels(y, 2, this.plotArea.bottom, this.plotArea.top);

  /** Map `value` linearly to pixels. `limitIndex` is the index of its axis's minimum in `limits`. */
  scaleToPixels(value, limitIndex, startPixel, endPixel) {
    const { limits } = this.geometry;
    return startPixel + ((value - limits[limitIndex]) / (limits[limitIndex + 1] - limits[limitIndex])) * (endPixel - startPixel);
  }

  /** Set the labels, legends and colors of `stage`, and fit the plot area between them. */
  layOutStage(stage, width, height) {
    const rawStage = stages[0];
    const isAdjusted = stage !== rawStage;
    const color = isAdjusted || stages.length === 1 ? "var(--adjusted)" : "var(--raw)";
    const solidStyle = { stroke: legend && isAdjusted ? "var(--ink)" : color, "stroke-width": 3 };
    const dashedStyle = { stroke: "var(--raw)", "stroke-width": 2, "stroke-dasharray": "7 5" };
    this.stage = stage;
    setAttributes(this.svg, { viewBox: `0 0 ${width} ${height}` });
    setAttributes(this.pointLayer, { fill: color });
    setAttributes(this.fittedLine, solidStyle);
    setAttributes(this.rawLine, { ...dashedStyle, visibility: isAdjusted ? "visible" : "hidden" });
    this.labelLayer.replaceChildren();

    const slopeEntries = [{ text: stage.slope, symbol: solidStyle, class: "slope", "font-weight": 600 }];
    if (isAdjusted) slopeEntries.push({ text: rawStage.slope, symbol: dashedStyle });
    const top = 12 + drawLegend(addSvgElement(this.labelLayer, "g", { transform: "translate(0 6)" }), slopeEntries, width);
    const colorEntries = legend?.names.map((text, i) => ({ text, symbol: { r: 5, fill: legend.colours[i] } }));
    const legendGroup = addSvgElement(this.labelLayer, "g", { class: "legend" });
    const legendHeight = legend ? drawLegend(legendGroup, [{ text: legend.title, "font-weight": 600 }, ...colorEntries], width) : 0;
    setAttributes(legendGroup, { transform: `translate(2 ${height - legendHeight})` });

    // The margins fit the labels of all stages, so that the plot area is the same in each.
    const countMaxLabelLines = (axisIndex, maxWidth) =>
      Math.max(...stages.map(({ axes }) => wrapText(axes[axisIndex].label, 13, maxWidth, 4).length));
    const tickWidths = stages.flatMap(({ axes }) => axes[1].ticks.map(([, text]) => measureTextWidth(text, 12)));
    const maxYLabelWidth = height - top - legendHeight - 10;
    const left = 17 * countMaxLabelLines(1, maxYLabelWidth) + Math.min(Math.max(...tickWidths), 90) + 16;
    const bottom = height - legendHeight - 17 * countMaxLabelLines(0, width - left) - 27;
    this.plotArea = { left, right: width - 8, top, bottom };
    setAttributes(this.clipRect, { x: left, y: top, width: width - 8 - left, height: Math.max(bottom - top, 1) });
    const labelStyle = { fill: "var(--ink)", "text-anchor": "middle" };
    const xLabelLines = wrapText(stage.axes[0].label, 13, width - left, 4);
    addTextLines(this.labelLayer, xLabelLines, (left + width) / 2, bottom + 37, 13, labelStyle);
    const rotatedGroup = addSvgElement(this.labelLayer, "g", { transform: "rotate(-90)" });
    const yLabelLines = wrapText(stage.axes[1].label, 13, maxYLabelWidth, 4);
    const yLabelWidth = Math.max(...yLabelLines.map((line) => measureTextWidth(line, 13)));
    addTextLines(rotatedGroup, yLabelLines, -Math.max(top + bottom, 2 * top + yLabelWidth) / 2, 13, 13, labelStyle);
    const radius = this.pointRadius * (width < 500 ? 0.75 : 1);
    this.circles.forEach((circle, i) => setAttributes(circle, { r: (radius * (rows.sizes?.[i] ?? 1)).toFixed(1) }));
  }

  /** Position the ticks, points and lines for `geometry`, as `decodeGeometry` returns it. */
  drawGeometry(geometry) {
    this.geometry = geometry;
    this.drawTicks();
    this.circles.forEach((circle, i) => {
      circle.cx.baseVal.value = this.toPixelX(geometry.x[i]);
      circle.cy.baseVal.value = this.toPixelY(geometry.y[i]);
    });
    const formatVertices = () => geometry.x.map((x, i) => `${this.toPixelX(x)},${this.toPixelY(geometry.y[i])}`).join(" ");
    if (this.ellipse) setAttributes(this.ellipse, { points: formatVertices() });
    const toLineAttributes = ([x1, y1, x2, y2]) => ({
      x1: this.toPixelX(x1), y1: this.toPixelY(y1), x2: this.toPixelX(x2), y2: this.toPixelY(y2),
    });
    setAttributes(this.rawLine, toLineAttributes(stages[0].line));
    setAttributes(this.lineOutline, toLineAttributes(geometry.line));
    setAttributes(this.fittedLine, toLineAttributes(geometry.line));
  }

  /** Draw the grid lines and tick labels within the plot area, omitting x labels that would overlap. */
  drawTicks() {
    const [xAxis, yAxis] = this.stage.axes;
    const { left, right, top, bottom } = this.plotArea;
    const addGridLine = (x1, y1, x2, y2, stroke = "var(--grid)") => addSvgElement(this.tickLayer, "line", { x1, y1, x2, y2, stroke });
    this.tickLayer.replaceChildren();
    let minLabelLeft = 0; // The right edge of the previous label, plus padding.
    for (const [value, text] of xAxis.ticks) {
      const [x, [label]] = [this.toPixelX(value), wrapText(text, 12, 0.45 * (right - left), 1)];
      const halfWidth = measureTextWidth(label, 12) / 2;
      const labelCenter = Math.min(x, right + 8 - halfWidth);
      if (x < left || x > right || labelCenter - halfWidth < minLabelLeft) continue;
      minLabelLeft = labelCenter + halfWidth + 8;
      addGridLine(x, top, x, bottom);
      addTextLines(this.tickLayer, [label], labelCenter, bottom + 17, 12, { "text-anchor": "middle" });
    }
    for (const [value, text] of yAxis.ticks) {
      const y = this.toPixelY(value);
      if (y < top || y > bottom) continue;
      addGridLine(left, y, right, y);
      addTextLines(this.tickLayer, wrapText(text, 12, 91, 2), left - 7, y + 4, 12, { "text-anchor": "end" });
    }
    addGridLine(left, bottom, right, bottom, "var(--rule)");
  }
}
