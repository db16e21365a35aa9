// The dashboard's tabs. The address's fragment names the open one, so links and the Back button work.

import { callsView } from "./calls.js";
import { byId, fieldOf, formById, h, render } from "./dom.js";
import { serversView } from "./servers.js";
import { sessionsView } from "./sessions.js";
import { toolsView } from "./tools.js";

/** @import { Server } from "./api.js" */

/**
 * What fetches and builds each tab's content. Only the open tab's is run.
 * @type {Record<string, (servers: Server[]) => Node[] | Promise<Node[]>>}
 */
export const VIEWS = { servers: serversView, calls: callsView, tools: toolsView, sessions: sessionsView };

export const openTab = () => Object.keys(VIEWS).find((tab) => location.hash === `#${tab}`) ?? "servers";

export function showOpenTab() {
  for (const tab of Object.keys(VIEWS)) {
    byId(`${tab}-tab`).hidden = tab !== openTab();
    byId(`${tab}-link`).ariaCurrent = tab === openTab() ? "page" : null;
  }
}

/**
 * @param {string} tab
 * @param {Node[]} content
 */
export function drawTab(tab, content) {
  const hadFocus = byId(tab).contains(document.activeElement);
  render(tab, ...content);
  // If what had the focus is gone, the keyboard goes on from the heading and not from the top of the page.
  if (hadFocus && document.activeElement === document.body) byId(`${tab}-title`).focus({ preventScroll: true });
}

/** @param {Server[]} servers */
export function drawServerChoices(servers) {
  for (const tab of ["calls", "tools", "sessions"]) {
    const options = servers.map(({ name, displayName }) => h("option", { value: name, "data-key": name }, displayName));
    render(`${tab}-server`, h("option", { value: "" }, "All servers"), ...options);
  }
}

/**
 * @param {string} tab
 * @param {string} server
 */
function showOnly(tab, server) {
  const filters = formById(`${tab}-filters`);
  filters.reset();
  fieldOf(filters, "server").value = server;
  filters.dispatchEvent(new Event("input"));
  render(tab);
  location.hash = tab;
  showOpenTab();
  byId(`${tab}-title`).focus();
}

/** @type {import("./actions.js").Actions} */
export const tabActions = {
  showCalls: (server) => showOnly("calls", server),
  showTools: (server) => showOnly("tools", server),
  showSessions: (server) => showOnly("sessions", server),
};
