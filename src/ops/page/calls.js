// The table of recent calls, and the dialog that explains one of them.

import { api, withQuery } from "./api.js";
import { dialogById, filledFields, formById, h, render } from "./dom.js";
import { count, shortDuration, time, userOf } from "./format.js";
import { PAGE_SIZE, button, empty, facts, pill, table, textPanel } from "./widgets.js";

/** @import { Call } from "./api.js" */

/** The parts of a call's time, in the order in which they begin. Each name is also the class of its colour. */
const PHASES = /** @type {const} */ ([
  ["hooks", "hookMs"],
  ["confirm", "confirmMs"],
  ["queue", "queueMs"],
  ["connect", "connectMs"],
  ["server", "serverMs"],
]);

/** @type {Record<string, string>} */
const OUTCOME_MEANINGS = {
  in_flight: "It has not ended yet.",
  ok: "The tool answered.",
  tool_error: "The tool answered with an error.",
  rpc_error: "It was answered with a protocol error.",
  cancelled: "Its caller gave up on it. It may have run.",
  not_sent: "It never reached the server, so it is safe to repeat.",
  unknown: "It may have reached the server, so it may have run.",
};

const filters = formById("calls-filters");
const dialog = dialogById("call");
let limit = PAGE_SIZE;
/** @type {Call | null} */
let explained = null;

/** @param {Call} call */
const outcomeOf = (call) => call.outcome ?? "in_flight";

/** @param {Call} call */
const failureOf = (call) => [call.code, call.error].filter((part) => part !== null).join(": ");

/**
 * The name and length of each phase. Only a call that waited for a person has `confirm`.
 * @param {Call} call
 */
const phasesOf = (call) => PHASES.flatMap(([name, key]) => (call[key] === undefined ? [] : { name, ms: call[key] }));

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
  const parts = phases.map(({ name, ms }) => {
    const share = (100 * ms) / whole;
    const part = h(`rect.phase-${name}`, { x: `${start}%`, width: `${share}%`, height: "100%" });
    start += share;
    return part;
  });
  const title = phases.map(({ name, ms }) => `${name} ${shortDuration(ms)}`).join(", ");
  return h("span.time-bar", { role: "img", title }, h("svg", { "aria-hidden": "true" }, ...parts));
}

/** @param {Call} [call] With a call, each phase has its duration. */
function legend(call) {
  const items = call
    ? phasesOf(call).map(({ name, ms }) => h(`span.phase-${name}`, {}, `${name} ${shortDuration(ms)}`))
    : PHASES.map(([name]) => h(`span.phase-${name}`, {}, name));
  return h("div.legend", {}, ...items, h("span.phase-other", {}, "other"));
}

/** @type {Record<string, (call: Call) => import("./dom.js").Child>} */
const COLUMNS = {
  Started: (call) => time(call.startedAt),
  Tool: (call) =>
    h(
      "div",
      {},
      h("code", {}, call.tool),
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
  const outcome = outcomeOf(call);
  const failure = failureOf(call);
  const isCaptured = typeof call.arguments === "string";
  render("call-title", call.tool);
  render(
    "call-body",
    h("p.outcome", {}, pill(outcome), OUTCOME_MEANINGS[outcome] ?? ""),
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
      Reply: call.replay && "replayed from an earlier call",
    }),
    facts({
      "Call id": h("code", {}, call.id),
      [call.newSession ? "Session, opened for it" : "Session"]: call.session !== null && h("code", {}, call.session),
      "Trace id": call.traceId !== null && h("code", {}, call.traceId),
    }),
    textPanel("Arguments", call.arguments),
    textPanel("Result", call.result),
    !isCaptured && h("p.hint", {}, "Arguments and results are kept only while sidecar.captureCalls is true."),
  );
}

/** @param {string} id */
const fetchCall = (id) => api("GET", `calls/${encodeURIComponent(id)}`);

/** Keeps the dialog up to date until its call ends. */
async function followExplainedCall() {
  if (explained?.outcome !== null) return;
  // A call may have been forgotten meanwhile, which is no reason to fail the table.
  const call = await fetchCall(explained.id).catch(() => null);
  if (call && call.id === explained?.id) explain(call);
}

export async function callsView() {
  const chosen = filledFields(filters);
  // One more than is shown tells whether there are older ones.
  /** @type {[Call[], void]} */
  const [calls] = await Promise.all([
    api("GET", withQuery("calls", { ...chosen, limit: limit + 1 })),
    followExplainedCall(),
  ]);
  if (calls.length === 0) return [empty(Object.keys(chosen).length > 0 ? "No call matches." : "No calls yet.")];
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
    explain(await fetchCall(id));
    dialog.showModal();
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
