// The dialog that shows a pinned server's changes, and approves exactly those.

import { api, apiText, serverPath, statusOf } from "./api.js";
import { diffView, revealed } from "./diff.js";
import { byId, dialogById, formById, h, render } from "./dom.js";
import { isAnyDialogOpen, onSubmit, openDialog, toast } from "./feedback.js";
import { count, messageOf } from "./format.js";
import { itemsOf, textAt } from "./json.js";
import { empty } from "./widgets.js";

/** @typedef {{name: string, version: string, changes: string[]}} Review Each change is JSON text. */

const dialog = dialogById("approval");
/** @type {Review} */
let shown = { name: "", version: "", changes: [] };

/** @param {string} change */
function changeView(change) {
  const [tool, before, after] = ["tool", "before", "after"].map((key) => textAt(change, key));
  const kind = (before === "null" && "new") || (after === "null" && "removed") || "changed";
  const title = h("h3.title", {}, h("code", {}, ...revealed(JSON.parse(tool))), h("span.tag.warn", {}, kind));
  return h("div.panel", {}, title, diffView(before, after));
}

/** @param {string} name */
async function fetchReview(name) {
  const text = await apiText("GET", `${serverPath(name)}/changes`);
  return { name, version: JSON.parse(textAt(text, "version")), changes: itemsOf(textAt(text, "changes")) };
}

/** @param {Review} review */
function show(review) {
  const { name, changes } = review;
  render("approval-title", `Changes to ${name}`);
  render("approval-changes", ...(changes.length > 0 ? changes.map(changeView) : [empty("Nothing awaits approval.")]));
  byId("approve").hidden = changes.length === 0;
  shown = review;
}

/** @param {string} name */
export async function openApproval(name) {
  const review = await fetchReview(name);
  if (isAnyDialogOpen()) return;
  show(review);
  render("approval-status");
  openDialog(dialog);
}

onSubmit(formById("approval-form"), async (isShown) => {
  const { name, version, changes } = shown;
  try {
    await api("POST", `${serverPath(name)}/approve`, { version });
    if (isShown()) dialog.close();
    toast(`Approved ${count(changes.length, "change")} to ${name}.`, "good");
  } catch (error) {
    if (statusOf(error) !== 409) throw error;
    const review = await fetchReview(name);
    if (isShown()) {
      show(review);
      // The focus leaves the button, so that a held key can't approve what has not been read.
      byId("approval-title").focus();
    }
    throw new Error(`Your approval had no effect: ${messageOf(error)}.`, { cause: error });
  }
});
