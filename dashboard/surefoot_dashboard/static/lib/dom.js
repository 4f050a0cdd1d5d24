// Building the page. Strings become text nodes, and nothing is ever parsed as HTML.

export const $ = (selector, within = document) => within.querySelector(selector);

const present = (value) => value !== null && value !== undefined && value !== false;

/** An element, as in h("a.button", {href}, "Open"). Attributes are optional; children may nest. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (present(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

function fill(parent, children) {
  for (const child of children.flat(Infinity)) if (present(child)) parent.append(child);
  return parent;
}

/** Sets an element's children, changing only what differs: focus and selection survive. */
export function render(target, ...children) {
  update(target, fill(document.createDocumentFragment(), children));
}

function update(parent, wanted) {
  const fresh = [...wanted.childNodes];
  const keys = new Set(fresh.map((node) => node.dataset?.key));
  const keyed = new Map();
  for (const node of [...parent.children]) {
    const { key } = node.dataset;
    if (key && keys.has(key)) keyed.set(key, node);
    else if (key) node.remove();
  }
  let place = parent.firstChild;
  for (const node of fresh) {
    const key = node.dataset?.key;
    const old = key ? keyed.get(key) : !place?.dataset?.key && place;
    const kept = old && old.nodeName === node.nodeName ? adopt(old, node) : node;
    if (kept === place) place = place.nextSibling;
    else parent.insertBefore(kept, place);
  }
  while (place) {
    const next = place.nextSibling;
    place.remove();
    place = next;
  }
}

function adopt(old, node) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (old.type === "checkbox") old.checked = node.checked;
  if (old.type === "range" && old !== document.activeElement)
    old.value = node.getAttribute("value");
  update(old, node);
  return old;
}

/** Handles an event on whatever matches, now or after any later `render`. */
export function on(root, type, selector, handle) {
  root.addEventListener(type, (event) => {
    const element = event.target.closest(selector);
    if (element) handle(element, event);
  });
}

export function say(element, text) {
  render(element, text);
  element.hidden = !text;
}

/** Fills a <select> from [value, label] pairs, and keeps what was chosen if it is still there. */
export function offer(select, choices) {
  render(
    select,
    choices.map(([value, label]) => h("option", { value, "data-key": `=${value}` }, label)),
  );
}

/** Fills a <select> that filters by one of `values`. The chosen one need not be among them yet. */
export function offerFilter(select, all, values, chosen, label = String) {
  const offered = new Set([...values, ...(chosen ? [chosen] : [])]);
  offer(select, [["", all], ...[...offered].map((value) => [value, label(value)])]);
  if (select.value !== (chosen ?? "")) select.value = chosen ?? "";
}

export function debounced(action) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, 200);
  };
}
