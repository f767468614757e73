// DOM construction helpers. Strings are always inserted as text, never as HTML.

const getElement = (id) => document.getElementById(id);
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** The properties with which each element was created. */
const propertiesByElement = new WeakMap();
const isAttributeName = (name) => name.includes("-") || name === "role";

/**
 * Create an element from a `selector` such as "p.muted". Hyphenated `properties` and `role` become
 * attributes.
 */
function createElement(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  setChildren(element, ...children);
  for (const [name, value] of Object.entries(properties)) {
    if (isAttributeName(name)) element.setAttribute(name, value);
    else element[name] = value;
  }
  propertiesByElement.set(element, properties);
  return element;
}

/** Replace the children of `element`, omitting false, null and empty ones. */
function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
}

/** Create a select from `options`, which are [value, text] pairs. `key` identifies it after a re-render. */
function createSelect(key, label, options, selectedValue, onSelect, properties = {}) {
  const items = options.map(([value, text]) =>
    createElement("option", { selected: value === selectedValue }, text),
  );
  const onchange = (event) => onSelect(options[event.target.selectedIndex][0]);
  return createElement("select", { "data-key": key, "aria-label": label, onchange, ...properties }, items);
}

/** Create an element from `innerHTML`, in which the server has already escaped the user's text. */
const createFromHtml = (selector, innerHTML, properties = {}) =>
  createElement(selector, { innerHTML, ...properties });

const createButton = (selector, text, onclick, properties = {}) =>
  createElement(selector, { type: "button", onclick, ...properties }, text);

const createNoteList = (items) =>
  createElement(
    "ul.notes",
    {},
    items.filter(Boolean).map((item) => createElement("li", {}, item)),
  );

/** Create a figure from the SVG text `plot`, which the server laid out for `width` pixels. */
const createFigure = ({ plot, caption, width }) =>
  createElement(
    "figure.card",
    {},
    createFromHtml("div.drawing", plot, {
      role: "img",
      "aria-label": caption,
      style: `max-width: ${width}px`,
    }),
    createElement("figcaption", {}, caption),
  );
