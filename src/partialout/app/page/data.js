// The Data tab: the table as it was understood, and the options that read it otherwise.

const KIND_LABELS = { number: "numbers", date: "dates", text: "text" };

/** Create the options that apply to the open table: its header, its totals and its text encoding. */
function createReadOptions() {
  const { otherHeaderKey, hasGeneratedHeader, hasSummaryRows, encodings } = serverState.table;
  const { file, encoding, summary_rows } = sessionState.formState;
  const createCheckbox = (label, checked, onchange) =>
    createElement(
      "label",
      { "data-key": label },
      createElement("input", { type: "checkbox", checked, onchange }),
      label,
    );
  const selectEncoding = (name) =>
    openData({ ...createEmptyForm(file), summary_rows, encoding: name }, () => sessionState.formState);
  return createElement(
    "div.read-options",
    {},
    otherHeaderKey &&
      createCheckbox("The first row has the column names", !hasGeneratedHeader, () =>
        openData(createEmptyForm(otherHeaderKey)),
      ),
    hasSummaryRows &&
      createCheckbox("Use the totals as data", summary_rows === "keep", () =>
        updateForm({ summary_rows: summary_rows ? null : "keep" }),
      ),
    encodings.length > 0 &&
      createElement(
        "label",
        {},
        "If letters look wrong, read the text as",
        createSelect(
          "encoding",
          "Text encoding",
          [[null, "Detected"], ...encodings],
          encoding,
          selectEncoding,
        ),
      ),
  );
}

function renderTable() {
  const { columns, rowNumbers, n, notes, hasGeneratedHeader } = serverState.table;
  const visibleColumns = columns.filter(({ cells }) => cells.length);
  const createHeading = (column) =>
    createElement(
      column.kind === "number" ? "th.number" : "th",
      { scope: "col", title: column.title ?? "" },
      column.name,
      createElement(
        "small",
        {},
        KIND_LABELS[column.kind] ?? formatCount(column.distinct, "group"),
        column.missing > 0 && `, ${column.missing.toLocaleString("en")} empty`,
      ),
      column.problem && createElement("small.doubt", {}, "needs a decision"),
    );
  const createRow = (number, rowIndex) =>
    createElement(
      "tr",
      {},
      createElement("th.number", { scope: "row" }, `${number}`),
      visibleColumns.map(({ kind, cells }) =>
        createElement(kind === "number" ? "td.number" : "td", {}, cells[rowIndex]),
      ),
    );
  const truncationText = [
    n > rowNumbers.length && `the first ${rowNumbers.length} rows`,
    columns.length > visibleColumns.length && `the first ${visibleColumns.length} columns`,
  ]
    .filter(Boolean)
    .join(" and ");
  const warnings = visibleColumns
    .filter(({ problem }) => problem)
    .map(({ problem }) => `${problem.cause} This matters only if you use it.`);
  patchChildren(
    getElement("data-view"),
    createElement(
      "p.lead",
      {},
      `${formatCount(n, "row")} and ${formatCount(columns.length, "column")}, as they were understood.`,
    ),
    createNoteList([
      hasGeneratedHeader && "The first row is taken as data, and the columns are numbered.",
      rowNumbers[0] > 2 && `The data begin in row ${rowNumbers[0]}. Nothing above it is used as data.`,
      ...notes,
      ...new Set(warnings),
    ]),
    createReadOptions(),
    createElement(
      "div.sheet.card",
      { tabIndex: 0 },
      createElement(
        "table",
        {},
        createElement(
          "thead",
          {},
          createElement(
            "tr",
            {},
            createElement("th.number", {}, createElement("small", {}, "row")),
            visibleColumns.map(createHeading),
          ),
        ),
        createElement("tbody", {}, rowNumbers.map(createRow)),
      ),
    ),
    truncationText &&
      createElement("p.muted.part", {}, `This shows ${truncationText}. The answer uses them all.`),
  );
}
