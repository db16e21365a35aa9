// The list of servers, and what can be done to each.

import { api, apiText, serverPath, statusOf } from "./api.js";
import { openApproval } from "./approval.js";
import { filledFields, formById, h } from "./dom.js";
import { openEditor } from "./editor.js";
import { ask, isAnyDialogOpen, toast } from "./feedback.js";
import { count, duration, memory, number, size } from "./format.js";
import { openLogin } from "./login.js";
import { isFailing, needsAttention, stateOf, whileServer } from "./overview.js";
import { button, empty, facts, panel, pill, stderrPanel } from "./widgets.js";

/** @import { Listing, Server } from "./api.js" */

/** @param {Server} server */
const endpoint = (server) => server.urls.join(" ") || [server.command, ...server.args].join(" ");

/** @param {Server} server */
function poolUse({ sessions, maxSessions }) {
  return maxSessions === null ? count(sessions, "session") : `${number(sessions)} of ${count(maxSessions, "session")}`;
}

/** @param {Server} server */
function summary(server) {
  const waiting = server.pendingChanges;
  const { package: name, progress } = server.install ?? {};
  const title = h(
    "span.title",
    {},
    h("strong", {}, server.displayName),
    server.source === "api" && h("span.tag", {}, "added"),
    server.required && h("span.tag", {}, "required"),
    server.stateless && h("span.tag", {}, "stateless"),
    server.paused && h("span.tag.warn", {}, "paused"),
    waiting > 0 && h("span.tag.warn", {}, `${waiting} to approve`),
    server.callsInFlight > 0 && h("span.tag.calm", {}, `${number(server.callsInFlight)} in flight`),
    server.queued > 0 && h("span.tag.warn", {}, `${number(server.queued)} queued`),
  );
  const tools = server.perCaller ? "tools per caller" : count(server.toolCount, "tool");
  const figures = [server.era ?? "", tools, poolUse(server), server.memoryBytes > 0 ? memory(server.memoryBytes) : ""];
  return h(
    "summary",
    {},
    h("span.who", {}, title, h("span.endpoint", {}, endpoint(server))),
    h("span.figures", {}, ...figures.map((figure) => h("span", {}, figure))),
    pill(stateOf(server)),
    server.lastError !== null && h("span.remark.bad", {}, server.lastError),
    typeof progress === "string" && h("span.remark.calm", {}, `Installing ${name}: ${progress}`),
    ...server.warnings.map((warning) => h("span.remark.warn", {}, warning)),
  );
}

/** @param {Server} server */
function buttons({ name, source, enabled, paused, oauth }) {
  const file = source === "window" ? "its client's config" : "the config file";
  const changes = [
    button("Edit", "editServer", name),
    button(enabled ? "Disable" : "Enable", enabled ? "disableServer" : "enableServer", name, { key: "enabled" }),
    button("Delete", "deleteServer", name),
  ];
  return h(
    "div.actions",
    {},
    enabled && button("Refresh", "refreshServer", name),
    (enabled || paused) &&
      button(paused ? "Resume" : "Pause", paused ? "resumeServer" : "pauseServer", name, { key: "paused" }),
    oauth && button("Sign in", "signInToServer", name, { name: `to ${name}` }),
    ...(source === "api" ? changes : [h("span.hint", {}, `To change it, edit ${file}.`)]),
  );
}

/** @param {Server} server */
function body(server) {
  const { name, awaitingApproval, pendingChanges } = server;
  const removed = pendingChanges - awaitingApproval.length;
  const pending = [...awaitingApproval, ...(removed > 0 ? [count(removed, "removed tool")] : [])];
  const approval = h(
    "div.note.warn.approval",
    {},
    h("span", {}, h("strong", {}, "Awaiting approval: "), h("code", {}, pending.join(", "))),
    button("Review", "reviewChanges", name),
  );
  const links = h(
    "div.actions",
    {},
    button("Tools", "showTools", name, { name: `of ${name}` }),
    button("Calls", "showCalls", name, { name: `of ${name}` }),
    button("Sessions", "showSessions", name, { name: `of ${name}` }),
  );
  const leftOut = server.leftOut.map((item) => h("div", {}, h("code", {}, item.name), h("span", {}, item.reason)));
  return h(
    "div.body",
    {},
    facts({
      Name: name,
      Transport: server.type,
      Version: server.version,
      "Next session tries": server.install?.nextVersion ?? null,
      "Connected in": server.startMs !== null && `${server.startMs} ms`,
      "Cools off for": server.retryAfterMs !== null && duration(Math.ceil(server.retryAfterMs / 1000)),
      Definitions: server.toolCount > 0 && size(server.toolBytes),
      Credentials: server.oauth && "OAuth",
      Headers: server.headerNames.join(", "),
      Environment: server.envNames.join(", "),
    }),
    h("div.controls", {}, buttons(server), links),
    pendingChanges > 0 && approval,
    panel("Left out", "div.rows", leftOut),
    stderrPanel(server.stderr),
  );
}

/** @param {Server[]} servers */
export function serversView(servers) {
  if (servers.length === 0) return [empty("No servers yet. Add one here, or in the config file.")];
  const { search = "", troubled } = filledFields(formById("servers-filters"));
  /** @param {Server} server */
  const textOf = (server) => `${server.name} ${server.displayName} ${endpoint(server)}`.toLowerCase();
  const shown = servers.filter(
    (server) => textOf(server).includes(search.toLowerCase()) && (!troubled || needsAttention(server)),
  );
  if (shown.length === 0) return [empty("No server matches.")];
  return shown.map((server) => h("details", { "data-key": server.name }, summary(server), body(server)));
}

/** @type {import("./actions.js").Actions} */
export const serverActions = {
  addServer: () => openEditor(),
  async editServer(name) {
    const server = await apiText("GET", serverPath(name));
    if (!isAnyDialogOpen()) openEditor(server);
  },
  reviewChanges: openApproval,
  signInToServer: openLogin,
  async reloadConfig() {
    try {
      await api("POST", "reload");
      return "Reloaded the config.";
    } catch (error) {
      if (statusOf(error) !== 400) throw error;
      const reason = "The config file was rejected. The reason is at the top of the page.";
      toast(reason, "bad", (_servers, { configError }) => configError !== null);
    }
  },
  async refreshServer(name) {
    /** @type {Listing} */
    const { ok, checked, error, toolCount } = await api("POST", `${serverPath(name)}/refresh`);
    if (!checked) return toast(`${name} was not checked: ${error}`, "warn", whileServer(name, (it) => !it.checked));
    if (!ok) return toast(`${name}: ${error}`, "bad", whileServer(name, isFailing));
    return `${name} offers ${count(toolCount, "tool")}.`;
  },
  async enableServer(name) {
    await api("PATCH", serverPath(name), { enabled: true });
    return `Enabled ${name}.`;
  },
  async disableServer(name) {
    await api("PATCH", serverPath(name), { enabled: false });
    return `Disabled ${name}.`;
  },
  async pauseServer(name) {
    try {
      await api("POST", `${serverPath(name)}/pause`);
      return `Paused ${name}. New calls wait until it is resumed, even after a restart.`;
    } catch (error) {
      // A conflict only means that it was resumed before its calls had finished.
      if (statusOf(error) !== 409) throw error;
    }
  },
  async resumeServer(name) {
    await api("POST", `${serverPath(name)}/resume`);
    return `Resumed ${name}.`;
  },
  async deleteServer(name) {
    if (!(await ask("Delete", name, "Its sessions close, and its entry and credentials are forgotten."))) return;
    await api("DELETE", serverPath(name));
    return `Deleted ${name}.`;
  },
};
