// The list of columns to hold fixed.

const MIN_COLUMNS_FOR_SEARCH = 13;
const MAX_LISTED_COLUMNS = 200;
let searchText = "";

function createControlRows() {
  const { y, x, other_outcomes, controls } = sessionState.formState;
  const availableColumns = serverState.table.columns.filter(
    ({ name }) => ![y, x, ...other_outcomes].includes(name),
  );
  const matchingColumns = availableColumns.filter((column) =>
    formatColumnLabel(column).toLowerCase().includes(searchText.toLowerCase()),
  );
  const listedColumns = new Set(matchingColumns.slice(0, MAX_LISTED_COLUMNS));
  const createRow = (column) => {
    const { name } = column;
    const checked = controls.includes(name);
    const onchange = () =>
      updateForm({
        controls: checked ? controls.filter((control) => control !== name) : [...controls, name],
      });
    const checkbox = createElement("input", {
      type: "checkbox",
      checked,
      onchange,
      "data-key": `control ${name}`,
    });
    return createElement(
      "li",
      { "data-key": name },
      createElement(
        "div.line",
        {},
        createElement("label", {}, checkbox, createElement("span", {}, formatColumnLabel(column))),
        checked && (column.defaultTerms ? createDateTermSwitch : createEncodingSwitch)(column),
      ),
      checked && [createEncodingDetails(column), createErrorSlot("control", name)],
    );
  };
  return [
    availableColumns
      .filter((column) => listedColumns.has(column) || controls.includes(column.name))
      .map(createRow),
    matchingColumns.length > MAX_LISTED_COLUMNS &&
      createElement(
        "li.muted",
        {},
        `Search to see ${formatCount(matchingColumns.length - MAX_LISTED_COLUMNS, "more column")}.`,
      ),
  ];
}

function createControlsField() {
  const oninput = (event) => {
    searchText = event.target.value;
    renderForm();
  };
  return createElement(
    "fieldset",
    { "data-key": "controls" },
    createElement("legend", {}, "Hold fixed", createElement("span.muted", {}, "compare rows alike in these")),
    serverState.table.columns.length >= MIN_COLUMNS_FOR_SEARCH &&
      createElement("input", {
        type: "search",
        placeholder: "Search the columns",
        "aria-label": "Search the columns",
        value: searchText,
        oninput,
      }),
    createElement("ul", { id: "controls" }, createControlRows()),
  );
}
