// The form in which the user specifies the model.

const isOutcomeEligible = (column) => column.numeric || column.distinct === 2;

/** The form when a select of y or x took the focus, so that passing over an option leaves no trace. */
let formAtFocus = null;

/** Assign column `name` to `role`. Selecting x as the outcome, or the reverse, swaps them. */
function assignRole(role, name) {
  const { y, x, contrast } = formAtFocus ?? sessionState.formState;
  const roles = { y, x, [role]: name };
  if (name !== null && roles.y === roles.x) Object.assign(roles, { y: x, x: y });
  if (roles.y !== null && roles.x !== null) showView("answer");
  updateForm({ ...roles, contrast: roles.x === x ? contrast : null });
}

function createRoleField(role, label, hint, isEligible, ...children) {
  const name = sessionState.formState[role];
  const column = findColumn(name);
  return createElement(
    "fieldset",
    { "data-key": `${role} field` },
    createElement("legend", {}, label, createElement("span.muted", {}, hint)),
    createElement(
      "div.line",
      {},
      createColumnSelect(role, label, name, (selectedName) => assignRole(role, selectedName), {
        isEligible,
        onfocus: () => (formAtFocus = sessionState.formState),
        onblur: () => (formAtFocus = null),
      }),
      column && createEncodingSwitch(column, role === "y"),
    ),
    column && createEncodingDetails(column, role === "y"),
    createErrorSlot(role, name),
    children,
  );
}

/** Create a select for each further outcome and, once there is a first one, a button that adds another. */
function createOtherOutcomeFields() {
  const { y, other_outcomes: names } = sessionState.formState;
  const createRow = (name, index) => {
    const replaceName = (...newNames) =>
      updateForm({ other_outcomes: names.toSpliced(index, 1, ...newNames) });
    const column = findColumn(name);
    return createElement(
      "div.outcome",
      {},
      createElement(
        "div.line",
        {},
        createColumnSelect(`outcome ${index}`, "Also explain", name, replaceName, {
          isEligible: isOutcomeEligible,
        }),
        column && createEncodingSwitch(column, true),
        createButton("button.remove", "×", () => replaceName(), { "aria-label": "Remove this column" }),
      ),
      column && createEncodingDetails(column, true),
      createErrorSlot("y", name),
    );
  };
  const addOutcome = () => {
    updateForm({ other_outcomes: [...names, null] });
    document.querySelector(`[data-key="outcome ${names.length}"]`).focus();
  };
  return [names.map(createRow), y !== null && createButton("button.link", "+ Add an outcome", addOutcome)];
}

/** Create the selects for the two compared levels of a categorical x. The fit response lists the levels. */
function createContrastField() {
  const { result } = serverState;
  const { x, contrast: chosenContrast } = sessionState.formState;
  if (!result && chosenContrast) {
    const text = `Stop comparing ${chosenContrast.join(" with ")}`;
    return createButton("button.link", text, () => updateForm({ contrast: null }));
  }
  if (result?.x !== x || !result.headline.contrast || result.headline.levels.length < 2) return null;
  const contrast = chosenContrast ?? result.headline.contrast;
  const options = result.headline.levels.map((level) => [level, level]);
  const createLevelSelect = (index, label) =>
    createSelect(label, label, options, contrast[index], (level) => {
      const otherLevel = level === contrast[1 - index] ? contrast[index] : contrast[1 - index];
      updateForm({ contrast: index ? [otherLevel, level] : [level, otherLevel] });
    });
  return createElement(
    "div.line",
    { id: "contrast" },
    createLevelSelect(0, "Group"),
    createElement("span.muted", {}, "against"),
    createLevelSelect(1, "Reference group"),
  );
}

const createLabeledField = (label, hint, field) =>
  createElement(
    "label.optional",
    { "data-key": `${label} field` },
    createElement("span", {}, label, hint && createElement("small.muted", {}, hint)),
    field,
  );

function createOptionalField(role, label, hint, options, ...children) {
  const name = sessionState.formState[role];
  const onSelect = (selectedName) => updateForm({ [role]: selectedName });
  return createElement(
    "div",
    { "data-key": `${role} field` },
    createLabeledField(
      label,
      hint,
      createColumnSelect(role, label, name, onSelect, { placeholder: "None", ...options }),
    ),
    children,
    createErrorSlot(role, name),
  );
}

const createTextField = (label, hint, properties) =>
  createLabeledField(
    label,
    hint,
    createElement("input", { type: "text", "aria-label": label, ...properties }),
  );

/** Create the input for the display name of the column in `role`, or return null if there is none. */
function createLabelField(role, label) {
  const { labels, [role]: column } = sessionState.formState;
  if (column === null) return null;
  return createTextField(label, "in sentences and plots", {
    maxLength: 100,
    placeholder: column,
    value: getEntry(labels, column) ?? "",
    oninput: ({ target }) =>
      updateForm({ labels: withEntry(labels, column, target.value) }, { typing: true }),
  });
}

function createOptionalFields() {
  const { split, moderator, title } = sessionState.formState;
  const isGrouping = (column) => column.distinct < serverState.table.n;
  const moderatorColumn = findColumn(moderator);
  return createElement(
    "fieldset",
    { "data-key": "optional" },
    createOptionalField(
      "split",
      "Split by",
      "an answer for each group",
      { isEligible: (column) => isGrouping(column) || column.numeric, hasDateParts: true },
      findColumn(split)?.kind === "number" && createBreaksField(split, "Automatic, or type: 30 50"),
    ),
    createOptionalField(
      "moderator",
      "Varies with",
      "what may change the slope",
      { isEligible: (column) => column.kind !== "text", hasDateParts: true },
      moderatorColumn?.numeric && [
        createElement("div.line.end", {}, createEncodingSwitch(moderatorColumn)),
        createEncodingDetails(moderatorColumn),
      ],
    ),
    createOptionalField("cluster", "Cluster by", "rows that belong together", { isEligible: isGrouping }),
    createOptionalField("weights", "Weight by", "how much a row counts", {
      isEligible: ({ numeric }) => numeric,
    }),
    createLabelField("y", "Label for y"),
    createLabelField("x", "Label for x"),
    createTextField("Title", "of the report and the slide", {
      maxLength: 300,
      value: title ?? "",
      oninput: ({ target }) => storeForm({ ...sessionState.formState, title: target.value || null }),
    }),
  );
}

/** Render the form, with the current error beside the field that caused it, or else above the result. */
function renderForm() {
  const { table, notice, error } = serverState;
  const sheetOptions = table.sheets.map((name) => [name, name]);
  isErrorPlaced = false;
  patchChildren(
    getElement("choices"),
    sheetOptions.length > 1 &&
      createLabeledField(
        "Sheet",
        null,
        createSelect("sheet", "Sheet", sheetOptions, pendingOpening?.sheet ?? table.sheet, openSheet),
      ),
    notice && createElement("p.caution", { id: "notice" }, notice),
    createRoleField(
      "y",
      "Outcome",
      "what you want to explain",
      isOutcomeEligible,
      createOtherOutcomeFields(),
    ),
    createRoleField(
      "x",
      "Depends on",
      "what you are asking about",
      ({ kind }) => kind !== "text",
      createContrastField(),
    ),
    createControlsField(),
    createFiltersField(),
    createOptionalFields(),
  );
  showGeneralError(isErrorPlaced ? null : error);
}

function showGeneralError(error) {
  const container = getElement("general-error");
  const hadFocus = container.contains(document.activeElement);
  patchChildren(container, error && createErrorBox(error));
  if (hadFocus && !error) document.querySelector('[data-view="answer"]').focus();
}
