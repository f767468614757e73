// The answer: its sentence, plot and numbers, and the code that reproduces it.

function createCodeBlock(label, text) {
  const onclick = async ({ target }) => {
    target.firstChild.data = await navigator.clipboard.writeText(text).then(
      () => "Copied",
      () => "Select it to copy",
    );
    setTimeout(() => (target.firstChild.data = "Copy"), 1500);
  };
  return createElement(
    "div.code",
    {},
    createElement(
      "h3",
      {},
      label,
      createElement("button", { onclick, "aria-label": `Copy the ${label.toLowerCase()}` }, "Copy"),
    ),
    createElement("pre.card", { id: label.toLowerCase() }, text),
  );
}

function createCodeSection({ command, python }) {
  const { table } = serverState;
  const pastedLink = createButton("button.link", "Save the pasted cells", () => downloadFile("cells"));
  return [
    createElement("h2", { "data-key": "code" }, "Do it again"),
    createElement(
      "p.muted",
      {},
      table.otherHeaderKey
        ? [pastedLink, ", and run either in the same folder."]
        : sessionState.formState.file.startsWith("example:")
          ? "Either gives these same numbers."
          : `Either gives these same numbers, from the folder that holds ${table.name}.`,
    ),
    createElement("div.codes", {}, createCodeBlock("Command", command), createCodeBlock("Python", python)),
  ];
}

/** Create the column beside the plot, with the raw and adjusted slopes and the facts of the sample. */
function createSlopeSummary({ headline, correlation, breakdown }) {
  const createCard = ({ kind, name, slope, lines }) =>
    createElement(
      `p.${kind}`,
      {},
      createElement("span.name", {}, name),
      createElement("strong", {}, slope),
      lines.map((line) => createElement("span", {}, line)),
    );
  const createFact = ([name, fact]) =>
    createElement("div", {}, createElement("dt", {}, name), " ", createElement("dd", {}, fact));
  return createElement(
    "div",
    {},
    breakdown && createElement("h3", {}, "All rows together"),
    createElement("div.slope-cards", {}, headline.cards.map(createCard)),
    createElement("dl", {}, [correlation, ...headline.facts].filter(Boolean).map(createFact)),
    createElement("p.meaning.muted", {}, headline.meaning),
  );
}

/** Create the comparison of several outcomes, and the heading of the first one's own answer. */
const createOverview = (overview, width) => [
  createElement(
    "section",
    { id: "overview" },
    createFromHtml("div.detail", overview.html),
    createFigure({ ...overview, width }),
  ),
  createElement("h2", { "data-key": "first outcome" }, overview.nextHeading),
];

function renderResult() {
  const { result, error } = serverState;
  getElement("downloads").hidden = getElement("jump").hidden = !result;
  if (!result) {
    const message = !error
      ? "Choose an outcome and what it depends on, and the answer appears here."
      : error.column === null
        ? "There is no answer for these choices."
        : `“${error.column}” needs your decision. The answer follows at once.`;
    return patchChildren(getElement("answer-view"), createElement("p.waiting", {}, message));
  }
  const { sentence, cautions, notes } = result.headline;
  const { width } = result.requestForm;
  patchChildren(
    getElement("answer-view"),
    result.overview && createOverview(result.overview, width),
    createElement("p.lead", { id: "sentence" }, sentence),
    createCheckTally(result),
    cautions.map((caution) => createElement("p.caution", {}, caution)),
    createElement(
      "div.beside",
      {},
      createElement(
        "div",
        {},
        createFigure({ ...result, width }),
        result.breakdown && createFromHtml("div.detail", result.breakdown, { id: "split" }),
      ),
      createSlopeSummary(result),
    ),
    createCheckList(result),
    createCoefficientSection(result),
    notes.length > 0 && [createElement("h2", { "data-key": "notes" }, "Notes"), createNoteList(notes)],
    createCodeSection(result),
  );
}
