// The ways to open a table: a file, pasted cells, an example or another sheet.

/** The load in progress, as `{controller, sheet}`. Only another load cancels it; a change of choice does not. */
let pendingOpening = null;

/** Cancel any earlier load and request, fade the results, and return the abort signal of the new load. */
function beginOpening(sheet = null) {
  pendingOpening?.controller.abort();
  abortPreviousRequest();
  pendingOpening = { controller: new AbortController(), sheet };
  getElement("results").setAttribute("aria-busy", true);
  return pendingOpening.controller.signal;
}

/**
 * Open the file and sheet of `targetForm`, with the choices of `getSourceForm()` that apply. If reading fails,
 * the current data stays open.
 */
async function openData(targetForm, getSourceForm = () => null, signal = beginOpening()) {
  let sourceForm, response;
  do {
    sourceForm = getSourceForm();
    const forms = [targetForm, sourceForm].filter(Boolean).map((form) => toRequestForm(form));
    response = await postRequest("table", forms, "Reading the file", signal);
    if (signal.aborted) return;
  } while (!response.error && sourceForm !== getSourceForm()); // The user changed a choice meanwhile.
  const isSameFile = targetForm.file === sessionState.formState?.file && sessionState.view !== "start";
  if (response.error) return failOpening(response.error, isSameFile);
  const isSameTable = isSameFile && response.table.sheet === serverState.table?.sheet;
  pendingOpening = formAtFocus = null;
  const formState = (sessionState.formState = response.form ?? targetForm);
  Object.assign(serverState, { result: null, error: null, notice: response.notice });
  searchText = "";
  setChildren(getElement("start-error"));
  showTable(response.table);
  if (!isSameFile) {
    sessionState.formsBySheet = {};
    storeForm(formState);
    scrollTo(0, 0);
  }
  const hasModel = formState.y !== null && formState.x !== null;
  showView(isSameTable ? sessionState.view : hasModel ? "answer" : "data");
  renderResult();
  await refreshResults();
}

/** End the load, restore the current answer, and show `error` above it if `isSameFile`, else on the start screen. */
async function failOpening(error, isSameFile = false) {
  pendingOpening?.controller.abort();
  pendingOpening = null;
  if (!isSameFile) {
    setChildren(getElement("start-error"), createErrorBox({ ...error, fixes: [] }));
    showView("start");
  }
  if (serverState.table) {
    renderTable();
    await refreshResults();
  }
  if (isSameFile) showGeneralError({ ...error, fixes: [] });
}

/** Open `sheet` with the choices that were made on it, or else with those of the last edited sheet. */
function openSheet(sheet) {
  const storedForm = getEntry(sessionState.formsBySheet, sheet);
  const targetForm = storedForm ?? { ...createEmptyForm(sessionState.formState.file), sheet };
  openData(targetForm, () => (storedForm ? null : sessionState.lastEditedForm), beginOpening(sheet));
}

async function uploadFile(blob, name, query = "") {
  if (blob.size > settings.maxUploadBytes)
    return failOpening(makeErrorResponse(settings.uploadTooLargeMessage).error);
  const signal = beginOpening();
  const url = `upload?name=${encodeURIComponent(name)}${query}`;
  const response = await postRequest(url, blob, `Opening ${name}`, signal);
  if (signal.aborted) return;
  if (response.error) return failOpening(response.error);
  await openData(createEmptyForm(response.file), () => sessionState.formState, signal);
}

const uploadPastedText = (text) => text.trim() && uploadFile(new Blob([text]), "pasted.txt", "&pasted=1");

for (const button of document.querySelectorAll("[data-example]")) {
  button.onclick = () => openData({ ...createEmptyForm(), ...JSON.parse(button.dataset.example) });
}
getElement("picker").onchange = ({ target }) => {
  const [file] = target.files;
  if (file) uploadFile(file, file.name).then(() => (target.value = ""));
};
getElement("pasted").oninput = ({ target }) => (getElement("use-pasted").hidden = !target.value.trim());
getElement("use-pasted").onclick = () => uploadPastedText(getElement("pasted").value);
addEventListener("paste", (event) => {
  const text = event.clipboardData.getData("text/plain");
  const [file] = event.clipboardData.files;
  // Beside an open table, a single line or a paste into a text field is not a new table.
  const isTextField = event.target.matches?.('input:not([type="checkbox"])');
  const isNewTable = getElement("start").hidden
    ? !isTextField && (file || text.trim().includes("\n"))
    : !getElement("pasted").value;
  if (!isNewTable) return;
  event.preventDefault();
  // A spreadsheet puts both an image and the text of the cells on the clipboard.
  if (file && !text.includes("\n")) uploadFile(file, file.name);
  else uploadPastedText(text);
});

const isFileDrag = (event) => event.dataTransfer.types.includes("Files");
addEventListener("dragover", (event) => {
  if (!isFileDrag(event)) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
addEventListener("dragleave", (event) => event.relatedTarget || document.body.classList.remove("dropping"));
addEventListener("drop", (event) => {
  if (!isFileDrag(event)) return;
  event.preventDefault();
  document.body.classList.remove("dropping");
  const [file] = event.dataTransfer.files;
  if (file) uploadFile(file, file.name);
});
