// The page's settings, and their serialization in the URL hash. Users store these links, so the keys are fixed.

const { sliders, presets, scenarios, criticalValues } = JSON.parse(document.getElementById("page-data").textContent);

const PITCH_RANGE = { name: "pitch", low: 0, high: 70, step: 1, start: 15 };
const YAW_RANGE = { name: "yaw", low: -180, high: 180, step: 1, start: 30 };
const SETTING_RANGES = [
  ...sliders,
  { name: "seed", low: 0, high: 2 ** 31, step: 1, start: 1 },
  { name: "stage", low: 0, high: 2, step: 0.01, start: 0 },
  { name: "mistake", low: 0, high: 1, step: 1, start: 0, lesson: "first" },
  { name: "reveal", low: 0, high: 1, step: 1, start: 0, lesson: "second" },
  YAW_RANGE,
  PITCH_RANGE,
];

/** Return the causal model that the setting `scenario` names, or undefined in the first lesson. */
const findCausalModel = ({ scenario }) => scenarios.find(({ name }) => name === scenario);
const isLessonActive = (lesson = "both", settings) => lesson === "both" || lesson === (findCausalModel(settings) ? "second" : "first");

/** Return `value` clamped to [`low`, `high`] and rounded to a multiple of `step`. */
function snapToRange(value, { low, high, step }) {
  return Number((Math.round(clampValue(value, low, high) / step) * step).toFixed(2));
}

/** Parse the settings from the hash of `url`. A missing or invalid value gets its default. */
function readSettingsFromHash(url) {
  const parameters = new URLSearchParams(new URL(url).hash.slice(1));
  const settings = { view: parameters.get("view") === "3d" ? "3d" : "2d", scenario: parameters.get("scenario") };
  for (const range of SETTING_RANGES) {
    const value = parseFloat(parameters.get(range.name));
    settings[range.name] = Number.isFinite(value) ? snapToRange(value, range) : range.start;
  }
  return settings;
}

/** Replace the URL hash with the `settings` of the active lesson, without adding a history entry. */
function writeSettingsToHash(settings) {
  const entries = SETTING_RANGES.filter(({ lesson }) => isLessonActive(lesson, settings))
    .map((range) => [range.name, snapToRange(settings[range.name], range)]);
  if (findCausalModel(settings)) entries.unshift(["scenario", settings.scenario]);
  history.replaceState(null, "", `#${new URLSearchParams([...entries, ["view", settings.view]])}`);
}

/** Copy the URL for `settings` to the clipboard, and return a status message for the user. */
async function copyLink(settings) {
  writeSettingsToHash(settings);
  let message = "Copied.";
  try {
    await navigator.clipboard.writeText(location.href);
  } catch {
    message = "Copy the link from the address bar.";
  }
  if (location.protocol !== "file:") return message;
  return `${message} It names a file on this computer, so it works only here. To share this view, send the
    file too, and have others add the part from “#” onwards to its address; or put the file on a website.`;
}
