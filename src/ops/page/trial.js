// The dialog that calls a tool, for real, with arguments that the operator types.

import { api } from "./api.js";
import { byId, dialogById, fieldOf, filledFields, formById, h, render } from "./dom.js";
import { onSubmit } from "./feedback.js";
import { parseObject } from "./patch.js";
import { textPanel } from "./widgets.js";

/** @import { Entry, Tool } from "./api.js" */

/** @type {Entry} */
const BLANK_VALUES = { string: "", number: 0, integer: 0, boolean: false, array: [], object: {} };

const dialog = dialogById("trial");
const form = formById("trial-form");
/** @type {Tool | null} */
let shown = null;

export const triedTool = () => shown?.name;

/**
 * A blank value for each required argument, to start typing from.
 * @param {Entry | undefined} schema
 */
function blankArguments(schema) {
  const required = Array.isArray(schema?.required) ? schema.required : [];
  return Object.fromEntries(required.map((name) => [name, BLANK_VALUES[schema?.properties?.[name]?.type] ?? null]));
}

/** @param {Tool} tool */
export function openTrial(tool) {
  const { description, inputSchema } = tool.definition;
  shown = { ...tool };
  fieldOf(form, "arguments").value = JSON.stringify(blankArguments(inputSchema), null, 2);
  render("trial-title", `Try ${tool.name}`);
  render("trial-description", typeof description === "string" && description);
  render("trial-schema", textPanel("Input schema", JSON.stringify(inputSchema, null, 2)));
  render("trial-status");
  // A call that is still running belongs to the last tool, and must not hold this one up.
  byId("trial-call").ariaDisabled = null;
  dialog.showModal();
}

/** @param {{result?: Entry, error?: {code: unknown, message: string}}} reply */
function replyView({ result, error }) {
  if (error) return [h("p.note.bad", {}, `${error.message} (${error.code})`)];
  const verdict = result?.isError ? h("p.note.bad", {}, "The call failed.") : h("p.note.good", {}, "It answered.");
  return [verdict, textPanel("Result", JSON.stringify(result, null, 2))];
}

onSubmit(form, async () => {
  const tool = shown;
  const { arguments: text = "{}", ...scope } = filledFields(form);
  parseObject(text, 'Arguments: expected a JSON object, such as {"text": "hello"}');
  render("trial-status", h("p.note.calm", {}, "Calling…"));
  // The arguments go as they were typed, since parsing them would round large integers.
  const fields = JSON.stringify({ tool: tool?.name, ...scope }).slice(1, -1);
  const reply = await api("POST", "calls", `{${fields},"arguments":${text}}`);
  if (tool !== shown) return;
  render("trial-status", ...replyView(reply));
  byId("trial-call").scrollIntoView({ block: "nearest" });
});

// Arguments and results may be private, so they don't stay in the page.
dialog.addEventListener("close", () => {
  if (dialog.open) return;
  shown = null;
  form.reset();
  render("trial-waiting");
  render("trial-status");
});
