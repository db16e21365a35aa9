// The dialog that shows a pinned server's changes, and approves exactly those.

import { api, serverPath, statusOf } from "./api.js";
import { diffView, revealed } from "./diff.js";
import { byId, dialogById, formById, h, render } from "./dom.js";
import { onSubmit, toast } from "./feedback.js";
import { count } from "./format.js";
import { empty } from "./widgets.js";

/** @import { Change } from "./api.js" */

const dialog = dialogById("approval");
let shown = { name: "", version: "" };

/** @param {Change} change */
function changeView({ tool, before, after }) {
  const kind = (before === null && "new") || (after === null && "removed") || "changed";
  const title = h("h3.title", {}, h("code", {}, ...revealed(tool)), h("span.tag.warn", {}, kind));
  return h("div.panel", {}, title, diffView(before, after));
}

/** @param {string} name */
async function showChanges(name) {
  /** @type {{version: string, changes: Change[]}} */
  const { version, changes } = await api("GET", `${serverPath(name)}/changes`);
  shown = { name, version };
  render("approval-title", `Changes to ${name}`);
  render("approval-changes", ...(changes.length > 0 ? changes.map(changeView) : [empty("Nothing awaits approval.")]));
  byId("approve").hidden = changes.length === 0;
}

/** @param {string} name */
export async function openApproval(name) {
  await showChanges(name);
  render("approval-status");
  dialog.showModal();
}

onSubmit(formById("approval-form"), async () => {
  const { name, version } = shown;
  try {
    const { approved } = await api("POST", `${serverPath(name)}/approve`, { version });
    dialog.close();
    toast(`Approved ${count(approved.length, "change")}.`, "good");
  } catch (error) {
    if (statusOf(error) !== 409) throw error;
    await showChanges(name);
    // The focus leaves the button, so that a held key can't approve what has not been read.
    byId("approval-title").focus();
    throw new Error("Nothing was approved: the tools changed again while you were reading. Here they are now.", {
      cause: error,
    });
  }
});
