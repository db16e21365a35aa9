// Builds elements and updates them in place. A string only ever becomes a text node, never markup.

/** @typedef {Node | string | false | null} Child */

const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = ["svg", "rect"];
const POINTED_ROW = "#dashboard :is(tbody tr, details, li):hover";

/** @type {Element | null} The list whose rows keep their places during this redraw. */
let heldList = null;

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} id */
export const dialogById = (id) => /** @type {HTMLDialogElement} */ (byId(id));

/** @param {string} id */
export const formById = (id) => /** @type {HTMLFormElement} */ (byId(id));

/**
 * @param {HTMLFormElement} form
 * @param {string} name
 */
export const fieldOf = (form, name) => /** @type {HTMLInputElement} */ (form.elements.namedItem(name));

/**
 * The trimmed text of each of a form's fields that is not empty.
 * @param {HTMLFormElement} form
 * @returns {Record<string, string>}
 */
export function filledFields(form) {
  const fields = [...new FormData(form)].map(([name, value]) => [name, String(value).trim()]);
  return Object.fromEntries(fields.filter(([, value]) => value));
}

/** @param {Child} child */
const isShown = (child) => child !== false && child !== null;

/**
 * @param {string} selector A tag and its classes, as in `p.note.bad`.
 * @param {Record<string, string>} attributes
 * @param {Child[]} children
 */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.includes(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(isShown));
  return element;
}

/**
 * Makes these an element's children. Whatever is the same is left alone, so that focus, selection and scrolling
 * outlive a poll, and a screen reader doesn't read it out again.
 * @param {string} id
 * @param {Child[]} children
 */
export function render(id, ...children) {
  const shown = children.filter(isShown).filter((child) => child !== "");
  morph(byId(id), shown.map((child) => (typeof child === "string" ? new Text(child) : child)));
}

/**
 * Redraws without moving the row under the pointer, so that a click lands on what it was aimed at.
 * @param {() => void} draw
 */
export function steadily(draw) {
  // On a touch screen, whatever was touched last counts as hovered.
  const row = matchMedia("(hover: hover)").matches ? document.querySelector(POINTED_ROW) : null;
  if (row === null) return draw();
  const { top } = row.getBoundingClientRect();
  heldList = row.parentElement;
  try {
    draw();
  } finally {
    heldList = null;
  }
  // What is above the row may have grown or shrunk. Scrolling makes up for that, and a short page needs room for it.
  const shift = row.isConnected ? row.getBoundingClientRect().top - top : 0;
  if (shift === 0) return;
  document.body.style.minHeight = `${Math.ceil(scrollY + shift + innerHeight)}px`;
  scrollBy(0, shift);
}

/** @param {Node} node */
const identity = (node) =>
  node instanceof HTMLElement ? (node.dataset.key ?? node.tagName + node.className) : node.nodeName;

/**
 * The rows that a list has now, in their order, and up to date. One that has left the list is marked as stale.
 * @param {Element} list
 * @param {Node[]} wanted
 */
function heldRows(list, wanted) {
  const rows = [...list.children];
  const fresh = new Map(wanted.map((node) => [identity(node), node]));
  byId("held").hidden = rows.map(identity).join() === wanted.map(identity).join();
  return rows.map((row) => {
    const stale = /** @type {Element} */ (row.cloneNode(true));
    stale.toggleAttribute("data-stale", true);
    return fresh.get(identity(row)) ?? stale;
  });
}

/** @param {Node} node */
const isRow = (node) => node instanceof HTMLElement && node.dataset.key !== undefined;

/**
 * Makes `parent`'s children equal to `wanted`, reusing those that have the same identity.
 * @param {Node} parent
 * @param {Node[]} wanted
 */
function morph(parent, wanted) {
  if (heldList !== null && parent === heldList && wanted.every(isRow)) wanted = heldRows(heldList, wanted);
  /** @type {Map<string, ChildNode[]>} */
  const spare = new Map();
  for (const node of parent.childNodes) spare.set(identity(node), [...(spare.get(identity(node)) ?? []), node]);
  const nodes = wanted.map((fresh) => adopt(spare.get(identity(fresh))?.shift(), fresh));
  // Removed first, so that the others need not move: moving a node takes its focus away.
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * @param {Node | undefined} old
 * @param {Node} fresh
 */
function adopt(old, fresh) {
  if (old instanceof Element && fresh instanceof Element) {
    // A button that now does something else is not busy with it.
    if (old.getAttribute("data-action") !== fresh.getAttribute("data-action")) old.ariaDisabled = null;
    old.toggleAttribute("data-stale", fresh.hasAttribute("data-stale"));
    // No other attribute is removed: `open` and `aria-disabled` are the user's doing, and must stay.
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    morph(old, [...fresh.childNodes]);
  } else if (old && old.nodeValue !== fresh.nodeValue) {
    old.nodeValue = fresh.nodeValue;
  }
  return old ?? fresh;
}
