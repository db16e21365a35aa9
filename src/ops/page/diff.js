// Shows how a tool's definition has changed, by lines and words, with nothing hidden from the reader.

import { h } from "./dom.js";
import { indented } from "./json.js";

/** @typedef {{same: string[], del: string[], ins: string[]}} Hunk What has stayed, and then what has gone and come. */

const WORD = /[\p{L}\p{N}_]+|[^]/gu;
/** A run of characters that a model reads but a person can't see, or can't tell from a space. */
const INVISIBLE = /((?:(?! )[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])+)/u;
/** Past this many pairs of lines or words, finding the smallest difference would block the page. */
const MAX_COMPARISONS = 4_000_000;

/**
 * The text, with each invisible character as a marked escape.
 * @param {string} text
 */
export function revealed(text) {
  /** @param {string} character */
  const escape = (character) => `\\u{${character.codePointAt(0)?.toString(16)}}`;
  // Splitting on a group puts the matches at the odd places.
  const runs = text.split(INVISIBLE);
  return runs.map((run, index) => (index % 2 === 0 ? run : h("mark", {}, [...run].map(escape).join(""))));
}

/**
 * A model reads `\u0041` as a letter, so the reader must see one too. Escapes that JSON needs are left.
 * @param {string} json
 */
const unescaped = (json) =>
  json.replace(/\\\\|\\u(?!00[01]|0022|005c)([\da-f]{4})/gi, (escape, hex) =>
    hex ? String.fromCharCode(parseInt(hex, 16)) : escape,
  );

/** @param {string} definition */
const linesOf = (definition) => (definition === "null" ? [] : unescaped(indented(definition)).split("\n"));

/**
 * Finds the longest common subsequence, and calls the rest removed or added.
 * @param {string[]} before
 * @param {string[]} after
 */
function compare(before, after) {
  /** @type {Hunk[]} */
  const hunks = [{ same: [], del: [], ins: [] }];
  /** @type {(kind: keyof Hunk, text: string) => void} */
  const add = (kind, text) => {
    const { del, ins } = hunks[hunks.length - 1];
    if (kind === "same" && del.length + ins.length > 0) hunks.push({ same: [], del: [], ins: [] });
    hunks[hunks.length - 1][kind].push(text);
  };
  // Equal ends are set aside, so that a small change in a long text is still found.
  const shorter = Math.min(before.length, after.length);
  let [head, tail] = [0, 0];
  while (head < shorter && before[head] === after[head]) add("same", before[head++]);
  while (head + tail < shorter && before.at(-1 - tail) === after.at(-1 - tail)) tail++;
  const [old, fresh] = [before, after].map((texts) => texts.slice(head, texts.length - tail));
  let [i, j] = [0, 0];
  if (old.length * fresh.length <= MAX_COMPARISONS) {
    // `common[i][j]` is how much `old` from i on and `fresh` from j on have in common.
    const common = Array.from({ length: old.length + 1 }, () => new Uint16Array(fresh.length + 1));
    for (let i = old.length - 1; i >= 0; i--) {
      for (let j = fresh.length - 1; j >= 0; j--) {
        common[i][j] = old[i] === fresh[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
      }
    }
    while (i < old.length && j < fresh.length) {
      if (old[i] === fresh[j]) {
        add("same", old[i++]);
        j++;
      } else if (common[i + 1][j] >= common[i][j + 1]) {
        add("del", old[i++]);
      } else {
        add("ins", fresh[j++]);
      }
    }
  }
  while (i < old.length) add("del", old[i++]);
  while (j < fresh.length) add("ins", fresh[j++]);
  for (const text of before.slice(before.length - tail)) add("same", text);
  return hunks;
}

/**
 * The lines that went and those that took their place, with the words that differ marked.
 * @param {Hunk} hunk
 */
function changedLines({ del, ins }) {
  if (del.length === 0) return ins.map((line) => h("ins", {}, ...revealed(line)));
  if (ins.length === 0) return del.map((line) => h("del", {}, ...revealed(line)));
  const hunks = compare(del.join("\n").match(WORD) ?? [], ins.join("\n").match(WORD) ?? []);
  return /** @type {const} */ (["del", "ins"]).flatMap((side) => {
    const lines = [h(side)];
    /** @type {(tag: string, words: string[]) => void} */
    const write = (tag, words) => {
      for (const [index, text] of words.join("").split("\n").entries()) {
        if (index > 0) lines.push(h(side));
        if (text !== "") lines[lines.length - 1].append(h(tag, {}, ...revealed(text)));
      }
    };
    for (const hunk of hunks) {
      write("span", hunk.same);
      write("strong", hunk[side]);
    }
    return lines;
  });
}

/**
 * @param {string} before The JSON text of a definition, or of null.
 * @param {string} after
 */
export function diffView(before, after) {
  let [old, fresh] = [linesOf(before), linesOf(after)];
  // If only spaces or escapes differ, that shows only in the text as it was sent.
  if (old.join("\n") === fresh.join("\n")) [old, fresh] = [before.split("\n"), after.split("\n")];
  const view = h("pre.diff");
  for (const hunk of compare(old, fresh)) {
    for (const line of hunk.same) view.append(h("span", {}, ...revealed(line)));
    for (const line of changedLines(hunk)) view.append(line);
  }
  return view;
}
