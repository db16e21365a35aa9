// Moves a server's entry into the editor's form and out of it.

import { byId, fieldOf, formById } from "./dom.js";
import { indented, itemsOf, membersFrom, membersOf, objectText, textAt, typedObject } from "./json.js";
import { MASK } from "./patch.js";

/** @import { Entry, Server } from "./api.js" */

/** A comma, but not one inside a glob's `{a,b}` or `[,;]`. */
const BETWEEN_GLOBS = /,(?![^{]*}|[^[]*])/;

/** White space, but not inside a URL that was typed with some. */
const BETWEEN_URLS = /\s+(?=https?:)/;

export const form = formById("entry");

/** @param {string} name */
export const field = (name) => fieldOf(form, name);

/**
 * An argument that a trimmed line can't hold, such as an empty one or a script, is shown as a JSON string.
 * @param {string} arg
 */
const argumentToLine = (arg) => (/^$|^["\s]|\s$|[\r\n]/.test(arg) ? JSON.stringify(arg) : arg);

/** @param {string} line */
function lineToArgument(line) {
  try {
    return line.startsWith('"') ? String(JSON.parse(line)) : line;
  } catch {
    return line;
  }
}

/** @param {string} report The JSON text of a server. */
export function fillForm(report) {
  /** @type {Server} */
  const server = JSON.parse(report);
  const { displayName, allowTools, denyTools, pin } = server.settings ?? {};
  const elsewhere = ["enabled", "displayName", "denyTools"];
  // An empty `allowTools` allows nothing, which an empty field can't say.
  if (allowTools?.length !== 0) elsewhere.push("allowTools");
  // A checkbox can't hold hashes, and saving without them would serve every tool.
  if (!Array.isArray(pin)) elsewhere.push("pin");
  const others = membersOf(textAt(report, "settings")).filter(([key]) => !elsewhere.includes(key));
  const texts = {
    name: server.name,
    displayName,
    kind: server.command === null ? "remote" : "program",
    url: server.urls.join(" "),
    headers: server.headerNames.map((name) => `${name}: ${MASK}`).join("\n"),
    command: server.command,
    args: server.args.map(argumentToLine).join("\n"),
    env: server.envNames.map((name) => `${name}=${MASK}`).join("\n"),
    allowTools: [allowTools].flat().join(", "),
    denyTools: [denyTools].flat().join(", "),
    others: others.length > 0 ? indented(objectText(others)) : "",
  };
  for (const [name, text] of Object.entries(texts)) field(name).value = text ?? "";
  field("pin").checked = pin === true;
}

export function showKind() {
  for (const kind of ["remote", "program"]) byId(kind).toggleAttribute("disabled", field("kind").value !== kind);
}

/** @param {string[] | undefined} urls */
const addressKey = (urls) => (urls && urls.length > 1 ? { urls } : { url: urls?.[0] });

/**
 * Reads the lines of headers or of the environment. A value that is typed beside its mask replaces it.
 * @param {"headers" | "env"} key
 * @param {string[]} lines
 */
function readPairs(key, lines) {
  const separator = key === "headers" ? ":" : "=";
  /** @type {Map<string, [string, string]>} */
  const pairs = new Map();
  for (const line of lines) {
    const at = line.indexOf(separator);
    if (at < 1) throw new Error(`${key}: each line needs a name, "${separator}" and a value`);
    const [name, value] = [line.slice(0, at).trim(), line.slice(at + 1).trim()];
    const identity = key === "headers" ? name.toLowerCase() : name;
    if ((pairs.get(identity)?.[1] ?? MASK) === MASK) pairs.set(identity, [name, value]);
    else if (value !== MASK) throw new Error(`${key}: ${name} is given twice`);
  }
  return Object.fromEntries(pairs.values());
}

/**
 * Throws if any object in this JSON text has a key twice, as the proxy would keep only one of the values.
 * @param {string} text
 */
function refuseRepeatedKeys(text) {
  const keys = membersOf(text).map(([key]) => key);
  const repeated = keys.find((key, index) => keys.indexOf(key) < index);
  if (repeated !== undefined) throw new Error(`Other keys: ${repeated} is given twice`);
  for (const item of itemsOf(text)) refuseRepeatedKeys(item);
}

/** @param {string} key */
const settingOf = (key) => key.toLowerCase().replace(/[-_ ]/g, "").replace(/^urls$/, "url");

/** What the form says, without its empty fields, as JSON text. */
export function readForm() {
  /** @param {string} name */
  const text = (name) => field(name).value.trim() || undefined;
  /** @type {(name: string, separator: string | RegExp) => string[] | undefined} */
  const list = (name, separator) => text(name)?.split(separator).map((item) => item.trim()).filter(Boolean);
  /** @type {(name: "headers" | "env") => Entry | undefined} */
  const pairs = (name) => (text(name) ? readPairs(name, list(name, "\n") ?? []) : undefined);
  const fields = {
    name: text("name"),
    displayName: text("displayName"),
    ...(field("kind").value === "remote"
      ? { ...addressKey(list("url", BETWEEN_URLS)), headers: pairs("headers") }
      : { command: text("command"), args: list("args", "\n")?.map(lineToArgument), env: pairs("env") }),
    allowTools: list("allowTools", BETWEEN_GLOBS),
    denyTools: list("denyTools", BETWEEN_GLOBS),
    pin: field("pin").checked || undefined,
  };
  const given = membersFrom(fields);
  const typed = typedObject("Other keys", field("others").value);
  refuseRepeatedKeys(typed);
  const others = membersOf(typed);
  const clash = others.find(([other]) => given.some(([key]) => settingOf(key) === settingOf(other)));
  if (clash) throw new Error(`Other keys: ${clash[0]} is set by its own field above; give it in one place only`);
  return objectText([...given, ...others]);
}
