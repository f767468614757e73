// Text wrapping for the animated plot and the downloads.

document.documentElement.classList.add("scripted");

/**
 * Split `text` into lines of at most `maxWidth` pixels, at spaces where possible.
 * Text beyond `maxLines` is replaced by an ellipsis.
 */
function wrapText(text, fontSize, maxWidth, maxLines, fontWeight = 400) {
  const isTooWide = (line) => measureTextWidth(line, fontSize, fontWeight) > maxWidth;
  const lines = [""];
  for (const word of text.split(/(?= )/)) {
    for (const token of isTooWide(word) ? [...word] : [word]) {
      if (isTooWide(lines.at(-1) + token)) lines.push(token.trimStart());
      else lines[lines.length - 1] += token;
    }
  }
  return lines.length > maxLines ? [...lines.slice(0, maxLines - 1), `${lines[maxLines - 1].slice(0, -1)}…`] : lines;
}

/** Append one <text> element to `parent` for each of `lines`. `y` is the first line's baseline. */
function addTextLines(parent, lines, x, y, fontSize, attributes = {}) {
  lines.forEach((line, i) =>
    addSvgElement(parent, "text", { x, y: y + 1.25 * fontSize * i, "font-size": fontSize, ...attributes }, line),
  );
}
