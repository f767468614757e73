// Copying tables, downloading charts, and printing.

const SLIDE = { width: 960, height: 540, margin: 24, pixelRatio: 2 }; // The PNG is 1920 by 1080.

/** Copy the `data-copy` text of `button` to the clipboard. Return whether that succeeded. */
async function copyToClipboard(button) {
  try {
    await navigator.clipboard.writeText(button.dataset.copy);
  } catch {
    // A report served over plain HTTP, or in a frame, has no Clipboard API but can copy a selection.
    const textarea = document.body.appendChild(document.createElement("textarea"));
    textarea.value = button.dataset.copy;
    textarea.select();
    const isCopied = document.execCommand("copy");
    textarea.remove();
    return isCopied;
  }
  return true;
}

/** Replace the CSS color variables in `svg` with their light-theme values, for use outside the page. */
function resolveColorVariables(svg) {
  // A variable's value is the text "light-dark(...)". Only a color property resolves it.
  const probe = document.body.appendChild(document.createElement("span"));
  probe.style.colorScheme = "light";
  for (const name of ["fill", "stroke"]) {
    for (const element of svg.querySelectorAll(`[${name}^="var("]`)) {
      probe.style.color = element.getAttribute(name);
      element.setAttribute(name, getComputedStyle(probe).color);
    }
  }
  probe.remove();
}

/** Return an SVG blob of `figure` as a standalone slide, with `title`, `note`, its caption and a white background. */
function renderSlide(figure, title, note) {
  const { width, height, margin } = SLIDE;
  const contentWidth = width - 2 * margin;
  const isAnimated = figure.id === "scene";
  const svg = addSvgElement(null, "svg", { width, height, viewBox: `0 0 ${width} ${height}`, "font-family": FONT_FAMILY });
  addSvgElement(svg, "rect", { width, height, fill: "#ffffff" });
  const wrapHeading = (fontSize) => wrapText(title, fontSize, contentWidth, 5, 600);
  const headingSize = [21, 18].find((fontSize) => wrapHeading(fontSize).length <= 2) ?? 15;
  const heading = wrapHeading(headingSize);
  const headingHeight = 1.25 * headingSize * heading.length;
  const subtitle = isAnimated ? wrapText(stages[selectedStageIndex].title, 15, contentWidth, 2) : [];
  const caption = [note, figure.querySelector(".caption").textContent]
    .filter(Boolean)
    .flatMap((text) => wrapText(text, 11.5, contentWidth, 5));
  addTextLines(svg, heading, margin, margin + 16, headingSize, { fill: "var(--ink)", "font-weight": 600 });
  addTextLines(svg, subtitle, margin, margin + headingHeight + 16, 15, { fill: "var(--muted)" });
  const top = margin + headingHeight + 22 * subtitle.length + 4;
  const bottom = height - margin - 14 * caption.length;
  addTextLines(svg, caption, margin, bottom + 18, 11.5, { fill: "var(--muted)" });
  const chart = isAnimated ? renderSelectedStage(contentWidth, bottom - top) : figure.querySelector("template").content.firstChild.cloneNode(true);
  chart.removeAttribute("style");
  svg.append(setAttributes(chart, { x: margin, y: top, width: contentWidth, height: bottom - top }));
  resolveColorVariables(svg);
  return new Blob([new XMLSerializer().serializeToString(svg)], { type: "image/svg+xml" });
}

/** Rasterize `svgBlob`, and return a PNG blob. */
async function convertToPng(svgBlob) {
  const image = new Image();
  image.src = URL.createObjectURL(svgBlob);
  await image.decode();
  const canvas = document.createElement("canvas");
  [canvas.width, canvas.height] = [SLIDE.width * SLIDE.pixelRatio, SLIDE.height * SLIDE.pixelRatio];
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  URL.revokeObjectURL(image.src);
  return new Promise((resolve) => canvas.toBlob(resolve));
}

for (const button of document.querySelectorAll("[data-copy]")) {
  const label = button.textContent;
  button.addEventListener("click", async () => {
    button.textContent = (await copyToClipboard(button)) ? "Copied" : "Could not copy";
    setTimeout(() => (button.textContent = label), 1500);
  });
}

for (const button of document.querySelectorAll("[data-download]")) {
  button.addEventListener("click", async () => {
    const [{ name, title, note }, extension] = [button.parentElement.dataset, button.dataset.download];
    const svgBlob = renderSlide(button.closest("figure"), title, note);
    downloadBlob(extension === "png" ? await convertToPng(svgBlob) : svgBlob, `${name}.${extension}`);
  });
}

// Expand the section that the URL hash targets.
document.getElementById(location.hash.slice(1))?.closest("details")?.setAttribute("open", "");

// Expand all sections for printing, and collapse them again afterwards.
addEventListener("beforeprint", () => {
  const closedSections = [...document.querySelectorAll("details:not([open])")];
  for (const details of closedSections) details.open = true;
  addEventListener("afterprint", () => closedSections.forEach((details) => (details.open = false)), { once: true });
});
