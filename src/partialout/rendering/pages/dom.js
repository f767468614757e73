// DOM helpers that every page's scripts share: SVG elements, text measurement and downloads.

const FONT_FAMILY = getComputedStyle(document.body).fontFamily;
const measuringContext = document.createElement("canvas").getContext("2d");

/** Set each of `attributes` on `element`, and return `element`. */
function setAttributes(element, attributes) {
  for (const name in attributes) element.setAttribute(name, attributes[name]);
  return element;
}

/** Create and return an SVG element. It is appended to `parent` unless that is null. */
function addSvgElement(parent, tag, attributes = {}, text = "") {
  const element = setAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
  element.textContent = text;
  parent?.append(element);
  return element;
}

/** Return the width in pixels of `text` in the page's font. `fontSize` is in pixels. */
function measureTextWidth(text, fontSize, fontWeight = 400) {
  measuringContext.font = `${fontWeight} ${fontSize}px ${FONT_FAMILY}`;
  return measuringContext.measureText(text).width;
}

/** Make the browser save the content of `url` as `fileName`. */
function downloadUrl(url, fileName) {
  Object.assign(document.createElement("a"), { href: url, download: fileName }).click();
}

/** Make the browser save `blob` as `fileName`. */
function downloadBlob(blob, fileName) {
  const url = URL.createObjectURL(blob);
  downloadUrl(url, fileName);
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
