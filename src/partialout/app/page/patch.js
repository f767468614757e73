// In-place DOM updates, which keep the focus, the scroll offsets and a select's type-ahead text.

const FOCUSABLE_SELECTOR = "select, input, summary, button";

/**
 * Make the children of `container` equal to `children`, reusing each element that has the same key. If the
 * focused element is removed, focus the first field of its nearest remaining ancestor.
 */
function patchChildren(container, ...children) {
  const ancestors = [];
  for (let node = document.activeElement; container.contains(node); node = node.parentNode)
    ancestors.push(node);
  const template = createElement("div", {}, children);
  reconcileChildren(container, template);
  if (ancestors.length && !ancestors[0].isConnected) {
    ancestors
      .values()
      .filter((ancestor) => ancestor.isConnected)
      .map((ancestor) => ancestor.querySelector(FOCUSABLE_SELECTOR))
      .find(Boolean)
      ?.focus({ preventScroll: true });
  }
}

/** Map a key to each child node of `parent`: its tag, class and `data-key`, and its index among equals. */
function indexChildren(parent) {
  const counts = new Map();
  return new Map(
    [...parent.childNodes].map((node) => {
      const name = [node.nodeName, node.className, node.id, node.dataset?.key].join("|");
      counts.set(name, (counts.get(name) ?? 0) + 1);
      return [`${counts.get(name)}|${name}`, node];
    }),
  );
}

function reconcileChildren(parent, template) {
  const oldNodes = indexChildren(parent);
  const newNodes = indexChildren(template);
  for (const [key, node] of oldNodes) if (!newNodes.has(key)) node.remove();
  let nextNode = parent.firstChild;
  for (const [key, newNode] of newNodes) {
    const node = oldNodes.get(key) ?? newNode;
    if (node === nextNode) nextNode = node.nextSibling;
    else parent.insertBefore(node, nextNode);
    if (node !== newNode) reconcileNode(node, newNode);
  }
}

function reconcileNode(node, template) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== template.data) node.data = template.data;
    return;
  }
  const oldProperties = propertiesByElement.get(node);
  const properties = propertiesByElement.get(template);
  propertiesByElement.set(node, properties);
  if (!("innerHTML" in properties)) reconcileChildren(node, template);
  for (const [name, value] of Object.entries(properties)) {
    // The user can change these three. Text that is being typed, such as "1.", must stay as it is.
    const isEditable = ["value", "checked", "selected"].includes(name);
    if (value === (isEditable ? node[name] : oldProperties[name])) continue;
    if (isAttributeName(name)) node.setAttribute(name, value);
    else if (name !== "value" || node !== document.activeElement) node[name] = value;
  }
}
