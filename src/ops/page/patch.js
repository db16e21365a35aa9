// Works out what to send for an edit of a server's entry, whose secrets the page knows only as masks.

import { indented, isObjectText, membersOf, objectText, textAt } from "./json.js";

/** @import { Entry } from "./api.js" */

export const MASK = "***";

/**
 * The members of the JSON Merge Patch from one object's text to another's.
 * @param {string} beforeText
 * @param {string} afterText
 * @returns {Map<string, string>}
 */
function difference(beforeText, afterText) {
  const [before, after] = [new Map(membersOf(beforeText)), new Map(membersOf(afterText))];
  const patch = new Map();
  // Removals come first, or respelling a header's name would set it and then clear it.
  for (const key of before.keys()) if (!after.has(key)) patch.set(key, "null");
  for (const [key, text] of after) {
    const old = before.get(key);
    if (old === undefined) patch.set(key, text);
    else if (indented(old) === indented(text)) continue;
    else patch.set(key, isObjectText(old) && isObjectText(text) ? objectText([...difference(old, text)]) : text);
  }
  return patch;
}

/** @param {unknown} value */
const isMasked = (value) => JSON.stringify(value ?? null).includes(MASK);

/**
 * Replaces each masked argument with a reference to the stored one. A mask is left in place when it is not certain
 * which secret it stands for, since a guess could give one flag the secret of another.
 * @param {string[]} before
 * @param {string[]} after
 */
function keepMaskedArguments(before, after) {
  // A bare mask is known by the flag before it.
  /** @param {string[]} args */
  const labelsOf = (args) => args.map((arg, index) => (arg === MASK ? `${args[index - 1]} ${arg}` : arg));
  /** @type {(labels: string[], wanted: string) => number[]} */
  const placesOf = (labels, wanted) => labels.flatMap((label, index) => (label === wanted ? [index] : []));
  const [oldLabels, newLabels] = [labelsOf(before), labelsOf(after)];
  return after.map((arg, index) => {
    if (!isMasked(arg)) return arg;
    const [stored, typed] = [placesOf(oldLabels, newLabels[index]), placesOf(newLabels, newLabels[index])];
    return stored.length === typed.length ? { keep: stored[typed.indexOf(index)] } : arg;
  });
}

/**
 * What to send for an edit. A mask is never sent: it would overwrite the secret that it stands for.
 * @param {string} beforeText
 * @param {string} afterText
 */
export function patchFor(beforeText, afterText) {
  const patch = difference(beforeText, afterText);
  // A command stored as one line is shown split into words, so half of it can't be replaced alone.
  if (patch.has("command") || patch.has("args")) {
    const [before, { command, args }] = [JSON.parse(beforeText), JSON.parse(afterText)];
    if (command && !isMasked(command)) patch.set("command", JSON.stringify(command));
    if (Array.isArray(args) && isMasked(args)) {
      patch.set("args", JSON.stringify(keepMaskedArguments(before.args ?? [], args)));
    } else if (args) {
      patch.set("args", textAt(afterText, "args"));
    }
  }
  const masked = ["url", "urls", "headers", "command", "args", "env"].find((key) => patch.get(key)?.includes(MASK));
  if (masked) throw new Error(`${masked}: to change it, type the secret again in place of ${MASK}`);
  return objectText([...patch]);
}

/** @param {string} url One that can't be parsed stands for itself. */
const originOf = (url) => (URL.canParse(url) ? new URL(url).origin : url);

/** @type {(entry: Entry) => string[]} */
const originsOf = (entry) => [entry.url ?? [], entry.urls ?? []].flat().map(originOf);

/**
 * Says what the proxy would forget on this patch, as it does so that no other origin receives a stored secret.
 * @param {Entry} before
 * @param {Entry} patch
 */
export function lossFrom(before, patch) {
  const known = originsOf(before);
  const stranger = originsOf(patch).find((origin) => !known.includes(origin));
  if (known.length > 0 && stranger) {
    const names = Object.keys(before.headers ?? {});
    const headers = names.length > 0 ? `its stored headers (${names.join(", ")}) and ` : "";
    const loss = `It goes to ${stranger}, so ${headers}any OAuth and TLS settings are dropped.`;
    return `${loss} Only what you have typed again is kept.`;
  }
  if (patch.oauth?.tokenUrl) return "If the token URL is on another origin, the stored OAuth secrets are dropped.";
  return null;
}
