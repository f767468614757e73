// SVG drawing helpers. Elements are created once and then updated, which keeps each frame cheap.

const MAX_TRAIL_COUNT = 300;
const COLOR_SCALE_LIMIT = 1.5; // In standard deviations of z.

const clampValue = (value, min, max) => Math.min(Math.max(value, min), max);
const getRemPixels = () => parseFloat(getComputedStyle(document.documentElement).fontSize);
/** Format `value` with `decimals` decimals and a Unicode minus sign, and never as "−0.00". */
const formatDecimal = (value, decimals) => value.toFixed(decimals).replace(/^-(?=[0.]*$)/, "").replace("-", "−");

/** Give `group` one `tag` child for each of `items`, and call `updateChild(child, item)` on each. */
function syncChildren(group, tag, items, updateChild) {
  while (group.childElementCount > items.length) group.lastChild.remove();
  while (group.childElementCount < items.length) addSvgElement(group, tag);
  let child = group.firstChild;
  for (const item of items) {
    updateChild(child, item);
    child = child.nextSibling;
  }
}

/** Set the element `path` to `polylines`, each an array of [left, top] pixel positions. */
function drawPolylines(path, polylines) {
  const formatPosition = ([left, top]) => `${left.toFixed(2)},${top.toFixed(2)}`;
  const subpaths = polylines.filter((polyline) => polyline.length).map((polyline) => `M${polyline.map(formatPosition).join("L")}`);
  path.setAttribute("d", subpaths.join(""));
}

/** Draw a circle in `group` for each of `markers`, which have a pixel `position` and an optional `fill`. */
function drawMarkers(group, markers, radius) {
  syncChildren(group, "circle", markers, (circle, { position, fill }) => {
    setAttributes(circle, { cx: position[0].toFixed(2), cy: position[1].toFixed(2), r: radius });
    if (fill && circle.cachedFill !== fill) circle.style.fill = circle.cachedFill = fill;
  });
}

/** Draw a <text> in `group` for each of `labels`, at its pixel `position` and `rotation` in degrees. */
function drawLabels(group, labels) {
  syncChildren(group, "text", labels, (element, { position, text, className = "", rotation = 0 }) => {
    setAttributes(element, { class: className, transform: `translate(${position}) rotate(${rotation})` });
    if (element.textContent !== text) element.textContent = text;
  });
}

/** Return round tick values in [-limit, limit], with at most `maxPerSide` on each side of zero. */
function computeTicks(limit, maxPerSide) {
  const step = [1, 2, 5, 10, 20].find((candidate) => Math.floor(limit / candidate) <= maxPerSide) ?? 50;
  const countPerSide = Math.floor(limit / step);
  return Array.from({ length: 2 * countPerSide + 1 }, (_, i) => (i - countPerSide) * step);
}

/** Clip a polygon or a segment, given as [x, y, ...] `vertices`, to |y| ≤ `yLimit`. */
function clipToYRange(vertices, yLimit) {
  for (const sign of [1, -1]) {
    vertices = vertices.flatMap((start, i, polygon) => {
      const end = polygon[(i + 1) % polygon.length];
      const [startMargin, endMargin] = [yLimit - sign * start[1], yLimit - sign * end[1]];
      const retainedVertices = startMargin >= 0 ? [start] : [];
      const isSegmentEnd = polygon.length === 2 && i === 1;
      if (startMargin * endMargin >= 0 || isSegmentEnd) return retainedVertices;
      const intersection = start.map((value, k) => value + (end[k] - value) * (startMargin / (startMargin - endMargin)));
      return [...retainedVertices, intersection];
    });
  }
  return vertices;
}

/** Return the marker radius in pixels for `pointCount` points in a chart of `width` by `height`. */
function computePointRadius(pointCount, width, height) {
  return clampValue(Math.sqrt((width * height) / pointCount) / 7.5, 2.2, 0.45 * getRemPixels());
}

/** Return the CSS color of a standardized `z`, mixed from the variables in explorer.css. */
function mapToColor(z) {
  const percent = 100 * Math.min(Math.abs(z) / COLOR_SCALE_LIMIT, 1) ** 0.75;
  return `color-mix(in srgb, var(--z-${z < 0 ? "low" : "high"}) ${percent.toFixed(1)}%, var(--z-middle))`;
}
