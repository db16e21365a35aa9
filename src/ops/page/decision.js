// The dialog that shows one waiting call, and approves or denies that call and no other.

import { api, request, statusOf } from "./api.js";
import { revealed } from "./diff.js";
import { byId, dialogById, h, render } from "./dom.js";
import { openDialog } from "./feedback.js";
import { count, duration, number, size, time } from "./format.js";
import { button, facts, panel } from "./widgets.js";

/** @import { WaitingCall } from "./api.js" */
/** @import { Child } from "./dom.js" */

const NAME_KEY = "mcp-sidecar-confirmer-name";
const GONE =
  "This call is no longer waiting: somebody else decided it, its caller gave up, or its time ran out. " +
  "The Calls tab shows how it ended.";
/** JSON has these only between its values, where they hide nothing. */
const LAYOUT = /([\n\r\t]+)/;
/** What `is_invisible` in src/relay/confirmations.rs matches. */
const INVISIBLE = new RegExp(
  String.raw`[\x7f-\x9f\xad\u061c\u115f\u1160\u180e\u200b-\u200f\u2028-\u202e\u2060-\u206f\u2800` +
    String.raw`\u3164\ufeff\uffa0\u{e0000}-\u{e01ef}]|\u034f|[\ufe00-\ufe0f]`,
  "gu",
);
/** Whole arguments may be many megabytes, which would freeze the tab, so they are worked on in parts of this length. */
const PART_LENGTH = 32 * 1024;

const dialog = dialogById("decision");
const nameInput = /** @type {HTMLInputElement} */ (byId("decision-name"));
const reasonInput = /** @type {HTMLInputElement} */ (byId("decision-reason"));
/** @type {WaitingCall | null} */
let shown = null;
/** @type {string[]} The shown call's whole arguments, unescaped, if they were cut and have been fetched. */
let parts = [];
/** Aborted once the call is no longer shown. */
let showing = new AbortController();

/** @param {WaitingCall} call */
export const timeLeft = (call) => duration(Math.max(0, Math.floor(call.msLeft / 1000)));

/** @param {string} text */
const extentOf = (text) => `${size(new Blob([text]).size)}, ${count(text.split("\n").length, "line")}`;

/** @param {string} unit */
const escapeUnit = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;

/** @param {string} json It stays JSON of the same value. */
const escaped = (json) => json.replace(INVISIBLE, (character) => character.split("").map(escapeUnit).join(""));

/** @param {string} text No character is split, since its halves would not be escaped. */
function partsOf(text) {
  const found = [];
  for (let start = 0, end; start < text.length; start = end) {
    end = start + PART_LENGTH;
    if ((text.codePointAt(end - 1) ?? 0) > 0xffff) end += 1;
    found.push(text.slice(start, end));
  }
  return found;
}

/**
 * The text is never parsed, since that could round a number or drop a repeated key.
 * @param {string} text
 * @param {string} extent
 */
function drawArguments(text, extent) {
  const content = new DocumentFragment();
  // Splitting on a group puts the matches at the odd places.
  const runs = text.split(LAYOUT).flatMap((run, index) => (index % 2 === 0 ? revealed(run) : run));
  // There may be more runs than one call can take.
  for (const run of runs) content.append(run);
  byId("decision-arguments").replaceChildren(panel(`Arguments (${extent})`, "pre.text", [content]) || "");
  // Some browsers draw no scroll bar until it is used.
  const box = dialog.querySelector("pre");
  byId("decision-more").hidden = box === null || box.scrollHeight <= box.clientHeight;
}

/**
 * @param {string} warning
 * @param {Child[]} buttons
 */
const drawCut = (warning, ...buttons) =>
  render("decision-cut", h("p.note.bad", {}, warning), h("div.pager", {}, ...buttons));

/** @param {number} index */
function drawPart(index) {
  const place = `part ${number(index + 1)} of ${number(parts.length)}`;
  /** @type {(label: string, to: number) => Child} */
  const turn = (label, to) => button(label, "showPart", String(to), { name: "part", key: label });
  drawCut(
    `This is ${place}. Approving sends all the parts.`,
    // Each end leads to the other, so that no button moves or goes while it is being pressed.
    turn("Previous", (index + parts.length - 1) % parts.length),
    turn("Next", (index + 1) % parts.length),
    button("Download", "saveArguments", "", { name: "all the arguments" }),
  );
  drawArguments(escaped(parts[index]), place);
}

/** @param {string} id */
async function fetchArguments(id) {
  const { signal } = showing;
  try {
    const response = await request("GET", `confirmations/${encodeURIComponent(id)}/arguments`, undefined, signal);
    const text = await response.text();
    // A slow answer must not show in the dialog of the next call.
    signal.throwIfAborted();
    parts = partsOf(text);
    render("decision-status");
    drawPart(0);
    dialog.querySelector("pre")?.focus();
  } catch (error) {
    if (!signal.aborted) throw error;
  }
}

async function saveArguments() {
  const download = `arguments-${shown?.id}.json`;
  const blobs = [];
  for (const part of parts) {
    blobs.push(new Blob([escaped(part)]));
    if (blobs.length % 8 === 0) await new Promise((resolve) => setTimeout(resolve));
  }
  const href = URL.createObjectURL(new Blob(blobs, { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download }).click();
  URL.revokeObjectURL(href);
}

/** Arguments may be private, so they don't stay in the page. */
function forgetCall() {
  showing.abort();
  [shown, parts, showing] = [null, [], new AbortController()];
  for (const id of ["decision-body", "decision-cut", "decision-arguments"]) byId(id).replaceChildren();
}

/** @param {string | null} name The caller chose it, so it may have invisible characters too. */
const nameView = (name) => name !== null && h("span", {}, ...revealed(name));

/** @param {WaitingCall} call */
export function openDecision(call) {
  forgetCall();
  shown = call;
  render("decision-title", "Allow ", ...revealed(call.tool), " to run?");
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
  );
  render("decision-status");
  nameInput.value = sessionStorage.getItem(NAME_KEY) ?? "";
  reasonInput.value = "";
  followDecision([call]);
  openDialog(dialog);
  if (call.argumentsCut) {
    drawCut(
      `The arguments are cut: this is only the start of ${size(call.argumentsBytes)}. Approving sends all of them.`,
      button("Show all", "fetchArguments", call.id, { name: "the arguments" }),
    );
  }
  drawArguments(call.arguments, call.argumentsCut ? "only the start" : extentOf(call.arguments));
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
  fetchArguments,
  saveArguments,
  showPart: (index) => drawPart(Number(index)),
  approveCall: () => decide("approve", { name: nameInput.value.trim() }),
  denyCall: () => decide("deny", { reason: reasonInput.value.trim() }),
};

nameInput.addEventListener("input", () => sessionStorage.setItem(NAME_KEY, nameInput.value));
dialog.addEventListener("close", () => {
  if (!dialog.open) forgetCall();
});
