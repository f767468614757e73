// The color theme: <button id="theme"> toggles light and dark, and the choice persists in localStorage.
{
  const root = document.documentElement;
  const storageKey = "partialout-theme";
  // A browser may deny localStorage to a file: URL. The choice then lasts until the page is reloaded.
  try {
    if (localStorage[storageKey]) root.dataset.theme = localStorage[storageKey];
  } catch {}
  document.getElementById("theme")?.addEventListener("click", () => {
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.dataset.theme = isDark ? "light" : "dark";
    try {
      localStorage[storageKey] = root.dataset.theme;
    } catch {}
  });
}
