// The dialog that calls a tool, for real, with arguments that the operator types.

import { apiText, statusOf } from "./api.js";
import { byId, dialogById, fieldOf, filledFields, formById, h, render } from "./dom.js";
import { onSubmit, openDialog } from "./feedback.js";
import { asksAgain } from "./format.js";
import { indented, membersFrom, objectText, textAt, typedObject } from "./json.js";
import { textPanel } from "./widgets.js";

/** @import { Entry, Tool } from "./api.js" */

/** @type {Entry} */
const BLANK_VALUES = { string: "", number: 0, integer: 0, boolean: false, array: [], object: {} };

const LOST =
  "The connection was lost before the answer came, so the call may have run. " +
  "Look for it in the Calls tab before you repeat it.";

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
  shown = tool;
  fieldOf(form, "arguments").value = JSON.stringify(blankArguments(inputSchema), null, 2);
  render("trial-title", `Try ${tool.name}`);
  render("trial-description", typeof description === "string" && description);
  render("trial-schema", textPanel("Input schema", indented(textAt(tool.text, "definition", "inputSchema"))));
  render("trial-status");
  openDialog(dialog);
}

/** @param {string} reply */
function replyView(reply) {
  const { result, error } = JSON.parse(reply);
  if (error) {
    const verdict = h("p.note.bad", {}, `${error.message} (${textAt(reply, "error", "code")})`);
    return [verdict, textPanel("Error", indented(textAt(reply, "error")))];
  }
  let verdict = result?.isError ? h("p.note.bad", {}, "The call failed.") : h("p.note.good", {}, "It answered.");
  if (asksAgain(result?._meta?.["mcp-sidecar/error"]?.code)) {
    verdict = h("p.note.calm", {}, "It has not failed. Make the same call again to get its result.");
  }
  return [verdict, textPanel("Result", indented(textAt(reply, "result")))];
}

onSubmit(form, async (isShown) => {
  const text = typedObject("Arguments", fieldOf(form, "arguments").value);
  const fields = membersFrom({ tool: shown?.name, ...filledFields(form), arguments: undefined });
  render("trial-status", h("p.note.calm", {}, "Calling…"));
  try {
    const reply = await apiText("POST", "calls", objectText([...fields, ["arguments", text]]));
    if (!isShown()) return;
    render("trial-status", ...replyView(reply));
  } catch (error) {
    if (statusOf(error) !== 0) throw error;
    if (!isShown()) throw new Error(LOST, { cause: error });
    // Unlike a complaint, this stays true when the arguments are changed.
    render("trial-status", h("p.note.bad", {}, LOST));
  }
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
