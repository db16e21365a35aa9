// The table of open sessions.

import { api, withQuery } from "./api.js";
import { filledFields, formById, h } from "./dom.js";
import { ask, reword } from "./feedback.js";
import { count, duration, memory, userOf } from "./format.js";
import { PAGE_SIZE, button, clampOffset, empty, pager, pill, table } from "./widgets.js";

/** @import { Session } from "./api.js" */

const CLOSED = "The session has closed already.";

const filters = formById("sessions-filters");
let offset = 0;
/** @type {Session[]} */
let sessions = [];
/** @type {Session | null} The one that the open question is about, as the question describes it. */
let questioned = null;

/** @type {Record<string, (session: Session) => import("./dom.js").Child>} */
const COLUMNS = {
  Server: ({ server, stateless, shared }) =>
    h("span.title", {}, server, (stateless || shared) && h("span.tag", {}, stateless ? "stateless" : "shared")),
  Profile: (session) => session.profile || "–",
  User: (session) => userOf(session.shared ? { ...session, user: "any user" } : session) || "–",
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
  if (session.shared) return `the shared ${session.server} session`;
  return `the ${session.server} session of ${userOf(session)}${session.thread && `, thread ${session.thread}`}`;
}

/** @param {Session} session */
function costOfClosing(session) {
  const calls = session.calls > 0 ? `${count(session.calls, "call")} in flight will fail` : "It has no call in flight";
  if (session.stateless) return `${calls}. It holds no state, and another is started when one is needed.`;
  if (isWarm(session)) return "It is unused, and another is started in its place.";
  if (session.shared) return `Several users may be using it. ${calls}, and what it remembers is lost to all of them.`;
  return `It is in the profile ${session.profile}. ${calls}, and what it remembers is lost. Other sessions stay open.`;
}

/** Keeps the open question true, as calls begin and end. */
function followQuestioned() {
  if (questioned === null) return;
  const session = sessions.find(({ id }) => id === questioned?.id);
  questioned = session ?? questioned;
  reword("Close", describe(questioned), session ? costOfClosing(session) : CLOSED);
}

/**
 * Asks, and then closes the session. It asks again if a caller has come to it since the question was last drawn.
 * @param {Session} session
 * @returns {Promise<string | void>}
 */
async function askAndClose(session) {
  questioned = session;
  const isAgreed = await ask("Close", describe(session), costOfClosing(session));
  const agreed = questioned;
  questioned = null;
  if (!isAgreed) return;
  /** @type {Session[]} */
  const open = await api("GET", withQuery("sessions", { server: session.server }));
  const now = open.find(({ id }) => id === session.id);
  if (!now) return CLOSED;
  if ((agreed.calls === 0 && now.calls > 0) || describe(now) !== describe(agreed)) return askAndClose(now);
  await api("DELETE", `sessions/${session.id}`);
  return "Closed the session.";
}

export async function sessionsView() {
  sessions = await api("GET", "sessions");
  followQuestioned();
  if (sessions.length === 0) return [empty("No sessions are open. One opens with the next call.")];
  const { search = "", ...exact } = filledFields(filters);
  const words = search.toLowerCase().split(/\s+/);
  const matches = sessions.filter((session) => {
    const { id, tenant, profile, user, thread, pid } = session;
    const text = [id, session.server, tenant, profile, user, thread, pid].join(" ").toLowerCase();
    const isChosen = Object.keys(exact).every((key) => Reflect.get(session, key) === exact[key]);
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
  closeSession(id) {
    const session = sessions.find((session) => session.id === id);
    return session ? askAndClose(session) : CLOSED;
  },
};

filters.addEventListener("input", () => (offset = 0));
