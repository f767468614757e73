// The filters that select rows.

const OPERATORS_BY_KIND = {
  groups: [
    ["==", "is"],
    ["!=", "is not"],
  ],
  number: [
    [">=", "at least"],
    ["<=", "at most"],
    [">", "over"],
    ["<", "under"],
    ["==", "is"],
    ["!=", "is not"],
  ],
  date: [
    [">=", "from"],
    ["<=", "up to"],
    [">", "after"],
    ["<", "before"],
  ],
};

function createFilterRow(filter, filterIndex) {
  const column = findColumn(filter.column);
  const getFilterKind = (candidate) => (isCategorical(candidate) ? "groups" : candidate.kind);
  const replaceFilter = (...replacements) => {
    const filters = [...sessionState.formState.filters];
    filters.splice(filterIndex, 1, ...replacements);
    return { filters };
  };
  const editFilter = (changes, options) =>
    updateForm(replaceFilter({ ...sessionState.formState.filters[filterIndex], ...changes }), options);
  const selectColumn = (name) =>
    editFilter({
      column: name,
      sign: name && OPERATORS_BY_KIND[getFilterKind(findColumn(name))][0][0],
      value: null,
    });
  const createValueField = () => {
    const key = `value ${filterIndex}`;
    if (isCategorical(column) && column.levels.length) {
      const chosenLevel = getEntry(column.mergedLevels ?? {}, filter.value) ?? filter.value;
      // A value from another sheet stays listed, since the filter still uses it.
      const options = [...new Set([null, ...column.levels, chosenLevel])].map((level) => [
        level,
        level ?? "Choose…",
      ]);
      return createSelect(key, "Value", options, chosenLevel, (value) => editFilter({ value }));
    }
    const type = isCategorical(column) ? "text" : column.kind;
    const oninput = ({ target: { value } }) =>
      editFilter(
        { value: value === "" ? null : type === "number" ? Number(value) : value },
        { typing: true },
      );
    return createElement("input", {
      type,
      step: "any",
      value: filter.value ?? "",
      oninput,
      "aria-label": "Value",
      "data-key": key,
    });
  };
  return createElement(
    "div.filter",
    {},
    createElement(
      "div.line",
      {},
      createColumnSelect(`filter ${filterIndex}`, "Filter by", filter.column, selectColumn, {
        hasDateParts: true,
      }),
      createButton("button.remove", "×", () => updateForm(replaceFilter()), {
        "aria-label": "Remove this filter",
      }),
    ),
    column &&
      createElement(
        "div.line",
        {},
        createSelect(
          `sign ${filterIndex}`,
          "Test",
          OPERATORS_BY_KIND[getFilterKind(column)],
          filter.sign,
          (sign) => editFilter({ sign }),
        ),
        createValueField(),
      ),
    createErrorSlot("filter", filter.column),
  );
}

function createFiltersField() {
  const hasExclusion = sessionState.formState.fixes.some(isExclusion);
  const onclick = () => {
    const filterIndex = sessionState.formState.filters.length;
    updateForm({ filters: [...sessionState.formState.filters, { column: null, sign: null, value: null }] });
    document.querySelector(`[data-key="filter ${filterIndex}"]`).focus();
  };
  return createElement(
    "fieldset",
    { "data-key": "filters" },
    createElement(
      "legend",
      {},
      "Rows",
      createElement(
        "span.muted",
        {},
        sessionState.formState.filters.length ? "only those where" : hasExclusion ? "" : "all of them",
      ),
    ),
    sessionState.formState.filters.map(createFilterRow),
    createButton("button.link", "+ Add a filter", onclick),
    createAppliedFixList(),
  );
}
