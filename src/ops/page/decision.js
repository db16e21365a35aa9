// The dialog that shows one waiting call in full, and approves or denies that call and no other.

import { api, statusOf } from "./api.js";
import { revealed } from "./diff.js";
import { byId, dialogById, h, render } from "./dom.js";
import { count, duration, size, time } from "./format.js";
import { facts, panel } from "./widgets.js";

/** @import { WaitingCall } from "./api.js" */

const NAME_KEY = "mcp-sidecar-confirmer-name";
const GONE =
  "This call is no longer waiting: somebody else decided it, its caller gave up, or its time ran out. " +
  "The Calls tab shows how it ended.";
/** JSON has these only between its values, where they hide nothing. */
const LAYOUT = /([\n\r\t]+)/;

const dialog = dialogById("decision");
const nameInput = /** @type {HTMLInputElement} */ (byId("decision-name"));
const reasonInput = /** @type {HTMLInputElement} */ (byId("decision-reason"));
/** @type {WaitingCall | null} */
let shown = null;

/** @param {WaitingCall} call */
export const timeLeft = (call) => duration(Math.max(0, Math.floor(call.msLeft / 1000)));

/**
 * The text is never parsed, since that could round a number or drop a repeated key.
 * @param {string} text
 */
function argumentsPanel(text) {
  const content = new DocumentFragment();
  // Splitting on a group puts the matches at the odd places.
  const parts = text.split(LAYOUT).flatMap((run, index) => (index % 2 === 0 ? revealed(run) : run));
  // There may be more parts than one call can take.
  for (const part of parts) content.append(part);
  const extent = `${size(new Blob([text]).size)}, ${count(text.split("\n").length, "line")}`;
  return panel(`Arguments (${extent})`, "pre.text", [content]);
}

/** @param {string | null} name The caller chose it, so it may have invisible characters too. */
const nameView = (name) => name !== null && h("span", {}, ...revealed(name));

/** @param {WaitingCall} call */
export function openDecision(call) {
  shown = call;
  render("decision-title", "Allow ", ...revealed(call.tool), " to run?");
  byId("decision-body").replaceChildren();
  render(
    "decision-body",
    facts({
      Server: call.server,
      Tenant: nameView(call.tenant),
      Profile: call.profile,
      User: nameView(call.user),
      Thread: nameView(call.thread),
      Started: time(call.startedAt),
    }),
    argumentsPanel(call.arguments),
  );
  render("decision-status");
  nameInput.value = sessionStorage.getItem(NAME_KEY) ?? "";
  reasonInput.value = "";
  followDecision([call]);
  dialog.showModal();
  // Some browsers draw no scroll bar until it is used.
  const text = dialog.querySelector("pre");
  byId("decision-more").hidden = text === null || text.scrollHeight <= text.clientHeight;
}

/**
 * Counts the shown call's time down, and says when it has stopped waiting.
 * @param {WaitingCall[]} calls All that are waiting now.
 */
export function followDecision(calls) {
  if (shown === null) return;
  const call = calls.find(({ id }) => id === shown?.id);
  for (const part of dialog.querySelectorAll(".undecided")) part.toggleAttribute("hidden", !call);
  render("decision-time", call ? `${timeLeft(call)} left. After that it is denied.` : GONE);
}

/**
 * @param {"approve" | "deny"} verb
 * @param {{name: string} | {reason: string}} remarks
 */
async function decide(verb, remarks) {
  const call = shown;
  if (call === null) return;
  try {
    await api("POST", `confirmations/${encodeURIComponent(call.id)}/${verb}`, remarks);
  } catch (error) {
    if (statusOf(error) !== 404) throw error;
    if (call === shown) followDecision([]);
    throw new Error(`Your decision on ${call.tool} had no effect, as the call had stopped waiting.`, { cause: error });
  }
  // A slow answer must not close the dialog of the next call.
  if (call === shown) dialog.close();
  return `${verb === "approve" ? "Approved" : "Denied"} the call to ${call.tool}.`;
}

/** @type {import("./actions.js").Actions} */
export const decisionActions = {
  approveCall: () => decide("approve", { name: nameInput.value.trim() }),
  denyCall: () => decide("deny", { reason: reasonInput.value.trim() }),
};

nameInput.addEventListener("input", () => sessionStorage.setItem(NAME_KEY, nameInput.value));
// Arguments may be private, so they don't stay in the page.
dialog.addEventListener("close", () => {
  if (dialog.open) return;
  shown = null;
  byId("decision-body").replaceChildren();
});
