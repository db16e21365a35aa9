// Shows how a tool's definition has changed, line by line, with nothing hidden from the reader.

import { h } from "./dom.js";
import { isObject } from "./patch.js";

/** @import { Entry } from "./api.js" */
/** @typedef {["span" | "del" | "ins", string]} Line The tag that says what became of a line, and its text. */

/** A run of characters that a model reads but a person can't see, or can't tell from a space. */
const INVISIBLE = /((?:(?! )[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])+)/u;
/** Past this many pairs of lines, finding the smallest difference would block the page. */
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
 * Keys are sorted, so that their order is no difference.
 * @param {Entry | null} definition
 */
function linesOf(definition) {
  /** @type {(key: string, value: unknown) => unknown} */
  const sorted = (_key, value) =>
    isObject(value) ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1))) : value;
  return definition === null ? [] : JSON.stringify(definition, sorted, 2).split("\n");
}

/**
 * Finds the longest common subsequence, and calls the rest removed or added.
 * @param {string[]} before
 * @param {string[]} after
 */
function compare(before, after) {
  /** @type {Line[]} */
  const lines = [];
  let [old, fresh] = [0, 0];
  if (before.length * after.length <= MAX_COMPARISONS) {
    // `common[i][j]` is how many lines `before` from i on and `after` from j on have in common.
    const common = Array.from({ length: before.length + 1 }, () => new Uint16Array(after.length + 1));
    for (let i = before.length - 1; i >= 0; i--) {
      for (let j = after.length - 1; j >= 0; j--) {
        common[i][j] = before[i] === after[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
      }
    }
    while (old < before.length && fresh < after.length) {
      if (before[old] === after[fresh]) {
        lines.push(["span", before[old++]]);
        fresh++;
      } else if (common[old + 1][fresh] >= common[old][fresh + 1]) {
        lines.push(["del", before[old++]]);
      } else {
        lines.push(["ins", after[fresh++]]);
      }
    }
  }
  while (old < before.length) lines.push(["del", before[old++]]);
  while (fresh < after.length) lines.push(["ins", after[fresh++]]);
  return lines;
}

/**
 * @param {Entry | null} before
 * @param {Entry | null} after
 */
export function diffView(before, after) {
  const view = h("pre.diff");
  for (const [tag, text] of compare(linesOf(before), linesOf(after))) view.append(h(tag, {}, ...revealed(text)));
  return view;
}
