// Works on JSON as text. Parsing and printing it again would round numbers, reorder keys and drop repeated ones.

const SPACE = /[ \t\r\n]*/y;
const TOKEN = /[{}[\]:,"]|true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?/y;
/** A string is matched in pieces, since one pattern for all of a long one would overflow the stack. */
const STRING_PIECE = /[ !#-[\]-\uffff]+|\\["\\/bfnrt]|\\u[\da-fA-F]{4}/y;
/** Without a limit, the indents of deeply nested text would outgrow the memory. */
const MAX_INDENTS = 40;

/**
 * Where a match that starts at `at` ends. That is `at` if there is none.
 * @param {RegExp} pattern
 * @param {string} text
 * @param {number} at
 */
function endOf(pattern, text, at) {
  pattern.lastIndex = at;
  return pattern.test(text) ? pattern.lastIndex : at;
}

/**
 * @param {string} text
 * @param {number} at
 * @param {string} expected
 */
function mistake(text, at, expected) {
  const lines = text.slice(0, at).split("\n");
  return new Error(`expected ${expected} at line ${lines.length}, column ${[...lines[lines.length - 1]].length + 1}`);
}

/**
 * @param {string} text
 * @param {number} at Just after the opening quote.
 */
function endOfString(text, at) {
  while (text[at] !== '"') {
    const end = endOf(STRING_PIECE, text, at);
    if (end === at) throw mistake(text, at, text[at] === "\\" ? "a valid escape" : "a closing quote");
    at = end;
  }
  return at + 1;
}

/**
 * Yields each token, with the number of brackets around it. It throws at the first mistake, and says where that is.
 * @param {string} text
 */
function* tokensOf(text) {
  /** @type {string[]} */
  const closers = [];
  /** @type {"a value" | "a key in double quotes" | "a colon" | "more"} */
  let expected = "a value";
  let [token, end] = ["", 0];
  do {
    const start = endOf(SPACE, text, end);
    const closer = closers.at(-1);
    const mayClose = expected === "more" || token === "{" || token === "[";
    end = endOf(TOKEN, text, start);
    if (text[start] === '"') end = endOfString(text, end);
    token = text.slice(start, end);
    let depth = closers.length;
    if (mayClose && token === closer) {
      closers.pop();
      depth -= 1;
      expected = "more";
    } else if (expected === "more" && token === ",") {
      expected = closer === "}" ? "a key in double quotes" : "a value";
    } else if (expected === "a key in double quotes" && token.startsWith('"')) {
      expected = "a colon";
    } else if (expected === "a colon" && token === ":") {
      expected = "a value";
    } else if (expected === "a value" && (token === "{" || token === "[")) {
      closers.push(token === "{" ? "}" : "]");
      if (token === "{") expected = "a key in double quotes";
    } else if (expected === "a value" && /^[^}\]:,]/.test(token)) {
      expected = "more";
    } else {
      throw mistake(text, start, expected === "more" ? `a comma or ${closer}` : expected);
    }
    yield { token, start, end, depth };
  } while (closers.length > 0);
  end = endOf(SPACE, text, end);
  if (end < text.length) throw mistake(text, end, "nothing more");
}

/**
 * The texts of an array's items, or of an object's keys and values in turn.
 * @param {string} text
 */
export function itemsOf(text) {
  const items = [];
  let from = 0;
  for (const { token, start, end, depth } of tokensOf(text)) {
    if (depth !== 1 || token === ":" || token === ",") continue;
    if (token !== "}" && token !== "]") from = start;
    if (token !== "{" && token !== "[") items.push(text.slice(from, end));
  }
  return items;
}

/** @param {string} text */
export const isObjectText = (text) => text.trimStart().startsWith("{");

/**
 * Each of an object's keys, with the text of its value. Anything but an object has none.
 * @param {string} text
 * @returns {[string, string][]}
 */
export function membersOf(text) {
  const items = isObjectText(text) ? itemsOf(text) : [];
  return items.flatMap((item, index) => (index % 2 === 0 ? [[JSON.parse(item), items[index + 1]]] : []));
}

/**
 * The text of the value at a path of keys, which is `null` if there is none.
 * @param {string} text
 * @param {string[]} path
 */
export const textAt = (text, ...path) => path.reduce((text, key) => new Map(membersOf(text)).get(key) ?? "null", text);

/** @param {[string, string][]} members Each key, with the text of its value. */
export const objectText = (members) => `{${members.map(([key, text]) => `${JSON.stringify(key)}:${text}`).join(",")}}`;

/**
 * The members of an object that is the page's own, and so holds nothing that printing would change.
 * @param {Record<string, unknown>} values Those that are undefined are left out.
 */
export const membersFrom = (values) => membersOf(JSON.stringify(values));

/**
 * The same tokens, with one member or item to a line.
 * @param {string} text
 */
export function indented(text) {
  let [result, last] = ["", ""];
  for (const { token, depth } of tokensOf(text)) {
    const [hasOpened, closes] = [last === "{" || last === "[", token === "}" || token === "]"];
    if (last === "," || hasOpened !== closes) result += `\n${"  ".repeat(Math.min(depth, MAX_INDENTS))}`;
    result += token === ":" ? ": " : token;
    last = token;
  }
  return result;
}

/**
 * Returns the text of the object that was typed into a field, or throws what is wrong with it.
 * @param {string} label
 * @param {string} text A blank field stands for an empty object.
 */
export function typedObject(label, text) {
  if (text.trim() === "") return "{}";
  try {
    if (!isObjectText(text)) throw mistake(text, endOf(SPACE, text, 0), "a JSON object");
    itemsOf(text);
    return text.trim();
  } catch (error) {
    throw new Error(`${label}: ${/** @type {Error} */ (error).message}`, { cause: error });
  }
}
