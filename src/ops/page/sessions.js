// The table of open sessions.

import { api } from "./api.js";
import { filledFields, formById, h } from "./dom.js";
import { ask } from "./feedback.js";
import { count, duration, memory, userOf } from "./format.js";
import { PAGE_SIZE, button, clampOffset, empty, pager, pill, table } from "./widgets.js";

/** @import { Session } from "./api.js" */

const filters = formById("sessions-filters");
let offset = 0;
/** @type {Session[]} */
let sessions = [];

/** @type {Record<string, (session: Session) => import("./dom.js").Child>} */
const COLUMNS = {
  Server: (session) => h("span.title", {}, session.server, session.stateless && h("span.tag", {}, "stateless")),
  Profile: (session) => session.profile || "–",
  User: (session) => userOf(session) || "–",
  Thread: (session) => session.thread || "–",
  State: (session) => pill(session.state),
  Era: (session) => session.era ?? "–",
  PID: (session) => String(session.pid ?? "–"),
  Memory: (session) => (session.memoryBytes === null ? "–" : memory(session.memoryBytes)),
  Calls: (session) => String(session.calls),
  Age: (session) => duration(session.ageSeconds),
  Idle: (session) => (session.state === "idle" ? duration(session.idleSeconds) : "–"),
};

/**
 * A warm session has no scope yet, even while it is opening.
 * @param {Session} session
 */
const isWarm = (session) => session.profile === "";

/** @param {Session} session */
function describe(session) {
  if (session.stateless) return `a stateless ${session.server} session`;
  if (isWarm(session)) return `a warm ${session.server} session`;
  return `the ${session.server} session of ${userOf(session)}, thread ${session.thread}`;
}

/** @param {Session} session */
function costOfClosing(session) {
  const calls = session.calls > 0 ? `${count(session.calls, "call")} in flight will fail` : "It has no call in flight";
  if (session.stateless) return `${calls}. It holds no state, and another is started when one is needed.`;
  if (isWarm(session)) return "It is unused, and another is started in its place.";
  return `It is in the profile ${session.profile}. ${calls}, and what it remembers is lost. Other sessions stay open.`;
}

export async function sessionsView() {
  sessions = await api("GET", "sessions");
  if (sessions.length === 0) return [empty("No sessions are open. One opens with the next call.")];
  const { search = "", server, state } = filledFields(filters);
  const words = search.toLowerCase().split(/\s+/);
  const matches = sessions.filter((session) => {
    const { id, tenant, profile, user, thread, pid } = session;
    const text = [id, session.server, tenant, profile, user, thread, pid].join(" ").toLowerCase();
    const isChosen = (!server || session.server === server) && (!state || session.state === state);
    return isChosen && words.every((word) => text.includes(word));
  });
  if (matches.length === 0) return [empty("No session matches.")];
  offset = clampOffset(offset, matches.length);
  /** @param {Session} session */
  const close = (session) => button("Close", "closeSession", session.id, { name: describe(session) });
  const page = matches.slice(offset, offset + PAGE_SIZE);
  return [table(COLUMNS, page, (session) => session.id, close), pager("pageSessions", offset, matches.length)];
}

/** @type {import("./actions.js").Actions} */
export const sessionActions = {
  pageSessions(to) {
    offset = Number(to);
  },
  async closeSession(id) {
    const session = sessions.find((session) => session.id === id);
    if (!session || !(await ask("Close", describe(session), costOfClosing(session)))) return;
    await api("DELETE", `sessions/${id}`);
    return "Closed the session.";
  },
};

filters.addEventListener("input", () => (offset = 0));
