// The request flow: each change to the form requests a new answer.

const TYPING_DEBOUNCE_MS = 250;
const RESIZE_TOLERANCE = 0.05;
const getPreviewKey = ({ file, sheet, encoding, summary_rows, fixes }) =>
  JSON.stringify([file, sheet, encoding, summary_rows, fixes.filter((fix) => !isExclusion(fix))]);

/**
 * Request and render the table and the result for the current form after `delayMs`, and then start the checks.
 * Only the latest call renders. While a table loads, this does nothing.
 */
async function refreshResults(delayMs = 0) {
  if (pendingOpening) return;
  const signal = abortPreviousRequest();
  const { formState } = sessionState;
  saveSessionState();
  getElement("results").setAttribute("aria-busy", true);
  if (delayMs) await new Promise((resolve) => setTimeout(resolve, delayMs));
  let response = {};
  if (serverState.previewKey !== getPreviewKey(formState)) {
    response = await postRequest("table", toRequestForm(), "Reading the file", signal);
    if (signal.aborted) return;
    if (!response.error) showTable(response.table);
    else if (!serverState.table) return failOpening(response.error);
  }
  const requestForm = toRequestForm();
  if (!response.error && formState.y !== null && formState.x !== null) {
    response = await postRequest("answer", requestForm, "Working out the answer", signal);
  } else if (!response.error) {
    response = { error: findColumn(formState.y)?.problem || null };
  }
  if (signal.aborted) return;
  // Treat likely id codes as groups: a linear term does not control for the group, and can reverse the
  // slope's sign.
  const codeColumn = response.headline?.codes.find(
    (name) => !getEntry(formState.forms, name) && 2 * findColumn(name)?.distinct <= serverState.table.n,
  );
  if (codeColumn) return updateForm({ forms: withEntry(formState.forms, codeColumn, "codes") });
  const result = response.headline && {
    ...response,
    x: formState.x,
    requestForm,
    signal,
    details: new Map(),
  };
  Object.assign(serverState, { result: result ?? null, error: response.error ?? null });
  renderResult();
  renderForm();
  // On a narrow screen the form scrolls with the page, which must not jump.
  if (matchMedia("(min-width: 52rem)").matches)
    document.querySelector("#work .error")?.scrollIntoView({ block: "nearest" });
  getElement("results").setAttribute("aria-busy", false);
  if (result) loadChecks(result);
}

function showTable(table) {
  Object.assign(serverState, { table, previewKey: getPreviewKey(sessionState.formState) });
  renderLayout();
  renderTable();
  renderForm();
}

/** Make `formState` the current form, and remember it for the open sheet. */
function storeForm(formState) {
  sessionState.formState = sessionState.lastEditedForm = formState;
  sessionState.formsBySheet = withEntry(sessionState.formsBySheet, serverState.table.sheet, formState);
  saveSessionState();
}

/** Apply `changes` to the form. While `typing`, debounce the request. */
function updateForm(changes, { typing = false } = {}) {
  storeForm({ ...sessionState.formState, ...changes });
  serverState.notice = null;
  renderForm();
  refreshResults(typing ? TYPING_DEBOUNCE_MS : 0);
}

async function downloadFile(kind, button = {}) {
  button.disabled = true;
  const response = await postRequest(
    `download/${kind}`,
    toRequestForm(),
    `Making the ${kind.replace("-", " ")}`,
  );
  button.disabled = false;
  showGeneralError(response.error ?? (isErrorPlaced ? null : serverState.error));
  if (response.error) getElement("general-error").scrollIntoView({ block: "nearest" });
  else downloadBlob(response.blob, response.name);
}

for (const button of document.querySelectorAll("[data-download]")) {
  button.onclick = () => {
    getElement("report-menu").togglePopover(false);
    downloadFile(button.dataset.download, button);
  };
}
getElement("choices").onsubmit = (event) => event.preventDefault();

// The server lays out a plot for one width, so that its text is legible.
new ResizeObserver(() => {
  const { result } = serverState;
  const width = measurePlotWidth();
  if (result && width && Math.abs(width - result.requestForm.width) > RESIZE_TOLERANCE * width)
    refreshResults(TYPING_DEBOUNCE_MS);
}).observe(getElement("plot-ruler"));

if (sessionState.formState) refreshResults();
else renderLayout();
