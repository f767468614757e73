// Playback and event handlers. Each handler calls `updateState`, which schedules one render per frame.

const TRANSITION_MS = 2000;
const STAGE_PAUSE_MS = 2200; // Time to read a caption before the next stage.
const LINK_NOTE_TIMEOUT_MS = 12000;
const SNAP_DISTANCE_PX = 4;

const reducedMotionQuery = matchMedia("(prefers-reduced-motion: reduce)");
let state = readSettingsFromHash(location.href);
let playbackFrameId = null;
let renderFrameId = 0;
let hashTimerId = 0;
let noteTimerId = 0;

function scheduleRender() {
  renderFrameId ||= requestAnimationFrame(() => {
    renderFrameId = 0;
    renderPage({ ...state, isPlaying: playbackFrameId !== null });
  });
}

function updateState(settings) {
  Object.assign(state, settings);
  scheduleRender();
  // Browsers rate-limit history updates, so writing the hash is debounced.
  clearTimeout(hashTimerId);
  hashTimerId = setTimeout(() => writeSettingsToHash(state), 150);
}

// Playback

function stopPlayback() {
  cancelAnimationFrame(playbackFrameId);
  playbackFrameId = null;
  updateState({});
}

/** Animate to `targetStage` after `delayMs`, then call `onComplete`. With reduced motion there is no transition. */
function animateToStage(targetStage, delayMs, durationMs, onComplete) {
  const startStage = state.stage;
  const startTime = performance.now() + delayMs;
  const advanceFrame = (now) => {
    const progress = now < startTime ? 0 : reducedMotionQuery.matches || !durationMs ? 1 : Math.min((now - startTime) / durationMs, 1);
    updateState({ stage: progress === 1 ? targetStage : startStage + (targetStage - startStage) * progress ** 2 * (3 - 2 * progress) });
    if (progress < 1) playbackFrameId = requestAnimationFrame(advanceFrame);
    else onComplete();
  };
  cancelAnimationFrame(playbackFrameId);
  playbackFrameId = requestAnimationFrame(advanceFrame);
}

/** After `delayMs`, animate through the remaining stages, pausing between them. */
function playStages(delayMs) {
  const nextStage = Math.floor(state.stage) + 1;
  const durationMs = getSimulation(state).isStageStatic[nextStage] ? 0 : TRANSITION_MS * (nextStage - state.stage);
  animateToStage(nextStage, delayMs, durationMs, nextStage < 2 ? () => playStages(STAGE_PAUSE_MS) : stopPlayback);
}

// Event handlers

/** Call `handler(element, event)` for each `eventType` event on an element that matches `selector`. */
function addListeners(selector, eventType, handler) {
  for (const element of selectAll(selector)) element.addEventListener(eventType, (event) => handler(element, event));
}

function restartWithSettings(settings) {
  stopPlayback();
  updateState({ ...settings, stage: 0 });
}

/** Open the scenario `name` at the default settings, with its true effect hidden. */
const openScenario = (name) => restartWithSettings({ ...getLessonSettings("second"), scenario: name, reveal: 0 });

// A pointer cannot select one step in two hundred, so a dragged slider snaps: to 0 if its range has
// both signs, or to the middle stage. The keyboard still reaches every step.
let draggedSlider = null;
addListeners("[type=range]", "pointerdown", (input) => (draggedSlider = input));
addListeners("[type=range]", "keydown", () => (draggedSlider = null));
addListeners("[type=range]", "blur", (input) => draggedSlider === input && (draggedSlider = null));

// Chromium treats Alt+Left on a slider as a step instead of as back navigation, unless the slider is disabled.
addListeners("[type=range]", "keydown", (input, event) => {
  if (!event.altKey || !event.key.startsWith("Arrow")) return;
  input.disabled = true;
  setTimeout(() => {
    input.disabled = false;
    input.focus();
  });
});

/** Return the value of the slider `input`, snapped to `snapValue` if it is dragged within `SNAP_DISTANCE_PX` of it. */
function readSnappedValue(input, snapValue) {
  const tolerance = (SNAP_DISTANCE_PX * (input.max - input.min)) / input.clientWidth;
  if (draggedSlider === input && Math.abs(input.valueAsNumber - snapValue) <= tolerance) input.value = snapValue;
  return input.valueAsNumber;
}

addListeners(".slider input", "input", (input) => updateState({ [input.id]: input.min < 0 ? readSnappedValue(input, 0) : input.valueAsNumber }));
addListeners("#stage", "input", (input) => {
  stopPlayback();
  updateState({ stage: readSnappedValue(input, 1) });
});
addListeners("#resample", "click", () => updateState({ seed: state.seed + 1 }));
addListeners("#reveal", "click", () => updateState({ reveal: 1 - state.reveal }));
addListeners("[data-view]", "click", (button) => updateState({ view: button.dataset.view }));
addListeners("#mistake", "change", (checkbox) => updateState(checkbox.checked ? { mistake: 1, view: "2d" } : { mistake: 0 }));
addListeners("[data-stage]", "click", (button) => animateToStage(Number(button.dataset.stage), 0, TRANSITION_MS / 2, stopPlayback));
addListeners("[data-preset]", "click", (button) => restartWithSettings(getLessonSettings("first", presets[button.dataset.preset])));
addListeners("[data-scenario]", "click", (button) => openScenario(button.dataset.scenario));
addListeners(".lesson", "click", (button) => {
  if (findCausalModel(state)) restartWithSettings({ scenario: null });
  else openScenario(scenarios[0].name);
  renderPage(state); // Synchronously, so that focus can move to the button that replaces this one.
  selectAll(".lesson").find((other) => other !== button).focus();
});
addListeners("#play", "click", () => {
  if (playbackFrameId) return stopPlayback();
  const isReplay = state.stage === 2;
  if (isReplay) updateState({ stage: 0 });
  playStages(isReplay ? STAGE_PAUSE_MS / 2 : 0);
});

function rotateView(rightDegrees, downDegrees) {
  const yaw = ((state.yaw - rightDegrees + 540) % 360) - 180;
  updateState({ yaw, pitch: clampValue(state.pitch + downDegrees, PITCH_RANGE.low, PITCH_RANGE.high) });
}

let lastPointerEvent = null;
addListeners("#chart-3d", "pointerdown", (svg, event) => {
  svg.setPointerCapture(event.pointerId);
  lastPointerEvent = event;
});
addListeners("#chart-3d", "pointermove", (svg, event) => {
  if (!svg.hasPointerCapture(event.pointerId)) return;
  rotateView((event.clientX - lastPointerEvent.clientX) * 0.4, (event.clientY - lastPointerEvent.clientY) * 0.3);
  lastPointerEvent = event;
});
addListeners("#chart-3d", "keydown", (_, event) => {
  const rotation = { ArrowLeft: [-5, 0], ArrowRight: [5, 0], ArrowUp: [0, -5], ArrowDown: [0, 5] }[event.key];
  if (!rotation || event.altKey || event.ctrlKey || event.metaKey) return; // With a modifier, it is a browser shortcut.
  event.preventDefault();
  rotateView(...rotation);
});
addListeners("#edge-on", "click", () => updateState(state.yaw || state.pitch ? { yaw: 0, pitch: 0 } : { yaw: YAW_RANGE.start, pitch: PITCH_RANGE.start }));

addListeners("#copy-link", "click", async () => {
  const note = getById("link-note");
  note.hidden = false;
  note.textContent = await copyLink(state);
  clearTimeout(noteTimerId);
  noteTimerId = setTimeout(() => (note.hidden = true), LINK_NOTE_TIMEOUT_MS);
});
addListeners("main", "pointerdown", () => (getById("link-note").hidden = true));
addListeners("#download", "click", () => {
  const { x, y, z } = getSimulation(state).sample;
  const csv = ["y,x,z", ...y.map((value, i) => [value, x[i], z[i]].join()), ""].join("\n");
  downloadUrl(`data:text/csv,${encodeURIComponent(csv)}`, "points.csv");
});

addEventListener("hashchange", (event) => {
  // The event is queued, so a debounced write may already have replaced `location.hash`.
  state = readSettingsFromHash(event.newURL);
  stopPlayback();
});
new ResizeObserver(scheduleRender).observe(getById("screen"));
renderPage(state);
