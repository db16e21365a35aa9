// The table of recent calls, and the dialog that explains one of them.

import { api, statusOf, withQuery } from "./api.js";
import { dialogById, filledFields, formById, h, render } from "./dom.js";
import { isAnyDialogOpen, openDialog } from "./feedback.js";
import { asksAgain, count, shortDuration, time, userOf } from "./format.js";
import { PAGE_SIZE, button, empty, facts, pill, table, textPanel } from "./widgets.js";

/** @import { Call } from "./api.js" */

/** The parts of a call's time, in the order in which they begin: each one's name, colour and field. */
const PHASES = /** @type {const} */ ([
  ["first list", "phase-list", "listMs"],
  ["hooks", "phase-hooks", "hookMs"],
  ["confirm", "phase-confirm", "confirmMs"],
  ["queue", "phase-queue", "queueMs"],
  ["turn to start", "phase-turn", "startQueueMs"],
  ["connect", "phase-connect", "connectMs"],
  ["server", "phase-server", "serverMs"],
]);
const CALL_ID = /\b[\da-f]{16}\b/i;
/** After these, the same call would be refused again, or should be checked first. */
const NOT_TO_REPEAT = ["MCP_AUTH_REQUIRED", "MCP_TOOL_CHANGED", "MCP_SESSION_RESET"];
/** @type {Record<string, string>} What a replay's outcome says of the call that it repeated. */
const OF_THE_EARLIER = {
  unknown: "That call may have run.",
  withheld: "That call ran, but its result was withheld.",
  cancelled: "Its caller left meanwhile; that call's own record says whether it ran.",
};

const filters = formById("calls-filters");
const dialog = dialogById("call");
let limit = PAGE_SIZE;
/** @type {Call | null} */
let explained = null;

/**
 * The outcome, or a truer name where the outcome's own would mislead.
 * @param {Call} call
 */
function outcomeOf({ outcome, code, sent, answered, replay }) {
  if (outcome === null) return "in_flight";
  if (asksAgain(code)) return "ask_again";
  if (outcome === "not_sent") return sent ? "turned_away" : outcome;
  return (answered || replay) && code === "MCP_DENIED" ? "withheld" : outcome;
}

/**
 * What became of a call, and above all whether it ran.
 * @param {Call} call
 */
function meaningOf(call) {
  const { code, sent, answered, replay } = call;
  const outcome = outcomeOf(call);
  if (outcome === "in_flight") {
    if (replay) return "It waits for an earlier call, and runs nothing itself.";
    return `It has not ended yet. It has ${sent ? "" : "not "}been sent.`;
  }
  if (outcome === "ask_again") return "It has not failed: its caller was told to ask again for the result.";
  if (replay) {
    return `It repeated an earlier call, and ran nothing itself. ${OF_THE_EARLIER[outcome] ?? ""}`.trim();
  }
  if (outcome === "turned_away") return "The server turned it away, so it did not run.";
  if (outcome === "withheld") return "It ran, but its result was withheld.";
  if (answered) {
    if (outcome === "ok") return "The tool answered.";
    if (outcome === "tool_error") return "The tool answered with an error.";
    if (outcome === "rpc_error") return "The server answered with an error of its own.";
    return "The server answered, but its caller did not get that answer.";
  }
  if (sent) {
    if (outcome === "cancelled") return "Its caller gave up after it was sent, so it may have run.";
    return "It was sent, or may have been, and no usable answer came. It may have run.";
  }
  if (outcome === "unknown") return "This request was not sent, but an earlier attempt or round may have run.";
  if (outcome === "cancelled") return "Its caller gave up before it was sent, so it did not run.";
  if (code === "MCP_DENIED") return "It was denied, so it was not sent and did not run.";
  if (outcome !== "not_sent") return "The proxy answered it, and sent nothing to a server.";
  if (NOT_TO_REPEAT.includes(String(code))) return "It was not sent, so it did not run.";
  return "It never reached the server, so it is safe to repeat.";
}

/** @param {Call} call */
function failureOf({ code, rpcCode, error }) {
  if (asksAgain(code)) return "";
  // Only the proxy's own errors have their words recorded.
  const protocolError = rpcCode === null ? null : `${error === null ? "The server's error" : "Error"} ${rpcCode}`;
  return [code ?? protocolError, error].filter((part) => part !== null).join(": ");
}

/** @param {string} id */
const whereElse = (id) =>
  `The proxy keeps only its last thousand calls, until it restarts. Look for ${id} in its logs, or in the audit log.`;

/**
 * The name, colour and length of each phase. Only a call that waited for a person has `confirm`.
 * @param {Call} call
 */
const phasesOf = (call) =>
  PHASES.flatMap(([usual, colour, key]) => {
    const name = call.replay && key === "serverMs" ? "earlier call" : usual;
    return call[key] === undefined ? [] : { name, colour, ms: call[key] };
  });

/** @param {Call} call */
function confirmerOf({ confirmedBy, confirmerName }) {
  if (confirmedBy === undefined) return null;
  const role = confirmedBy === "operator" ? "an operator" : "the client's user";
  return confirmerName === undefined ? role : `${role} (${confirmerName})`;
}

/**
 * A bar of the shares of a call's time. It is SVG because the page's security policy forbids inline styles.
 * @param {Call} call
 */
function timeBar(call) {
  const phases = phasesOf(call);
  const measured = phases.reduce((sum, { ms }) => sum + ms, 0);
  const whole = Math.max(call.durationMs, measured) || 1;
  let start = 0;
  const parts = phases.map(({ colour, ms }) => {
    const share = (100 * ms) / whole;
    const part = h(`rect.${colour}`, { x: `${start}%`, width: `${share}%`, height: "100%" });
    start += share;
    return part;
  });
  const title = phases.map(({ name, ms }) => `${name} ${shortDuration(ms)}`).join(", ");
  return h("span.time-bar", { role: "img", title }, h("svg", { "aria-hidden": "true" }, ...parts));
}

/** @param {Call} [call] With a call, each phase has its duration. */
function legend(call) {
  const items = call
    ? phasesOf(call).map(({ name, colour, ms }) => h(`span.${colour}`, {}, `${name} ${shortDuration(ms)}`))
    : PHASES.map(([name, colour]) => h(`span.${colour}`, {}, name));
  return h("div.legend", {}, ...items, h("span.phase-other", {}, "other"));
}

/** @type {Record<string, (call: Call) => import("./dom.js").Child>} */
const COLUMNS = {
  Started: (call) => time(call.startedAt),
  Tool: (call) =>
    h(
      "div",
      {},
      h("span.title", {}, h("code", {}, call.tool), call.tried && h("span.tag", {}, "tried")),
      call.confirmedBy !== undefined && h("span.brief", {}, `Confirmed by ${confirmerOf(call)}`),
      h("span.brief.failure", {}, failureOf(call)),
    ),
  User: userOf,
  Thread: (call) => call.thread,
  Outcome: (call) => pill(outcomeOf(call)),
  Took: (call) => shortDuration(call.durationMs),
  "Where the time went": timeBar,
};

/** @param {Call} call */
function explain(call) {
  explained = call;
  const failure = failureOf(call);
  const isCaptured = typeof call.arguments === "string";
  render("call-title", call.tool);
  render(
    "call-body",
    h("p.outcome", {}, pill(outcomeOf(call)), meaningOf(call)),
    failure !== "" && h("p.note.bad", {}, failure),
    h("div.timing", {}, h("h3", {}, `Took ${shortDuration(call.durationMs)}`), timeBar(call), legend(call)),
    facts({
      Started: time(call.startedAt),
      Server: call.server,
      Tenant: call.tenant,
      Profile: call.profile,
      User: call.user,
      Thread: call.thread,
      "Confirmed by": confirmerOf(call),
      "Made by": call.tried && "an operator, with Try or the admin API",
    }),
    facts({
      "Call id": h("code", {}, call.id),
      "Earlier call": call.joined !== null && h("code", {}, call.joined),
      [call.newSession ? "Session, opened for it" : "Session"]: call.session !== null && h("code", {}, call.session),
      "Trace id": call.traceId !== null && h("code", {}, call.traceId),
    }),
    textPanel("Arguments", call.arguments),
    textPanel("Result", call.result),
    !isCaptured && h("p.hint", {}, "Arguments and results are kept only while sidecar.captureCalls is true."),
  );
}

/**
 * @param {string} id
 * @returns {Promise<Call | null>} `null` if it has been forgotten.
 */
async function fetchCall(id) {
  try {
    return await api("GET", `calls/${encodeURIComponent(id)}`);
  } catch (error) {
    if (statusOf(error) === 404) return null;
    throw error;
  }
}

/** @param {string} id */
function explainForgotten(id) {
  explained = null;
  render("call-title", `Call ${id}`);
  render("call-body", h("p.note.warn", {}, `This call has been forgotten. ${whereElse(id)}`));
}

/** Keeps the dialog up to date until its call ends. */
async function followExplainedCall() {
  if (explained?.outcome !== null) return;
  const { id } = explained;
  const call = await fetchCall(id);
  if (id !== explained?.id) return;
  if (call) explain(call);
  else explainForgotten(id);
}

/** @param {Record<string, string>} chosen */
function whyNone(chosen) {
  const id = chosen.search?.match(CALL_ID)?.[0];
  if (id) return `No call matches. ${whereElse(id)}`;
  return Object.keys(chosen).length > 0 ? "No call matches." : "No calls yet.";
}

export async function callsView() {
  const chosen = filledFields(filters);
  // One more than is shown tells whether there are older ones.
  /** @type {[Call[], void]} */
  const [calls] = await Promise.all([
    api("GET", withQuery("calls", { ...chosen, limit: limit + 1 })),
    followExplainedCall(),
  ]);
  if (calls.length === 0) return [empty(whyNone(chosen))];
  const shown = calls.slice(0, limit);
  /** @param {Call} call */
  const details = (call) => button("Details", "explainCall", call.id, { name: `of the call to ${call.tool}` });
  const footer = h(
    "div.pager",
    {},
    h("span.hint", {}, `${count(shown.length, "call")}, newest first`),
    calls.length > limit && button("Show older", "showOlderCalls", "calls"),
  );
  return [table(COLUMNS, shown, (call) => call.id, details), footer];
}

/** @type {import("./actions.js").Actions} */
export const callActions = {
  showOlderCalls() {
    limit += PAGE_SIZE;
  },
  async explainCall(id) {
    const call = await fetchCall(id);
    if (isAnyDialogOpen()) return;
    if (call) explain(call);
    else explainForgotten(id);
    openDialog(dialog);
  },
};

render("calls-legend", legend());
filters.addEventListener("input", () => (limit = PAGE_SIZE));
// Arguments and results may be private, so they don't stay in the page.
dialog.addEventListener("close", () => {
  if (dialog.open) return;
  explained = null;
  render("call-body");
});
