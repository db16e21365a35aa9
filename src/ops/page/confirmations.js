// The calls that wait for an operator to agree: their list above every tab, and the page's title.
//
// Rows come and go at any moment, so none has an Approve button. Each opens a dialog that is about its call alone.

import { request } from "./api.js";
import { followDecision, openDecision, timeLeft } from "./decision.js";
import { revealed } from "./diff.js";
import { byId, h, render } from "./dom.js";
import { count, messageOf, number, userOf } from "./format.js";
import { triedTool } from "./trial.js";
import { PAGE_SIZE, button } from "./widgets.js";

/** @import { Confirmation, WaitingCall } from "./api.js" */
/** @typedef {{calls: WaitingCall[], error: string | null}} Waiting */

/** @type {Waiting} */
export const NONE_WAITING = { calls: [], error: null };
const TITLE = document.title;
const PREVIEW_LENGTH = 200;

/** @type {WaitingCall[]} */
let listed = [];

/**
 * It doesn't throw, because a list that can't be fetched must not hide the overview, which may say why.
 * @returns {Promise<Waiting>}
 */
export async function fetchWaiting() {
  try {
    const response = await request("GET", "confirmations");
    // The proxy's clock decides when a call expires, and the browser's may differ.
    const now = Date.parse(response.headers.get("Date") ?? "") || Date.now();
    /** @type {Confirmation[]} */
    const calls = await response.json();
    return { calls: calls.map((call) => ({ ...call, msLeft: Date.parse(call.expiresAt) - now })), error: null };
  } catch (error) {
    return { calls: [], error: messageOf(error) };
  }
}

/** @param {WaitingCall} call */
function row(call) {
  const start = call.arguments.slice(0, PREVIEW_LENGTH);
  return h(
    "li",
    { "data-key": call.id },
    h(
      "div.who",
      {},
      h(
        "span.title",
        {},
        h("code", {}, ...revealed(call.tool)),
        h("span", {}, `of ${call.server}, for `, ...revealed(userOf(call))),
      ),
      h("span.endpoint", {}, start === call.arguments ? start : `${start}…`),
    ),
    h("span.hint", {}, `${timeLeft(call)} left`),
    button("Review", "reviewCall", call.id, { name: `the call to ${call.tool}` }),
  );
}

/** @param {WaitingCall[]} calls */
function listView(calls) {
  if (calls.length === 0) return [];
  const cut = calls.length > PAGE_SIZE ? `. These are the oldest ${PAGE_SIZE}.` : "";
  return [
    h("h3.note.warn", {}, `${count(calls.length, "call")} waiting for your decision${cut}`),
    h("ul", {}, ...calls.slice(0, PAGE_SIZE).map(row)),
  ];
}

/** @param {Waiting} waiting */
export function drawTitle({ calls }) {
  document.title = calls.length > 0 ? `(${number(calls.length)} waiting) ${TITLE}` : TITLE;
}

/** @param {Waiting} waiting */
export function drawWaiting(waiting) {
  const { calls, error } = waiting;
  listed = calls;
  drawTitle(waiting);
  byId("waiting").hidden = calls.length === 0;
  render("waiting", ...listView(calls));
  // The dialog that tries a tool covers the list, and its own call may be in there.
  render("trial-waiting", ...listView(calls.filter((call) => call.tool === triedTool())));
  if (error === null) followDecision(calls);
}

/** @type {import("./actions.js").Actions} */
export const confirmationActions = {
  reviewCall(id) {
    const call = listed.find((call) => call.id === id);
    if (call) openDecision(call);
  },
};
