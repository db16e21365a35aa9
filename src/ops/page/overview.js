// The top of the page: what is wrong with the proxy, and its totals.

import { READ_TIMEOUT_MS } from "./api.js";
import { h, render } from "./dom.js";
import { count, memory, number, size } from "./format.js";

/** @import { Server, Status } from "./api.js" */
/** @import { Waiting } from "./confirmations.js" */

const BROKEN_STATES = ["down", "invalid", "needs_auth"];
/** From this share of the limit, idle sessions give way and new processes wait. */
const SHORT_OF_MEMORY = 0.9;
const WORKSPACES_FULL = 0.95;

/** @param {Server} server */
export const isFailing = (server) => BROKEN_STATES.includes(server.state) || server.lastError !== null;

/** @param {Server} server */
export const needsAttention = (server) =>
  isFailing(server) || (server.enabled && (server.paused || server.pendingChanges > 0 || server.warnings.length > 0));

/**
 * A server that the proxy has never connected to is idle to the API, but nobody knows whether it works.
 * @param {Server} server
 */
export const stateOf = ({ state, checked }) => (state === "idle" && !checked ? "unchecked" : state);

/**
 * For a toast that holds only while this is so of an enabled server.
 * @param {string} name
 * @param {(server: Server) => boolean} isSo
 * @returns {import("./feedback.js").Holds}
 */
export const whileServer = (name, isSo) => (servers) =>
  servers.some((server) => server.name === name && server.enabled && isSo(server));

/**
 * @param {string} label
 * @param {string} figure
 * @param {string} remark
 */
const total = (label, figure, remark, tone = "plain") =>
  h("div", {}, h("dt", {}, label), h(`dd.figure.${tone}`, {}, figure), h("dd", { title: remark }, remark));

/** @param {Status} status */
const isShortOfMemory = ({ memoryBytes, maxMemoryBytes }) =>
  memoryBytes !== null && maxMemoryBytes !== null && memoryBytes >= SHORT_OF_MEMORY * maxMemoryBytes;

/** @param {Status} status */
function workspaceShortage({ workspaceUsedRatio, workspaceFreeBytes }) {
  const used = workspaceUsedRatio ?? 0;
  if (used < WORKSPACES_FULL) return null;
  return (
    `${Math.round(used * 100)}% of its bytes or inodes are in use, with ${memory(workspaceFreeBytes ?? 0)} free. ` +
    "Grow the volume, or remove old workspaces with DELETE /users/{user} or /tenants/{tenant} and ?workspaces=true."
  );
}

/** @param {Status} status */
function memoryUse(status) {
  const used = status.memoryBytes === null ? "–" : memory(status.memoryBytes);
  const limit = status.maxMemoryBytes === null ? "no limit" : `of ${memory(status.maxMemoryBytes)} allowed`;
  return total("Memory", used, limit, isShortOfMemory(status) ? "warn" : "plain");
}

/**
 * @param {Status} status
 * @param {Server[]} servers
 * @param {Waiting} waiting
 */
function headline(status, servers, waiting) {
  const troubles = [
    ...(status.configError === null && status.configWarnings.length === 0 ? [] : ["the config file"]),
    ...(status.storeError === null ? [] : ["the state store"]),
    ...(isShortOfMemory(status) ? ["memory"] : []),
    ...(workspaceShortage(status) === null ? [] : ["the workspace volume"]),
    ...(waiting.error === null ? [] : ["the list of waiting calls"]),
    ...servers.filter(needsAttention).map((server) => server.displayName),
  ];
  const calls = waiting.calls.length;
  if (calls + troubles.length > 0) {
    const remark = [...(calls > 0 ? [`${count(calls, "call")} waiting`] : []), ...troubles].join(", ");
    return total("Need attention", number(calls + troubles.length), remark, troubles.length > 0 ? "bad" : "warn");
  }
  const unknowns = Object.entries({ connecting: "connecting", unchecked: "not checked" }).flatMap(([state, words]) => {
    const found = servers.filter((server) => stateOf(server) === state).length;
    return found > 0 ? `${count(found, "server")} ${words}` : [];
  });
  return total("Need attention", "0", unknowns.join(", ") || "all is well");
}

/**
 * @param {string} title
 * @param {string | null} error
 */
const problem = (title, error, tone = "bad") =>
  error !== null && h(`div.note.${tone}`, { "data-key": title }, h("strong", {}, title), h("pre", {}, error));

/**
 * @param {Status} status
 * @param {Server[]} servers
 * @param {Waiting} waiting
 */
export function drawOverview(status, servers, waiting) {
  const enabled = servers.filter((server) => server.enabled);
  const up = enabled.filter((server) => ["connected", "idle"].includes(stateOf(server)));
  /** @param {"toolCount" | "toolBytes" | "callsInFlight" | "queued"} key */
  const sum = (key) => servers.reduce((sum, server) => sum + server[key], 0);
  render("version", status.version);
  render(
    "problems",
    problem("The config file was rejected. The last good config is still in use.", status.configError),
    problem("The config has warnings.", status.configWarnings.join("\n") || null, "warn"),
    problem("The state store can't be used.", status.storeError),
    problem("The workspace volume is full, or nearly so.", workspaceShortage(status)),
    problem("Calls may be waiting for your decision, but they can't be listed.", waiting.error),
  );
  render(
    "totals",
    total("Servers up", number(up.length), `of ${enabled.length} enabled`),
    total("Tools", number(sum("toolCount")), `${size(sum("toolBytes"))} of definitions`),
    total("Sessions", number(status.sessions), `of ${number(status.maxSessions)} allowed`),
    memoryUse(status),
    total("Calls in flight", number(sum("callsInFlight")), `${number(sum("queued"))} queued`),
    headline(status, servers, waiting),
  );
}

/**
 * Takes the totals away, since old ones could say that all is well.
 * @param {string} reason Why the proxy's state is not known.
 */
export function drawOutage(reason) {
  render("problems", h("p.note.bad", {}, `${reason} What you see may be out of date.`));
  const labels = ["Servers up", "Tools", "Sessions", "Memory", "Calls in flight", "Need attention"];
  render("totals", ...labels.map((label) => total(label, "–", "not known", "off")));
}

export async function updateReadiness() {
  let [label, tone] = ["Unreachable", "bad"];
  try {
    const response = await fetch("readyz", { cache: "no-store", signal: AbortSignal.timeout(READ_TIMEOUT_MS) });
    const obstacle = (await response.text()).trim();
    if (response.ok) [label, tone] = ["Ready", "good"];
    else if (response.status === 503) [label, tone] = [`Not ready: ${obstacle}`, "warn"];
  } catch {
    // It stays unreachable.
  }
  render("readiness", h(`span.pill.${tone}`, {}, label));
}
