// Errors, the fixes that they offer, and the list of applied fixes.

const isExclusion = (fix) => (fix.excluded ?? null) !== null;

/** Whether the form that is being rendered already shows the current error. */
let isErrorPlaced = false;

function applyFix({ fix, form }, column) {
  const { fixes, forms } = sessionState.formState;
  serverState.error = null;
  if (form) updateForm({ forms: withEntry(forms, column, form) });
  else if (!fixes.some(({ label }) => label === fix.label)) updateForm({ fixes: [...fixes, fix] });
}

function createErrorBox({ cause, advice, column, fixes }) {
  return createElement(
    "div.error",
    { role: "alert" },
    createElement("p", {}, cause),
    fixes.map((offer) => createButton("button", offer.text, () => applyFix(offer, column))),
    advice && createElement("details", {}, createElement("summary", {}, "More"), advice),
  );
}

/** Create the container beside a form field, with the current error if that concerns `role` and `column`. */
function createErrorSlot(role, column) {
  const { error } = serverState;
  const hasError =
    !isErrorPlaced && column !== null && error?.column === column && (error.role ?? role) === role;
  isErrorPlaced ||= hasError;
  return createElement("div.slot", { "data-role": role }, hasError && createErrorBox(error));
}

function createAppliedFixList() {
  const { fixes } = sessionState.formState;
  const createItem = (fix) =>
    createElement(
      "li",
      { "data-key": fix.label },
      `${fix.label}. `,
      createButton(
        "button.link",
        "Undo",
        () => updateForm({ fixes: fixes.filter((other) => other !== fix) }),
        {
          "aria-label": `Undo: ${fix.label}`,
        },
      ),
    );
  return fixes.length > 0 && createElement("ul", { id: "fixes" }, fixes.map(createItem));
}
