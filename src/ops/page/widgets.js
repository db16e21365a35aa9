// The small parts that several views are drawn from.

import { h } from "./dom.js";
import { number } from "./format.js";

/** @import { Child } from "./dom.js" */

export const PAGE_SIZE = 50;

/**
 * The label and tone of each state of a server or a session, and of each outcome of a call.
 * @type {Record<string, [string, string]>}
 */
const STATES = {
  connected: ["Connected", "good"],
  idle: ["Idle", "calm"],
  unchecked: ["Not checked", "off"],
  busy: ["Busy", "good"],
  warm: ["Warm", "calm"],
  connecting: ["Connecting", "warn"],
  opening: ["Opening", "warn"],
  needs_auth: ["Needs sign-in", "warn"],
  down: ["Down", "bad"],
  invalid: ["Invalid", "bad"],
  disabled: ["Disabled", "off"],
  in_flight: ["In flight", "calm"],
  ok: ["OK", "good"],
  tool_error: ["Tool error", "warn"],
  rpc_error: ["RPC error", "bad"],
  cancelled: ["Cancelled", "off"],
  not_sent: ["Not sent", "bad"],
  unknown: ["Unknown", "bad"],
  turned_away: ["Turned away", "bad"],
  withheld: ["Withheld", "bad"],
  ask_again: ["Ask again", "calm"],
};

/** @param {string} state */
export function pill(state) {
  const [label, tone] = STATES[state] ?? [state, "off"];
  return h(`span.pill.${tone}`, {}, label);
}

/**
 * @param {string} label
 * @param {string} action The name of the action that a click runs.
 * @param {string} subject What the action is given.
 * @param {{name?: string, key?: string}} options A screen reader adds `name` to the label. Buttons that replace each
 *   other share a `key`, and so the focus.
 */
export function button(label, action, subject, { name = subject, key = action } = {}) {
  const data = { "data-key": key, "data-action": action, "data-subject": subject };
  return h("button", { ...data, type: "button", "aria-label": `${label} ${name}` }, label);
}

/** @param {string} text */
export const empty = (text) => h("p.empty", {}, text);

/** @param {Record<string, Child>} values Those that are empty are left out. */
export function facts(values) {
  const given = Object.entries(values).filter(([, value]) => value);
  return h("dl.facts", {}, ...given.map(([label, value]) => h("div", {}, h("dt", {}, label), h("dd", {}, value))));
}

/**
 * A titled block, which takes the focus since it may need scrolling.
 * @param {string} title
 * @param {string} selector
 * @param {Child[]} content
 */
export function panel(title, selector, content) {
  const body = h(selector, { tabindex: "0", role: "group", "aria-label": title }, ...content);
  return content.length > 0 && h("div.panel", { "data-key": title }, h("h3", {}, title), body);
}

/**
 * @param {string} title
 * @param {string | null | undefined} text
 */
export const textPanel = (title, text) => panel(title, "pre.text", text ? [text] : []);

/** @param {string[]} lines */
export const stderrPanel = (lines) =>
  panel("Stderr", "div.log", lines.length > 0 ? [h("pre", {}, lines.join("\n"))] : []);

/**
 * @template Row
 * @param {Record<string, (row: Row) => Child>} columns What each column shows, by its title.
 * @param {Row[]} rows
 * @param {(row: Row) => string} keyOf
 * @param {(row: Row) => Child} buttonOf
 */
export function table(columns, rows, keyOf, buttonOf) {
  const titles = Object.keys(columns).map((label) => h("th", {}, label));
  const body = rows.map((row) => {
    const cells = Object.entries(columns).map(([label, show]) => h("td", { "data-label": label }, show(row)));
    return h("tr", { "data-key": keyOf(row) }, ...cells, h("td", {}, buttonOf(row)));
  });
  const head = h("tr", {}, ...titles, h("th", { "aria-label": "Action" }));
  return h("table", {}, h("thead", {}, head), h("tbody", {}, ...body));
}

/**
 * Where a page starts, once a list that has shrunk is allowed for.
 * @param {number} offset
 * @param {number} total
 */
export const clampOffset = (offset, total) =>
  Math.min(offset, Math.max(0, Math.ceil(total / PAGE_SIZE) - 1) * PAGE_SIZE);

/**
 * @param {string} action It is given the offset to go to.
 * @param {number} offset
 * @param {number} total
 */
export function pager(action, offset, total) {
  const end = Math.min(offset + PAGE_SIZE, total);
  /** @type {(label: string, to: number) => Child} */
  const turn = (label, to) => button(label, action, String(to), { name: "page", key: label });
  return h(
    "div.pager",
    {},
    h("span.hint", {}, `${number(offset + 1)}–${number(end)} of ${number(total)}`),
    offset > 0 && turn("Previous", offset - PAGE_SIZE),
    end < total && turn("Next", end),
  );
}
