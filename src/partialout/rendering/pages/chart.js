// The tooltip of a saved chart: it describes the point nearest to the pointer.

const MAX_DISTANCE_PX = 24;
// For each layout's <svg>, a list of [x, y, text] in its units.
const pointsByLayout = JSON.parse(document.getElementById("page-data").textContent);
const tooltip = document.getElementById("hover");
const highlight = addSvgElement(null, "circle", { fill: "none", stroke: "var(--ink)" });

function hideTooltip() {
  tooltip.hidden = true;
  setAttributes(highlight, { r: 0 });
}

/** Highlight the one of `points` nearest to the pointer, if within MAX_DISTANCE_PX, and show its tooltip. */
function showNearestTooltip({ currentTarget: svg, clientX, clientY }, points) {
  const { left, top, width } = svg.getBoundingClientRect();
  const scale = width / svg.viewBox.baseVal.width;
  let [nearestPoint, minDistance] = [null, MAX_DISTANCE_PX];
  for (const point of points) {
    const distance = Math.hypot(left + scale * point[0] - clientX, top + scale * point[1] - clientY);
    if (distance < minDistance) [nearestPoint, minDistance] = [point, distance];
  }
  if (!nearestPoint) return hideTooltip();
  const [x, y, text] = nearestPoint;
  setAttributes(highlight, { cx: x, cy: y, r: 5 });
  if (highlight.parentNode !== svg) svg.append(highlight);
  tooltip.hidden = false;
  tooltip.textContent = text;
  tooltip.style.left = `${scale * x > width / 2 ? scale * x - tooltip.offsetWidth - 12 : scale * x + 12}px`;
  tooltip.style.top = `${Math.max(scale * y - tooltip.offsetHeight - 8, 0)}px`;
}

document.querySelectorAll(".drawing svg").forEach((svg, index) => {
  for (const type of ["pointermove", "pointerdown"]) svg.addEventListener(type, (event) => showNearestTooltip(event, pointsByLayout[index]));
  svg.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && hideTooltip());
});
