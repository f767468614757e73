// Rendering: `renderPage(settings)` updates the whole page from the settings.

const getById = (id) => document.getElementById(id);
const selectAll = (selector) => [...document.querySelectorAll(selector)];

// A stage whose root mean square displacement is below this fraction of the axis limit is not animated.
const MIN_DISPLACEMENT_FRACTION = 0.02;
const VOTE_PROMPT = "Which slope estimates the true effect of x: the raw one, the adjusted one, both or neither?";
const GROUP_COLORS = [-COLOR_SCALE_LIMIT, COLOR_SCALE_LIMIT].map(mapToColor);

const chartRenderers = { "2d": createChart2d(getById("chart-2d")), "3d": createChart3d(getById("chart-3d")) };
let cachedSimulation = null;

/**
 * Return the sample and statistics for the sliders, scenario and seed in `settings`, cached until one changes.
 * Each axis spans ±`limits`. `isStageStatic[k]` is true if stage k moves the points negligibly.
 */
function getSimulation(settings) {
  const cacheKey = [...sliders.map(({ name }) => settings[name]), settings.scenario, settings.seed].join();
  if (cachedSimulation?.cacheKey === cacheKey) return cachedSimulation;
  const model = findCausalModel(settings);
  const sample = model ? simulateScenario(model, settings) : simulateSample(settings);
  const residualized = partialOutZ(sample, 1, 1);
  // The limits are the same in all stages, and grow only if points would fall outside them:
  // axes that always fitted the data would make every slope look alike.
  const computeLimit = (minLimit, ...columns) => Math.max(minLimit, 1.06 * Math.max(...columns.flat().map(Math.abs)));
  const limits = {
    x: computeLimit(3.3, sample.x, residualized.x),
    y: computeLimit(5.5, sample.y, residualized.y),
    z: computeLimit(model ? 1.5 : 3.3, sample.z),
  };
  const isDisplacementNegligible = (axis) => {
    const displacements = subtractMultiple(sample[axis], 1, residualized[axis]);
    return Math.sqrt(computeDotProduct(displacements, displacements) / displacements.length) < MIN_DISPLACEMENT_FRACTION * limits[axis];
  };
  cachedSimulation = {
    cacheKey,
    model,
    sample,
    limits,
    isStageStatic: [false, isDisplacementNegligible("x"), isDisplacementNegligible("y")],
    statistics: { ...fitRegressions(sample), effect: model ? model.effects[settings.strength] : settings.slope_x },
    pointColors: model?.grouped ? sample.z.map((z) => GROUP_COLORS[z]) : standardizeValues(sample.z).map(mapToColor),
  };
  return cachedSimulation;
}

/**
 * Return the scene: `settings` and their simulation, plus `points` (the sample at the current stage), `stageFit` (the
 * regressions on those points), `mistakePoints` (the sample with z removed from y only, or null) and `axisTitles`.
 */
function buildScene(settings) {
  const simulation = getSimulation(settings);
  const { stage, view, mistake } = settings;
  const [xFraction, yFraction] = [clampValue(stage, 0, 1), clampValue(stage - 1, 0, 1)];
  const points = partialOutZ(simulation.sample, xFraction, yFraction);
  const formatAxisTitle = (variable, fraction) =>
    fraction === 0 ? variable : `${variable} with z ${fraction < 1 ? "partly " : ""}removed`;
  return {
    ...simulation,
    ...settings,
    points,
    stageFit: fitRegressions(points),
    mistakePoints: mistake && view === "2d" && !simulation.model ? partialOutZ(simulation.sample, 0, 1) : null,
    axisTitles: { x: formatAxisTitle("x", xFraction), y: formatAxisTitle("y", yFraction) },
  };
}

function renderPage(settings) {
  const scene = buildScene(settings);
  renderLesson(scene);
  renderVerdict(scene);
  renderSettings(scene);
  renderStage(scene);
  renderLegend(scene);
  chartRenderers[scene.view](scene, getById("screen").clientWidth, getById("screen").clientHeight);
}

/** Set the text of `element` only if it differs, so that a screen reader does not repeat it. */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Return the values of the sliders that `lesson` shows: those of `preset`, or else the defaults. */
function getLessonSettings(lesson, preset = {}) {
  const lessonSliders = sliders.filter((slider) => [lesson, "both"].includes(slider.lesson));
  return Object.fromEntries(lessonSliders.map(({ name, start }) => [name, preset[name] ?? start]));
}

/** Show the current lesson's controls, and the text of the active preset or scenario. */
function renderLesson(scene) {
  const { model, strength } = scene;
  document.body.classList.toggle("second", Boolean(model));
  for (const element of selectAll("[data-lesson]")) element.hidden = !isLessonActive(element.dataset.lesson, scene);
  for (const figure of selectAll("[data-model]")) {
    figure.hidden = figure.dataset.model !== model?.name;
    figure.style.setProperty("--strength", strength);
  }
  const activePreset = presets.find((preset) => Object.entries(getLessonSettings("first", preset)).every(([name, value]) => scene[name] === value));
  for (const button of selectAll("[data-preset]")) setAttributes(button, { "aria-pressed": presets[button.dataset.preset] === activePreset });
  for (const button of selectAll("[data-scenario]")) setAttributes(button, { "aria-pressed": button.dataset.scenario === model?.name });
  setText(getById("story"), model?.description ?? activePreset?.sentence ?? getById("custom-story").textContent);
}

/** Show a scenario's 95% intervals and, once revealed, its true effect, equations and verdict. */
function renderVerdict({ model, statistics, strength, n, reveal }) {
  document.body.classList.toggle("revealed", Boolean(reveal));
  if (!model) return;
  const coveringSlopes = [];
  for (const kind of ["raw", "adjusted"]) {
    const margin = criticalValues[n][kind] * statistics[`${kind}Se`];
    const bounds = [statistics[kind] - margin, statistics[kind] + margin];
    setText(getById(`${kind}-interval`), bounds.map((bound) => formatDecimal(bound, 2)).join(" to "));
    if (Math.abs(statistics[kind] - statistics.effect) <= margin) coveringSlopes.push(kind);
  }
  setText(getById("reveal"), reveal ? "Hide the true effect" : "Reveal the true effect");
  const verdict = model.verdicts[Math.sign(strength)][coveringSlopes.join()];
  setText(getById("verdict"), reveal ? verdict : VOTE_PROMPT);
  // Reserving the longest verdict's height keeps the page's length, and so its scroll position, during a drag.
  getById("verdict").parentNode.dataset.placeholder = model.verdicts.flatMap(Object.values).sort((a, b) => b.length - a.length)[0];
}

/** Update the sliders, the equation of y and every displayed statistic. */
function renderSettings(scene) {
  for (const { name, step } of sliders) {
    getById(name).value = scene[name];
    setText(getById(`${name}-value`), formatDecimal(scene[name], step < 0.1 ? 2 : step < 1 ? 1 : 0));
  }
  const zTerm = `${scene.slope_z < 0 ? "−" : "+"} ${Math.abs(scene.slope_z)}z`;
  setText(getById("equation"), `y = ${scene.slope_x}x ${zTerm} + noise`.replace("-", "−"));
  for (const element of selectAll("[data-number]")) {
    const value = scene.statistics[element.dataset.number];
    setText(element, formatDecimal(value, 2));
    element.dataset.exact = value;
  }
}

/** Return the `data-caption` key for `targetStage`, the stage that is displayed or being approached. */
function selectCaptionKey({ isStageStatic, model, correlation, view }, targetStage) {
  if (targetStage === 1 && !model && correlation === 0) return "uncorrelated";
  return `${isStageStatic[targetStage] ? "static" : view}-${targetStage}`;
}

/** Update the playback controls, the caption and the view buttons. */
function renderStage(scene) {
  const { stage, view, mistakePoints, isPlaying, yaw, pitch } = scene;
  const targetStage = Math.ceil(stage);
  const stageButtons = selectAll("[data-stage]");
  getById("stage").value = stage;
  setAttributes(getById("stage"), {
    "aria-valuetext": `${Number.isInteger(stage) ? "" : "On the way to "}${stageButtons[targetStage].textContent}`,
  });
  stageButtons.forEach((button, i) => setAttributes(button, { "aria-current": i === targetStage }));
  for (const caption of selectAll("[data-caption]")) {
    caption.classList.toggle("current", caption.dataset.caption === selectCaptionKey(scene, targetStage));
  }
  setText(getById("play"), isPlaying ? "Pause" : stage === 2 ? "Replay" : "Play");

  for (const button of selectAll("[data-view]")) setAttributes(button, { "aria-pressed": button.dataset.view === view });
  getById("chart-2d").toggleAttribute("hidden", view !== "2d");
  getById("chart-3d").toggleAttribute("hidden", view !== "3d");
  getById("rotation-controls").hidden = view !== "3d";
  setAttributes(getById("edge-on"), { "aria-pressed": yaw === 0 && pitch === 0 });
  getById("mistake").checked = Boolean(mistakePoints);
  getById("mistake-text").classList.toggle("current", Boolean(mistakePoints));
  getById("mistake-prompt").classList.toggle("current", !mistakePoints);
}

/** Show the legend entries of the visible marks, and the current slope. */
function renderLegend({ stage, view, mistakePoints, stageFit, model, reveal }) {
  const is2d = view === "2d";
  const isEntryVisible = {
    raw: is2d && stage > 0,
    mistake: mistakePoints,
    adjusted: mistakePoints && stage < 1,
    effect: is2d && model && reveal,
    within: is2d && model?.grouped,
    ramp: !model?.grouped,
    groups: model?.grouped,
  };
  for (const name in isEntryVisible) getById(`key-${name}`).hidden = !isEntryVisible[name];
  getById("figure").classList.toggle("adjusting", !is2d || stage > 0);
  const slopeName = stage === 0 ? "Raw slope" : stage < 1 ? "Slope so far" : "Adjusted slope";
  setText(
    getById("line-name"),
    is2d ? `${slopeName}: ${formatDecimal(stageFit.raw, 2)}` : `Plane’s slope along x: ${formatDecimal(stageFit.adjusted, 2)}`,
  );
}

// A hidden copy of each caption, with the widest numbers, reserves its height at any settings.
for (const caption of selectAll(".stack > p:has([data-number])")) {
  const placeholder = document.createElement("p");
  placeholder.append(...caption.cloneNode(true).childNodes);
  for (const number of placeholder.querySelectorAll("[data-number]")) number.replaceWith("−00.00");
  caption.after(placeholder);
}
getById("ramp").style.background = `linear-gradient(to right, ${[-COLOR_SCALE_LIMIT, 0, COLOR_SCALE_LIMIT].map(mapToColor)})`;
selectAll("#key-groups .dot").forEach((swatch, z) => (swatch.style.background = GROUP_COLORS[z]));
