// Interaction with the animated plot: its toggles, the transitions between stages, and tooltips.
// Bit i of an index into `stages` is set if toggle i is on.

const TRANSITION_MS = 1100;
const REPLAY_DELAY_MS = 900;
const plotSvg = document.getElementById("scene-plot");
const tooltip = document.getElementById("hover");
const toggleButtons = [...document.querySelectorAll(".switches button")];
const reducedMotionQuery = matchMedia("(prefers-reduced-motion: reduce)");
const plot = plotSvg && new StagePlot(plotSvg);
const highlightCircle = addSvgElement(plotSvg, "circle", { fill: "none", stroke: "var(--ink)", "stroke-width": 1.5 });

let displayedStageIndex, selectedStageIndex; // They differ only at the start of a replay.
let animationFrameId, replayTimerId;

/** Interpolate linearly between the geometries `start` and `end`, at `progress` in [0, 1]. */
function interpolateGeometry(start, end, progress) {
  const interpolateArray = (key) => start[key].map((value, i) => value + (end[key][i] - value) * progress);
  return Object.fromEntries(Object.keys(start).map((key) => [key, interpolateArray(key)]));
}

/** Return the plot's [width, height] in pixels, with the height limited so that the figure fits the viewport. */
function computePlotSize() {
  const width = plotSvg.parentElement.clientWidth || 700;
  const nonPlotHeight = plotSvg.closest("figure").offsetHeight - plotSvg.parentElement.offsetHeight;
  return [width, Math.round(Math.max(Math.min(0.64 * width, innerHeight - nonPlotHeight - 40), width < 500 ? 420 : 340))];
}

/** Animate the plot to `stages[stageIndex]`. There is no transition if `durationMs` is 0 or motion is reduced. */
function showStage(stageIndex, durationMs = TRANSITION_MS) {
  cancelAnimationFrame(animationFrameId);
  clearTimeout(replayTimerId);
  showTooltip(-1);
  displayedStageIndex = stageIndex;
  const [stage, startTime] = [stages[stageIndex], performance.now()];
  const [startGeometry, endGeometry] = [plot.geometry ?? decodeGeometry(stage), decodeGeometry(stage)];
  document.getElementById("stage-title").textContent = stage.title;
  document.getElementById("stage-variation").textContent = stage.left;
  toggleButtons.forEach((button, bit) => button.setAttribute("aria-checked", Boolean(stageIndex & (1 << bit))));
  plot.layOutStage(stage, ...plot.size);
  (function drawFrame() {
    const progress = durationMs && !reducedMotionQuery.matches ? Math.min((performance.now() - startTime) / durationMs, 1) : 1;
    plot.drawGeometry(interpolateGeometry(startGeometry, endGeometry, (1 - Math.cos(Math.PI * progress)) / 2));
    plotSvg.dataset.moving = progress < 1;
    if (progress < 1) animationFrameId = requestAnimationFrame(drawFrame);
  })();
}

/** Show the raw stage and, after `REPLAY_DELAY_MS`, animate to the fully adjusted stage. */
function playAnimation() {
  selectedStageIndex = stages.length - 1;
  showStage(0, 0);
  plotSvg.dataset.moving = true;
  replayTimerId = setTimeout(() => showStage(selectedStageIndex, 1.6 * TRANSITION_MS), REPLAY_DELAY_MS);
}

/** Show the label and values of the point `pointIndex`, or hide the tooltip if that is -1. */
function showTooltip(pointIndex) {
  tooltip.hidden = pointIndex < 0;
  setAttributes(highlightCircle, { r: 0 });
  if (pointIndex < 0) return;
  const [x, y] = [plot.toPixelX(plot.geometry.x[pointIndex]), plot.toPixelY(plot.geometry.y[pointIndex])];
  setAttributes(highlightCircle, { cx: x, cy: y, r: plot.circles[pointIndex].r.baseVal.value + 2.5 });
  const valueLines = rows.columns.map((name, axisIndex) => `${name}: ${rows.values[axisIndex][pointIndex]}`);
  const headingLines = stages[displayedStageIndex].moved ? ["In the data, before adjusting:"] : [];
  tooltip.textContent = [rows.names[pointIndex], ...headingLines, ...valueLines].join("\n");
  tooltip.style.left = `${x > plot.plotArea.right / 2 ? x - tooltip.offsetWidth - 12 : x + 12}px`;
  tooltip.style.top = `${Math.max(y - tooltip.offsetHeight - 8, 0)}px`;
}

/** Show the tooltip of the point nearest to the pointer `event`, if one is within 24 pixels. */
function showNearestTooltip(event) {
  const { left, top } = plotSvg.getBoundingClientRect();
  const { x, y } = plot.geometry;
  let [nearestIndex, minDistance] = [-1, 24];
  plot.circles.forEach((_, i) => {
    const distance = Math.hypot(plot.toPixelX(x[i]) + left - event.clientX, plot.toPixelY(y[i]) + top - event.clientY);
    if (distance < minDistance) [nearestIndex, minDistance] = [i, distance];
  });
  showTooltip(nearestIndex);
}

/** Recompute the plot's size, and show the selected stage without a transition. */
function resizePlot() {
  plot.size = computePlotSize();
  showStage(selectedStageIndex, 0);
}

/** Return a new <svg> of the selected stage, independent of any transition in progress. */
function renderSelectedStage(width, height) {
  const staticPlot = new StagePlot(addSvgElement(null, "svg", { id: "slide" }));
  staticPlot.layOutStage(stages[selectedStageIndex], width, height);
  staticPlot.drawGeometry(decodeGeometry(stages[selectedStageIndex]));
  return staticPlot.svg;
}

if (plotSvg) {
  toggleButtons.forEach((button, bit) =>
    button.addEventListener("click", () => showStage((selectedStageIndex = displayedStageIndex ^ (1 << bit)))),
  );
  document.getElementById("play")?.addEventListener("click", playAnimation);
  plotSvg.addEventListener("pointermove", showNearestTooltip);
  plotSvg.addEventListener("pointerdown", showNearestTooltip);
  plotSvg.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && showTooltip(-1));
  // A phone's address bar changes the window's height during scrolling, which must not cancel a transition.
  addEventListener("resize", () => computePlotSize()[0] !== plot.size[0] && resizePlot());
  addEventListener("beforeprint", resizePlot);
  plotSvg.closest("details")?.addEventListener("toggle", resizePlot);
  selectedStageIndex = stages.length - 1;
  document.getElementById("stage-variation").textContent = stages[selectedStageIndex].left;
  resizePlot();
  if (toggleButtons.length && !reducedMotionQuery.matches && plotSvg.closest("header")) {
    // Play once, when the plot first enters the viewport.
    const observer = new IntersectionObserver(
      (entries) => {
        if (!entries.some((entry) => entry.isIntersecting)) return;
        observer.disconnect();
        playAnimation();
      },
      { threshold: 0.4 },
    );
    observer.observe(plotSvg);
    plotSvg.closest("figure").addEventListener("click", () => observer.disconnect());
  }
}
