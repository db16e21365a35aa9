// The dialog that adds, tests and edits a server.

import { api, serverPath } from "./api.js";
import { byId, dialogById, h, render } from "./dom.js";
import { field, fillForm, form, readForm, showKind } from "./entry-form.js";
import { ask, onSubmit, press, toast } from "./feedback.js";
import { count, messageOf } from "./format.js";
import { lossFrom, patchFor } from "./patch.js";
import { stderrPanel } from "./widgets.js";

/** @import { Entry, Listing, Server } from "./api.js" */

const dialog = dialogById("editor");
/**
 * The entry as the form first showed it, masks and all. It is `null` while adding.
 * @type {Entry | null}
 */
let original = null;
let runningTest = new AbortController();

/** A verdict is about the entry that was tested, so any change withdraws it, even before it has arrived. */
function withdrawVerdict() {
  runningTest.abort();
  render("verdict");
}

/** @param {Server} [server] */
export function openEditor(server) {
  form.reset();
  if (server) fillForm(server);
  showKind();
  original = server ? readForm() : null;
  field("name").readOnly = Boolean(server);
  byId("mask-note").hidden = !server;
  // A test needs the whole entry, and the page never has a saved one's secrets.
  byId("test").hidden = Boolean(server);
  render("editor-title", server ? `Edit ${server.name}` : "Add a server");
  withdrawVerdict();
  dialog.showModal();
  field(server ? "displayName" : "name").focus();
}

/** @param {Listing} listing */
function verdictView({ ok, toolCount, error, warnings, stderr }) {
  return [
    ok ? h("p.note.good", {}, `It works, and offers ${count(toolCount, "tool")}.`) : h("p.note.bad", {}, error),
    ...warnings.map((warning) => h("p.note.warn", {}, warning)),
    stderrPanel(stderr),
  ];
}

async function test() {
  const entry = readForm();
  runningTest = new AbortController();
  const { signal } = runningTest;
  render("verdict", h("p.note.calm", {}, "Connecting…"));
  try {
    render("verdict", ...verdictView(await api("POST", "test", entry, signal)));
    byId("save").scrollIntoView({ block: "nearest" });
  } catch (error) {
    if (!signal.aborted) throw error;
  }
}

/**
 * Saving doesn't wait for the server, so only listing it shows whether it works and its filters match.
 * @param {string} name
 */
async function checkSaved(name) {
  try {
    /** @type {Listing} */
    const { error, warnings } = await api("POST", `${serverPath(name)}/refresh`);
    if (error !== null) toast(`Saved ${name}, but it does not work: ${error}`, "bad");
    else if (warnings.length > 0) toast([`Saved ${name}, with a warning:`, ...warnings].join("\n"), "warn");
  } catch (error) {
    toast(`Saved ${name}, but could not check it: ${messageOf(error)}`, "warn");
  }
}

async function save() {
  const entry = readForm();
  /** @type {Server} */
  let saved;
  if (original) {
    const patch = patchFor(original, entry);
    const loss = lossFrom(original, patch);
    if (loss && !(await ask("Move", `${original.name} to another origin`, loss))) return;
    saved = await api("PATCH", serverPath(original.name), patch);
  } else {
    saved = await api("POST", "servers", entry);
  }
  dialog.close();
  toast(`Saved ${saved.name}.`, "good");
  // This is not awaited, so that a slow server doesn't keep the Save button busy.
  if (saved.enabled) checkSaved(saved.name);
}

onSubmit(form, save);
form.addEventListener("change", showKind);
form.addEventListener("input", withdrawVerdict);
byId("test").addEventListener("click", () => form.reportValidity() && press(byId("test"), test));
// Secrets that were typed don't stay in the page.
dialog.addEventListener("close", () => {
  if (dialog.open) return;
  form.reset();
  withdrawVerdict();
});
