// The views (start, data and answer), each of which is an entry in the browser's history.

/** Show the start screen, or else the form with the selected view. */
function renderLayout() {
  const { table } = serverState;
  const isWorkspaceOpen = Boolean(sessionState.formState && table) && sessionState.view !== "start";
  getElement("start").hidden = isWorkspaceOpen;
  getElement("work").hidden = !isWorkspaceOpen;
  getElement("other-file").hidden = !table;
  getElement("other-file").textContent = isWorkspaceOpen ? "Other data" : "Back to it";
  setChildren(
    getElement("file-name"),
    table && [
      createElement("strong", {}, table.name),
      createElement("span.muted", {}, formatCount(table.n, "row")),
    ],
  );
  document.title = table ? `${table.name} · partialout` : "partialout";
  for (const button of document.querySelectorAll("[data-view]")) {
    button.setAttribute("aria-pressed", button.dataset.view === sessionState.view);
    getElement(`${button.dataset.view}-view`).hidden = button.dataset.view !== sessionState.view;
  }
}

function showView(name) {
  if (name !== sessionState.view) history.pushState({ view: name }, "");
  sessionState.view = name;
  saveSessionState();
  renderLayout();
}

history.replaceState({ view: sessionState.view }, "");
addEventListener("popstate", ({ state }) => {
  sessionState.view = state?.view ?? "start";
  showView(sessionState.view);
});
for (const button of document.querySelectorAll("[data-view]"))
  button.onclick = () => showView(button.dataset.view);
getElement("other-file").onclick = () =>
  showView(sessionState.view !== "start" ? "start" : serverState.result ? "answer" : "data");

// On a narrow screen the result is below the form, and a button scrolls to it while it is off screen.
getElement("jump").onclick = () => {
  showView("answer");
  getElement("results").scrollIntoView({ behavior: "smooth" });
};
new IntersectionObserver(
  ([intersection]) => getElement("jump").classList.toggle("needless", intersection.isIntersecting),
  {
    rootMargin: "0px 0px -12% 0px",
  },
).observe(getElement("results"));
