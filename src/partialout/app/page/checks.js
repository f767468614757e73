// The checks and the coefficient table, which load after the answer.

/** The names of the expanded sections, which stay expanded for the next answer. */
const expandedNames = new Set();

/** Request the checks of `result` one at a time, and render each as it arrives. */
async function loadChecks(result) {
  while (result.checks.status === "pending") {
    const response = await postRequest("checks", result.requestForm, null, result.signal);
    if (result.signal.aborted) return;
    result.checks = response.error
      ? { items: [], status: "inconclusive", tally: response.error.cause }
      : response;
    renderResult();
  }
  for (const name of expandedNames) await loadDetail(result, name);
}

async function loadDetail(result, name) {
  if (result.details.has(name) || result.signal.aborted) return;
  result.details.set(name, null);
  const response = await postRequest(`checks/${name}`, result.requestForm, null, result.signal);
  if (result.signal.aborted) return;
  result.details.set(name, { ...response, width: result.requestForm.width });
  renderResult();
}

/** Create a section that shows `summary`, and loads the detail `name` of `result` when it is expanded. */
function createExpandableSection(result, name, summary, ...children) {
  const detail = result.details.get(name);
  const ontoggle = ({ target }) => {
    if (!target.open) return expandedNames.delete(name);
    expandedNames.add(name);
    loadDetail(result, name);
  };
  // The toggle event is queued, and a render before it would otherwise undo the click.
  const onclick = ({ currentTarget }) => {
    if (currentTarget.parentNode.open) expandedNames.delete(name);
    else expandedNames.add(name);
  };
  return createElement(
    "details",
    { "data-key": name, open: expandedNames.has(name), ontoggle },
    createElement("summary", { onclick }, summary),
    !detail && createElement("p.muted", {}, "Loading…"),
    detail?.error && createErrorBox({ ...detail.error, fixes: [] }),
    detail?.html && createFromHtml("div.detail", detail.html),
    detail?.plot && createFigure(detail),
    children,
  );
}

/** Create the line under the sentence that tallies the checks, and scrolls to them. */
function createCheckTally({ checks }) {
  const onclick = () => {
    getElement("checks").scrollIntoView({ behavior: "smooth" });
    getElement("checks").querySelector("summary")?.focus({ preventScroll: true });
  };
  return createElement(
    "p",
    { id: "tally", role: "status", "data-status": checks.status },
    createButton("button.link", checks.tally ?? "Checking the answer…", onclick),
  );
}

function createCheckList(result) {
  const createItem = ({ name, title, status, statusLabel, reason, exclusion }) =>
    createElement(
      "li",
      { "data-key": name, "data-status": status },
      createExpandableSection(result, name, [
        createElement("strong", {}, title),
        createElement("span.status", {}, statusLabel ?? "Checking…"),
        createElement("span.reason", {}, reason),
      ]),
      exclusion && createButton("button.exclude", exclusion.text, () => applyFix(exclusion)),
    );
  return createElement(
    "section",
    { id: "checks" },
    createElement("h2", {}, "How far to trust it"),
    createElement("ul.card", {}, result.checks.items.map(createItem)),
  );
}

function createCoefficientSection(result) {
  const downloadButton = createButton("button", "Download as a workbook", ({ target }) =>
    downloadFile("coefficients", target),
  );
  return createElement(
    "section",
    { id: "coefficients" },
    createExpandableSection(result, "coefficients", "The full coefficient table", downloadButton),
  );
}
