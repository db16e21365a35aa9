// The status page: polls the admin API and draws what it says. Text from servers only ever becomes text nodes.

/**
 * The API's shapes, as far as this page reads them. docs/openapi.json has them in full.
 * @typedef {Record<string, any>} Entry
 * @typedef {{
 *   name: string, displayName: string, enabled: boolean, source: "file" | "api", state: keyof typeof STATES,
 *   era: string | null, type: string | null, command: string | null, args: string[], url: string | null,
 *   headerNames: string[], envNames: string[], oauth: boolean, required: boolean, paused: boolean,
 *   toolCount: number, toolBytes: number, sessions: number, startMs: number | null, lastError: string | null,
 *   retryAfterMs: number | null, stderr: string[], leftOut: {name: string, reason: string}[],
 *   awaitingApproval: string[], perCaller: boolean, settings?: Entry,
 * }} Server
 * @typedef {{name: string, server: string, definition: {description?: unknown}}} Tool
 * @typedef {{
 *   id: string, server: string, profile: string, user: string, thread: string, state: keyof typeof STATES,
 *   era: string | null, pid: number | null, calls: number, ageSeconds: number, idleSeconds: number,
 * }} Session
 * @typedef {{ok: boolean, toolCount: number, error: string | null}} Trial
 */

const POLL_MS = 2000;
const POLL_TIMEOUT_MS = 10_000;
const TOAST_MS = 5000;
const TOKEN_KEY = "mcp-sidecar-admin-token";
const MASK = "***";
/** A comma, but not one inside a glob's `{a,b}`. */
const BETWEEN_GLOBS = /,(?![^{]*})/;

/** The label and tone of each state of a server or a session. */
const STATES = {
  connected: ["Connected", "good"],
  idle: ["Idle", "calm"],
  busy: ["Busy", "good"],
  warm: ["Warm", "calm"],
  connecting: ["Connecting", "warn"],
  opening: ["Opening", "warn"],
  needs_auth: ["Needs sign-in", "warn"],
  down: ["Down", "bad"],
  invalid: ["Invalid", "bad"],
  disabled: ["Disabled", "off"],
};

/** @type {{servers: Server[], tools: Tool[], sessions: Session[]}} */
let known = { servers: [], tools: [], sessions: [] };
let token = sessionStorage.getItem(TOKEN_KEY) ?? "";

// The DOM

/** @typedef {Node | string | false | null} Child */

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * @param {string} selector A tag and its classes, as in `p.note.bad`.
 * @param {Record<string, string>} attributes
 * @param {Child[]} children
 */
function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter((child) => child !== false && child !== null));
  return element;
}

/** @param {Node} node */
const identity = (node) =>
  node instanceof HTMLElement ? (node.dataset.key ?? node.tagName + node.className) : node.nodeName;

/**
 * Makes `parent`'s children equal to `wanted` in place, so that focus, selection and scrolling outlive a poll.
 * @param {Node} parent
 * @param {Node[]} wanted
 */
function morph(parent, wanted) {
  /** @type {Map<string, ChildNode[]>} */
  const spare = new Map();
  for (const node of parent.childNodes) spare.set(identity(node), [...(spare.get(identity(node)) ?? []), node]);
  const nodes = wanted.map((fresh) => adopt(spare.get(identity(fresh))?.shift(), fresh));
  // Removed first, so that the others need not move: moving a node takes its focus away.
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * @param {Node | undefined} old
 * @param {Node} fresh
 */
function adopt(old, fresh) {
  if (old instanceof Element && fresh instanceof Element) {
    // Attributes are never removed: `open` and `aria-disabled` are the user's doing, and must stay.
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    morph(old, [...fresh.childNodes]);
  } else if (old && old.nodeValue !== fresh.nodeValue) {
    old.nodeValue = fresh.nodeValue;
  }
  return old ?? fresh;
}

/**
 * Leaves the same text alone, or a screen reader would read it out at each poll.
 * @param {string} id
 * @param {string} text
 */
const setText = (id, text) => morph(byId(id), text ? [new Text(text)] : []);

/**
 * @param {number} number
 * @param {string} noun
 */
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number} bytes */
const size = (bytes) => (bytes < 1000 ? `${bytes} B` : `${(bytes / 1000).toFixed(1)} kB`);

/** @param {number} seconds */
function duration(seconds) {
  const minutes = Math.floor(seconds / 60);
  if (minutes < 1) return `${seconds} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** @param {unknown} error */
const messageOf = (error) => (error instanceof Error ? error.message : String(error));

// The API

class ApiError extends Error {
  /**
   * @param {number} status 0 if nothing answered.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {string} method
 * @param {string} path
 * @param {Entry} [body]
 * @returns {Promise<any>}
 */
async function api(method, path, body) {
  const response = await fetch(`api/v1/${path}`, {
    method,
    headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
    body: body && JSON.stringify(body),
    signal: method === "GET" ? AbortSignal.timeout(POLL_TIMEOUT_MS) : null,
  }).catch(() => Promise.reject(new ApiError(0, "The proxy does not answer.")));
  if (response.ok) return response.status === 204 ? null : response.json();
  const refusal = await response.json().catch(() => null);
  throw new ApiError(response.status, refusal?.error ?? `The proxy answered with status ${response.status}.`);
}

/** @param {string} name */
const serverPath = (name) => `servers/${encodeURIComponent(name)}`;

// Drawing

/** @param {keyof typeof STATES} state */
const pill = (state) => h(`span.pill.${STATES[state][1]}`, {}, STATES[state][0]);

/**
 * @param {string} label
 * @param {keyof typeof ACTIONS} action
 * @param {string} subject What the action is given.
 * @param {string} name What a screen reader adds to the label.
 */
function button(label, action, subject, name = subject) {
  const data = { "data-key": action, "data-action": action, "data-subject": subject };
  return h("button", { ...data, "aria-label": `${label} ${name}` }, label);
}

function totals() {
  const { servers, tools, sessions } = known;
  const enabled = servers.filter((server) => server.enabled);
  const up = enabled.filter((server) => server.state === "connected" || server.state === "idle");
  const troubled = servers.filter((server) => server.lastError !== null || server.awaitingApproval.length > 0);
  const bytes = servers.reduce((sum, server) => sum + server.toolBytes, 0);
  const calls = sessions.reduce((sum, session) => sum + session.calls, 0);
  /** @type {(label: string, figure: number, remark: string, tone?: string) => HTMLElement} */
  const total = (label, figure, remark, tone = "plain") =>
    h("div", {}, h("dt", {}, label), h(`dd.figure.${tone}`, {}, figure.toLocaleString("en")), h("dd", {}, remark));
  const names = troubled.map((server) => server.displayName).join(", ");
  return [
    total("Servers up", up.length, `of ${enabled.length} enabled`),
    total("Tools", tools.length, `${size(bytes)} of definitions`),
    total("Sessions", sessions.length, `${count(calls, "call")} in flight`),
    total("Need attention", troubled.length, names || "all is well", names ? "bad" : "plain"),
  ];
}

/** @param {Server} server */
const endpoint = (server) => server.url ?? [server.command, ...server.args].join(" ");

/** @param {Server} server */
function serverSummary(server) {
  const waiting = server.awaitingApproval.length;
  const title = h(
    "span.title",
    {},
    h("strong", {}, server.displayName),
    server.source === "api" && h("span.tag", {}, "added"),
    server.required && h("span.tag", {}, "required"),
    server.paused && h("span.tag.warn", {}, "paused"),
    waiting > 0 && h("span.tag.warn", {}, `${waiting} to approve`),
  );
  const tools = server.perCaller ? "tools per caller" : count(server.toolCount, "tool");
  const figures = [server.era ?? "", tools, count(server.sessions, "session")];
  return h(
    "summary",
    {},
    h("span.who", {}, title, h("span.endpoint", {}, endpoint(server))),
    h("span.figures", {}, ...figures.map((figure) => h("span", {}, figure))),
    pill(server.state),
    server.lastError !== null && h("span.error", {}, server.lastError),
  );
}

/** @param {Server} server */
function serverActions({ name, source, enabled }) {
  const changes = [
    button("Edit", "edit", name),
    button(enabled ? "Disable" : "Enable", "toggle", name),
    button("Delete", "remove", name),
  ];
  const readOnly = h("span.hint", {}, "Defined in the config file; change it there.");
  const refresh = enabled && button("Refresh", "refresh", name);
  return h("div.actions", {}, ...(source === "api" ? [refresh, ...changes] : [readOnly, refresh]));
}

/** @param {Server} server */
function serverFacts(server) {
  const facts = Object.entries({
    Name: server.name,
    Transport: server.type,
    "Connected in": server.startMs !== null && `${server.startMs} ms`,
    "Cools off for": server.retryAfterMs !== null && duration(Math.ceil(server.retryAfterMs / 1000)),
    Definitions: server.toolCount > 0 && size(server.toolBytes),
    Credentials: server.oauth && "OAuth",
    Headers: server.headerNames.join(", "),
    Environment: server.envNames.join(", "),
  }).filter(([, value]) => value);
  return h("dl.facts", {}, ...facts.map(([label, value]) => h("div", {}, h("dt", {}, label), h("dd", {}, value))));
}

/**
 * A titled block, which takes the focus since it may need scrolling.
 * @param {string} title
 * @param {string} selector
 * @param {Child[]} content
 */
function panel(title, selector, content) {
  const body = h(selector, { tabindex: "0", role: "group", "aria-label": title }, ...content);
  return content.length > 0 && h("div.panel", { "data-key": title }, h("h3", {}, title), body);
}

/** @param {Server} server */
function serverBody(server) {
  /** @type {(name: string, text: unknown) => HTMLElement} */
  const row = (name, text) => h("div", {}, h("code", {}, name), h("span", {}, typeof text === "string" && text));
  const ownTools = known.tools.filter((tool) => tool.server === server.name);
  const tools = ownTools.map((tool) => row(tool.name, tool.definition.description));
  const leftOut = server.leftOut.map((item) => row(item.name, item.reason));
  const approval = h(
    "div.note.warn.approval",
    {},
    h("span", {}, h("strong", {}, "Awaiting approval: "), h("code", {}, server.awaitingApproval.join(", "))),
    button("Approve", "approve", server.name),
  );
  return h(
    "div.body",
    {},
    h("div.overview", {}, serverFacts(server), serverActions(server)),
    server.awaitingApproval.length > 0 && approval,
    panel("Tools", "div.rows", tools),
    panel("Left out", "div.rows", leftOut),
    panel("Stderr", "div.log", server.stderr.length > 0 ? [h("pre", {}, server.stderr.join("\n"))] : []),
  );
}

function serverList() {
  if (known.servers.length === 0) return [h("p.empty", {}, "No servers yet. Add one here, or in the config file.")];
  return known.servers.map((it) => h("details", { "data-key": it.name }, serverSummary(it), serverBody(it)));
}

/**
 * A warm session has no scope yet, even while it is opening.
 * @param {Session} session
 */
const isWarm = (session) => session.profile === "";

/** @type {Record<string, (session: Session) => Child>} */
const SESSION_COLUMNS = {
  Server: (session) => session.server,
  Profile: (session) => session.profile || "–",
  User: (session) => session.user || "–",
  Thread: (session) => session.thread || "–",
  State: (session) => pill(session.state),
  Era: (session) => session.era ?? "–",
  PID: (session) => String(session.pid ?? "–"),
  Calls: (session) => String(session.calls),
  Age: (session) => duration(session.ageSeconds),
  Idle: (session) => (session.state === "idle" ? duration(session.idleSeconds) : "–"),
};

/** @param {Session} session */
function sessionRow(session) {
  const { id, server, user, thread } = session;
  const cells = Object.entries(SESSION_COLUMNS).map(([label, of]) => h("td", { "data-label": label }, of(session)));
  const name = isWarm(session) ? `a warm ${server} session` : `the ${server} session of ${user}, thread ${thread}`;
  return h("tr", { "data-key": id }, ...cells, h("td", {}, button("Close", "close", id, name)));
}

function sessionTable() {
  if (known.sessions.length === 0) return [h("p.empty", {}, "No sessions are open. One opens with the next call.")];
  const titles = Object.keys(SESSION_COLUMNS).map((label) => h("th", {}, label));
  const head = h("thead", {}, h("tr", {}, ...titles, h("th", { "aria-label": "Action" })));
  return [h("table", {}, head, h("tbody", {}, ...known.sessions.map(sessionRow)))];
}

function draw() {
  const section = document.activeElement?.closest("section");
  morph(byId("totals"), totals());
  morph(byId("servers"), serverList());
  morph(byId("sessions"), sessionTable());
  // If what had the focus is gone, the keyboard goes on from its section and not from the top of the page.
  if (document.activeElement === document.body) section?.querySelector("h2")?.focus({ preventScroll: true });
}

/** @param {"api-off" | "sign-in" | "dashboard"} view */
function show(view) {
  if (!byId(view).hidden) return;
  for (const id of ["api-off", "sign-in", "dashboard"]) byId(id).hidden = id !== view;
  byId("sign-out").hidden = view !== "dashboard";
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  if (view === "sign-in") tokenInput.focus();
}

let toastTimer = 0;

/**
 * Good news fades; bad news stays until it is dismissed.
 * @param {string} text
 * @param {"good" | "bad"} tone
 */
function toast(text, tone) {
  const dismiss = tone === "bad" && h("button.quiet", { "data-action": "dismiss" }, "Dismiss");
  byId("toast").replaceChildren(h(`div.note.${tone}`, {}, h("span", {}, text), dismiss));
  clearTimeout(toastTimer);
  if (tone === "good") toastTimer = window.setTimeout(ACTIONS.dismiss, TOAST_MS);
}

// Polling and signing in

const tokenInput = /** @type {HTMLInputElement} */ (byId("token"));
let latestUpdate = 0;

async function update() {
  const own = ++latestUpdate;
  try {
    // One after the other, so that a wrong token is refused once.
    const servers = await api("GET", "servers");
    const [tools, sessions] = await Promise.all([api("GET", "tools"), api("GET", "sessions")]);
    if (own !== latestUpdate) return;
    known = { servers, tools, sessions };
    sessionStorage.setItem(TOKEN_KEY, token);
    setText("stale", "");
    draw();
    show("dashboard");
  } catch (error) {
    if (own === latestUpdate) explain(error);
  }
}

/** @param {unknown} error Why an update failed. */
function explain(error) {
  const status = error instanceof ApiError ? error.status : 0;
  if (status === 404) show("api-off");
  else if (status === 401) signOut(token && "That is not the admin token.");
  else if (byId("dashboard").hidden) signOut(messageOf(error));
  else setText("stale", `${messageOf(error)} What you see may be out of date.`);
}

/** @param {string} reason */
function signOut(reason) {
  latestUpdate += 1;
  token = "";
  sessionStorage.removeItem(TOKEN_KEY);
  known = { servers: [], tools: [], sessions: [] };
  draw();
  setText("sign-in-error", reason);
  show("sign-in");
}

async function updateReadiness() {
  let [label, tone] = ["Unreachable", "bad"];
  try {
    const response = await fetch("readyz", { cache: "no-store", signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
    const obstacle = (await response.text()).trim();
    if (response.ok) [label, tone] = ["Ready", "good"];
    else if (response.status === 503) [label, tone] = [`Not ready: ${obstacle}`, "warn"];
  } catch {
    // It stays unreachable.
  }
  morph(byId("readiness"), [h(`span.pill.${tone}`, {}, label)]);
}

async function poll() {
  if (!document.hidden) await Promise.all([updateReadiness(), !byId("dashboard").hidden && update()]);
  setTimeout(poll, POLL_MS);
}

// The editor

const editor = /** @type {HTMLDialogElement} */ (byId("editor"));
const form = /** @type {HTMLFormElement} */ (byId("entry"));

/** @param {string} name */
const field = (name) => /** @type {HTMLInputElement} */ (form.elements.namedItem(name));

/**
 * The entry as the form first showed it, masks and all. `null` while adding.
 * @type {Entry | null}
 */
let original = null;

/** @param {Server} [server] */
function openEditor(server) {
  form.reset();
  if (server) fillForm(server);
  showKind();
  original = server ? readForm() : null;
  field("name").readOnly = Boolean(server);
  byId("mask-note").hidden = !server;
  // A test needs the whole entry, and the page never has a saved one's secrets.
  byId("test").hidden = Boolean(server);
  setText("editor-title", server ? `Edit ${server.name}` : "Add a server");
  setText("verdict", "");
  editor.showModal();
  field(server ? "displayName" : "name").focus();
}

/** @param {Server} server */
function fillForm(server) {
  const { displayName, allowTools, denyTools, pin, ...others } = server.settings ?? {};
  delete others.enabled;
  // An empty `allowTools` allows nothing, which an empty field can't say.
  if (allowTools?.length === 0) others.allowTools = [];
  // A checkbox can't hold hashes, and saving without them would serve every tool.
  if (Array.isArray(pin)) others.pin = pin;
  const texts = {
    name: server.name,
    displayName,
    kind: server.command === null ? "remote" : "program",
    url: server.url,
    headers: server.headerNames.map((name) => `${name}: ${MASK}`).join("\n"),
    command: server.command,
    args: server.args.join("\n"),
    env: server.envNames.map((name) => `${name}=${MASK}`).join("\n"),
    allowTools: [allowTools].flat().join(", "),
    denyTools: [denyTools].flat().join(", "),
    others: Object.keys(others).length > 0 ? JSON.stringify(others, null, 2) : "",
  };
  for (const [name, text] of Object.entries(texts)) field(name).value = text ?? "";
  field("pin").checked = pin === true;
}

function showKind() {
  for (const kind of ["remote", "program"]) byId(kind).toggleAttribute("disabled", field("kind").value !== kind);
}

/**
 * @param {unknown} value
 * @returns {value is Entry}
 */
const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);

/** @returns {Entry} What the form says, without its empty fields. */
function readForm() {
  /** @param {string} name */
  const text = (name) => field(name).value.trim() || undefined;
  /** @type {(name: string, separator: string | RegExp) => string[] | undefined} */
  const list = (name, separator) => text(name)?.split(separator).map((item) => item.trim()).filter(Boolean);
  /** @type {(name: string, separator: string) => Entry | undefined} */
  const pairs = (name, separator) => {
    const entries = list(name, "\n")?.map((line) => {
      const at = line.indexOf(separator);
      if (at < 1) throw new Error(`${name}: each line needs a name, "${separator}" and a value`);
      return [line.slice(0, at).trim(), line.slice(at + 1).trim()];
    });
    return entries && Object.fromEntries(entries);
  };
  const fields = {
    name: text("name"),
    displayName: text("displayName"),
    ...(field("kind").value === "remote"
      ? { url: text("url"), headers: pairs("headers", ":") }
      : { command: text("command"), args: list("args", "\n"), env: pairs("env", "=") }),
    allowTools: list("allowTools", BETWEEN_GLOBS),
    denyTools: list("denyTools", BETWEEN_GLOBS),
    pin: field("pin").checked || undefined,
  };
  const given = Object.entries(fields).filter(([, value]) => value !== undefined);
  return { ...parseOthers(text("others") ?? "{}"), ...Object.fromEntries(given) };
}

/** @param {string} text */
function parseOthers(text) {
  try {
    const others = JSON.parse(text);
    if (isObject(others)) return others;
  } catch {
    // Refused below, like any other text that is not an object.
  }
  throw new Error('Other keys: expected a JSON object, such as {"callTimeout": "2m"}');
}

/**
 * The JSON Merge Patch from one entry to another.
 * @param {Entry} before
 * @param {Entry} after
 * @returns {Entry}
 */
function difference(before, after) {
  // Removals come first, or respelling a header's name would set it and then clear it.
  const removed = Object.keys(before).filter((key) => !Object.hasOwn(after, key));
  const changed = Object.keys(after).filter((key) => JSON.stringify(before[key]) !== JSON.stringify(after[key]));
  /** @param {string} key */
  const change = (key) =>
    isObject(before[key]) && isObject(after[key]) ? difference(before[key], after[key]) : after[key];
  return Object.fromEntries([...removed.map((key) => [key, null]), ...changed.map((key) => [key, change(key)])]);
}

/**
 * What to send for an edit. A mask is never sent: it would overwrite the secret that it stands for.
 * @param {Entry} before
 * @param {Entry} after
 */
function patchFor(before, after) {
  const patch = difference(before, after);
  /** @param {unknown} value */
  const isMasked = (value) => JSON.stringify(value ?? null).includes(MASK);
  const masked = ["url", "headers", "command", "args", "env"].find((key) => isMasked(patch[key]));
  if (masked) throw new Error(`${masked}: to change it, type the secret again in place of ${MASK}`);
  // A command stored as one line is shown split into words, so half of it can't be replaced alone.
  if ("command" in patch || "args" in patch) {
    for (const key of ["command", "args"]) if (after[key] && !isMasked(after[key])) patch[key] = after[key];
  }
  return patch;
}

async function testEntry() {
  const entry = readForm();
  setVerdict("Connecting…", "calm");
  /** @type {Trial} */
  const trial = await api("POST", "test", entry);
  setVerdict(trial.error ?? `It works, and offers ${count(trial.toolCount, "tool")}.`, trial.ok ? "good" : "bad");
}

async function saveEntry() {
  const entry = readForm();
  if (original) await api("PATCH", serverPath(original.name), patchFor(original, entry));
  else await api("POST", "servers", entry);
  editor.close();
  toast(`Saved ${entry.name}.`, "good");
  await update();
}

/**
 * @param {string} text
 * @param {string} tone
 */
function setVerdict(text, tone) {
  byId("verdict").className = `note ${tone}`;
  setText("verdict", text);
  byId("save").scrollIntoView({ block: "nearest" });
}

// Actions

/**
 * @param {string} verb
 * @param {string} subject
 * @param {string} consequence
 * @returns {Promise<boolean>}
 */
function ask(verb, subject, consequence) {
  const question = /** @type {HTMLDialogElement} */ (byId("question"));
  setText("question-title", `${verb} ${subject}?`);
  setText("question-text", consequence);
  setText("yes", verb);
  question.returnValue = "";
  question.showModal();
  return new Promise((resolve) => (question.onclose = () => resolve(question.returnValue === "yes")));
}

/** @param {string} name */
const serverNamed = (name) => known.servers.find((server) => server.name === name);

/**
 * What a button's `data-action` does with its `data-subject`. One that asked the proxy for a change returns the news.
 * @satisfies {Record<string, (subject: string) => void | Promise<string | undefined>>}
 */
const ACTIONS = {
  signOut: () => signOut(""),
  dismiss: () => byId("toast").replaceChildren(),
  add: () => openEditor(),
  edit: (name) => openEditor(serverNamed(name)),
  async reload() {
    await api("POST", "reload");
    return "Reloaded the config.";
  },
  async refresh(name) {
    /** @type {Trial} */
    const trial = await api("POST", `${serverPath(name)}/refresh`);
    if (!trial.ok) throw new Error(`${name}: ${trial.error}`);
    return `${name} offers ${count(trial.toolCount, "tool")}.`;
  },
  async toggle(name) {
    const enabled = !serverNamed(name)?.enabled;
    await api("PATCH", serverPath(name), { enabled });
    return `${enabled ? "Enabled" : "Disabled"} ${name}.`;
  },
  async approve(name) {
    const consequence = "Clients get its new and changed tools. To read the changes first, run mcp-sidecar approve.";
    if (!(await ask("Approve", name, consequence))) return;
    const { approved } = await api("POST", `${serverPath(name)}/approve`);
    return `Approved ${count(approved.length, "tool")}.`;
  },
  async remove(name) {
    if (!(await ask("Delete", name, "Its sessions close, and its entry and credentials are forgotten."))) return;
    await api("DELETE", serverPath(name));
    return `Deleted ${name}.`;
  },
  async close(id) {
    const session = known.sessions.find((it) => it.id === id);
    if (!session) return;
    const consequence = isWarm(session)
      ? "It is unused, and another is started in its place."
      : "Its calls in flight fail, and what it remembers is lost.";
    if (!(await ask("Close", `this ${session.server} session`, consequence))) return;
    await api("DELETE", `sessions/${id}`);
    return "Closed the session.";
  },
};

/**
 * Runs a button's work, once at a time. The button isn't `disabled` meanwhile, since that would drop the focus.
 * @param {HTMLElement} control
 * @param {() => Promise<void>} work
 */
async function press(control, work) {
  if (control.ariaDisabled) return;
  control.ariaDisabled = "true";
  try {
    await work();
  } catch (error) {
    (editor.open ? setVerdict : toast)(messageOf(error), "bad");
  } finally {
    control.ariaDisabled = null;
  }
}

document.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLElement && target.dataset.action)) return;
  const action = ACTIONS[/** @type {keyof typeof ACTIONS} */ (target.dataset.action)];
  press(target, async () => {
    const news = await action(target.dataset.subject ?? "");
    if (!news) return;
    await update();
    toast(news, "good");
  });
});

byId("sign-in").addEventListener("submit", async (event) => {
  event.preventDefault();
  [token, tokenInput.value] = [tokenInput.value.trim(), ""];
  setText("sign-in-error", "");
  await update();
  byId("servers-title").focus({ preventScroll: true });
});
form.addEventListener("change", showKind);
form.addEventListener("input", () => setText("verdict", ""));
form.addEventListener("submit", (event) => {
  event.preventDefault();
  press(byId("save"), saveEntry);
});
byId("test").addEventListener("click", () => form.reportValidity() && press(byId("test"), testEntry));
byId("cancel").addEventListener("click", () => editor.close());
// Secrets that were typed don't stay in the page.
editor.addEventListener("close", () => editor.open || form.reset());

// With no token yet, the refusal tells whether the API is on.
update();
poll();
