// The client state, the latest server responses, and HTTP requests.

const settings = JSON.parse(getElement("page-data").textContent);
const STORAGE_KEY = `partialout${location.pathname}`;
const PROGRESS_DELAY_MS = 300;

const createEmptyForm = (file) => ({
  file,
  sheet: null,
  encoding: null,
  summary_rows: null,
  fixes: [],
  y: null,
  other_outcomes: [],
  x: null,
  controls: [],
  forms: {},
  breaks: {},
  date_terms: {},
  contrast: null,
  filters: [],
  weights: null,
  cluster: null,
  split: null,
  moderator: null,
  title: null,
  labels: {},
});

/**
 * The state that persists across reloads. `formsBySheet` has the last edited form of each sheet of the open
 * file, and `lastEditedForm` supplies the choices of any other sheet.
 */
const sessionState = {
  formState: settings.initialFileKey && createEmptyForm(settings.initialFileKey),
  view: settings.initialFileKey ? "data" : "start",
  formsBySheet: {},
  lastEditedForm: null,
};
try {
  Object.assign(sessionState, JSON.parse(sessionStorage.getItem(STORAGE_KEY)));
} catch {}

/**
 * The latest server responses. `previewKey` identifies the file and read options of `table`, and `notice`
 * names the choices that did not carry over to it.
 */
const serverState = { table: null, previewKey: null, notice: null, result: null, error: null };

function saveSessionState() {
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(sessionState));
  } catch {}
}

/**
 * Return a copy of `entries` with `name` set to `value`. A column may be named "constructor" or "__proto__".
 */
const withEntry = (entries, name, value) => ({ ...entries, [name]: value });
const getEntry = (entries, name) => (Object.hasOwn(entries, name) ? entries[name] : null);

/** Return the width in pixels that a plot has, or null while the results are not displayed. */
const measurePlotWidth = () => Math.min(getElement("plot-ruler").clientWidth, 4000) || null;

/** Return `formState` as the server takes it: without unfinished fields, and with the plot's width. */
const toRequestForm = (formState = sessionState.formState) => ({
  ...formState,
  other_outcomes: formState.other_outcomes.filter((name) => name !== null),
  filters: formState.filters.filter(({ column, value }) => column !== null && value !== null),
  width: measurePlotWidth() && Math.max(measurePlotWidth(), 100),
});

const makeErrorResponse = (cause) => ({ error: { cause, advice: "", column: null, fixes: [] } });
const pendingTasks = new Set();

/** Show the label and elapsed time of the oldest task that has been pending for `PROGRESS_DELAY_MS`. */
function showProgress() {
  const task = [...pendingTasks].find(({ startTime }) => performance.now() - startTime >= PROGRESS_DELAY_MS);
  getElement("progress").hidden = !task;
  if (!task) return;
  const seconds = Math.floor((performance.now() - task.startTime) / 1000);
  getElement("progress").firstChild.textContent = `${task.label}…${seconds > 1 ? ` ${seconds} s` : ""}`;
}

/**
 * POST `body`, a blob or a JSON value, to `url`. Return the JSON response, `{blob, name}` for a file, or an
 * error response. A slow request shows `label` as its progress, unless that is null.
 */
async function postRequest(url, body, label, signal) {
  const task = { label, startTime: performance.now() };
  const timer = setInterval(showProgress, 100);
  if (label) pendingTasks.add(task);
  try {
    const response = await fetch(url, {
      method: "POST",
      body: body instanceof Blob ? body : JSON.stringify(body),
      signal,
    });
    if (response.status >= 500)
      return makeErrorResponse("partialout failed on this. The terminal that runs it says where.");
    if (!response.ok) return makeErrorResponse(await response.text());
    const name = response.headers.get("Content-Disposition")?.split("''")[1];
    return name ? { blob: await response.blob(), name: decodeURIComponent(name) } : await response.json();
  } catch {
    return makeErrorResponse(
      "The app does not answer. If it has stopped, start it again with “partialout app”.",
    );
  } finally {
    clearInterval(timer);
    pendingTasks.delete(task);
    showProgress();
  }
}

let abortController = null;

/**
 * Abort the pending request, so that its response cannot replace a newer one, and return a new abort signal.
 */
function abortPreviousRequest() {
  abortController?.abort();
  abortController = new AbortController();
  return abortController.signal;
}
