// The fields that select a column, and say how it enters the model.

const ENCODING_LABELS = { number: "Number", log: "Log %", groups: "Groups", bands: "Bands" };
const ENCODING_HINTS = {
  number: "An amount, along a straight line",
  log: "Its logarithm, so that changes read in percent",
  groups: "Each value is a group of its own",
  bands: "Each range of values is a group",
};
const DATE_TERM_LABELS = {
  year: "Year",
  quarter: "Quarter",
  month: "Month",
  weekday: "Weekday",
  trend: "Trend",
  each: "Each date",
};

/** Return the table's columns, each date followed by its parts. */
const listColumnsWithParts = () => serverState.table.columns.flatMap((column) => [column, ...column.parts]);
const findColumn = (name) => listColumnsWithParts().find((column) => column.name === name);
const isCategorical = (column) => column.kind === "groups" || column.kind === "text";
const getChosenEncoding = (name) => getEntry(sessionState.formState.forms, name);
const getEncoding = (column) =>
  getChosenEncoding(column.name) === "codes"
    ? "groups"
    : (getChosenEncoding(column.name) ?? (isCategorical(column) ? "groups" : "number"));
const formatColumnLabel = (column) =>
  column.label ?? (column.title ? `${column.name} (${column.title})` : column.name);

function createColumnSelect(
  key,
  label,
  selectedValue,
  onSelect,
  { placeholder = "Choose a column…", isEligible = () => true, hasDateParts = false, ...properties } = {},
) {
  const columns = (hasDateParts ? listColumnsWithParts() : serverState.table.columns).filter(
    (column) => column.name === selectedValue || isEligible(column),
  );
  const options = [[null, placeholder], ...columns.map((column) => [column.name, formatColumnLabel(column)])];
  return createSelect(key, label, options, selectedValue, onSelect, properties);
}

/** Return the changes to the form that set the entry `name` of `field`. The levels of x may then differ. */
const makeEntryChanges = (field, name, value) => ({
  [field]: withEntry(sessionState.formState[field], name, value),
  ...(name === sessionState.formState.x && { contrast: null }),
});

/** Create the buttons that encode `column` as a number, its log, groups or bands. Text is always groups. */
function createEncodingSwitch(column, isOutcome = false) {
  const groupCountText = formatCount(column.distinct, "group");
  if (!column.numeric && column.kind !== "date") return createElement("span.form.muted", {}, groupCountText);
  const encodings = isOutcome
    ? ["number", "log"]
    : column.kind === "date"
      ? ["number", "groups"]
      : Object.keys(ENCODING_LABELS);
  const currentEncoding = encodings.includes(getEncoding(column)) ? getEncoding(column) : "number";
  const createEncodingButton = (encoding) =>
    createButton(
      "button",
      encoding === "number" && column.kind === "date" ? "Trend" : ENCODING_LABELS[encoding],
      () => updateForm(makeEntryChanges("forms", column.name, encoding)),
      {
        title: `${ENCODING_HINTS[encoding]}${encoding === "groups" ? `: ${groupCountText}` : ""}`,
        "aria-pressed": encoding === currentEncoding,
      },
    );
  return createElement(
    "span.form.switch",
    { role: "group", "aria-label": `Treat ${column.name} as` },
    encodings.map(createEncodingButton),
  );
}

/** Create the toggles for the parts of the date `column` to hold fixed. At least one stays on. */
function createDateTermSwitch(column) {
  const terms = getEntry(sessionState.formState.date_terms, column.name) ?? column.defaultTerms;
  const toggleTerm = (term) => {
    const newTerms = terms.includes(term) ? terms.filter((other) => other !== term) : [...terms, term];
    if (newTerms.length) updateForm(makeEntryChanges("date_terms", column.name, newTerms));
  };
  return createElement(
    "span.form.switch.dates",
    { role: "group", "aria-label": `Parts of ${column.name}` },
    Object.entries(DATE_TERM_LABELS).map(([term, label]) =>
      createButton("button", label, () => toggleTerm(term), { "aria-pressed": terms.includes(term) }),
    ),
  );
}

function createBreaksField(name, placeholder = "Four equal groups, or type: 30 50") {
  return createElement(
    "label.line.breaks",
    {},
    createElement("span.muted", {}, "Cut at"),
    createElement("input", {
      type: "text",
      "aria-label": `Cut ${name} at`,
      placeholder,
      value: getEntry(sessionState.formState.breaks, name) ?? "",
      oninput: ({ target }) => updateForm(makeEntryChanges("breaks", name, target.value), { typing: true }),
    }),
  );
}

/** Create what belongs under the switch of `column`: a field for its breaks, or what its encoding implies. */
function createEncodingDetails(column, isOutcome = false) {
  const encoding = getChosenEncoding(column.name);
  if (encoding === "log") {
    const droppedRowsText = formatCount(column.not_positive, "row");
    return [
      createElement("p.hint", {}, `Log gives changes in ${column.name} in percent.`),
      column.not_positive &&
        createElement(
          "p.caution",
          {},
          `Zero and negative values have no log. That leaves out ${droppedRowsText}.`,
        ),
    ];
  }
  if (isOutcome) return null;
  if (encoding === "bands") return createBreaksField(column.name);
  return (
    encoding === "codes" &&
    createElement(
      "p.caution",
      {},
      `These look like codes, so they count as ${formatCount(column.distinct, "group")}. For amounts, press Number.`,
    )
  );
}
