// The dialog that adds, tests and edits a server.

import { api, serverPath } from "./api.js";
import { byId, dialogById, h, render } from "./dom.js";
import { field, fillForm, form, readForm, showKind } from "./entry-form.js";
import { ask, onSubmit, openDialog, press, toast } from "./feedback.js";
import { count, messageOf } from "./format.js";
import { isFailing, whileServer } from "./overview.js";
import { lossFrom, patchFor } from "./patch.js";
import { stderrPanel } from "./widgets.js";

/** @import { Listing, Server } from "./api.js" */

const dialog = dialogById("editor");
/**
 * The entry's JSON text as the form first showed it, masks and all. It is `null` while adding.
 * @type {string | null}
 */
let original = null;
let runningTest = new AbortController();

/** A verdict is about the entry that was tested, so any change withdraws it, even before it has arrived. */
function withdrawVerdict() {
  runningTest.abort();
  render("verdict");
}

/** @param {string} [server] The JSON text of the server to edit. */
export function openEditor(server) {
  form.reset();
  if (server) fillForm(server);
  showKind();
  original = server ? readForm() : null;
  field("name").readOnly = Boolean(server);
  byId("mask-note").hidden = !server;
  // A test needs the whole entry, and the page never has a saved one's secrets.
  byId("test").hidden = Boolean(server);
  render("editor-title", server ? `Edit ${field("name").value}` : "Add a server");
  withdrawVerdict();
  openDialog(dialog);
  field(server ? "displayName" : "name").focus();
}

/** @param {Listing} listing */
function verdictView({ ok, checked, toolCount, error, warnings, stderr }) {
  const failure = checked ? h("p.note.bad", {}, error) : h("p.note.warn", {}, `It was not checked: ${error}`);
  return [
    ok ? h("p.note.good", {}, `It works, and offers ${count(toolCount, "tool")}.`) : failure,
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
  const isUnchecked = whileServer(name, (server) => !server.checked);
  try {
    /** @type {Listing} */
    const { checked, error, warnings } = await api("POST", `${serverPath(name)}/refresh`);
    if (!checked) {
      toast(`Saved ${name}, but it was not checked: ${error}`, "warn", isUnchecked);
    } else if (error !== null) {
      toast(`Saved ${name}, but it does not work: ${error}`, "bad", whileServer(name, isFailing));
    } else if (warnings.length > 0) {
      const hasWarnings = whileServer(name, (server) => server.warnings.length > 0);
      toast([`Saved ${name}, with a warning:`, ...warnings].join("\n"), "warn", hasWarnings);
    }
  } catch (error) {
    toast(`Saved ${name}, but could not check it: ${messageOf(error)}`, "warn", isUnchecked);
  }
}

/** @type {import("./feedback.js").Work} */
async function save(isShown) {
  const entry = readForm();
  /** @type {Server} */
  let saved;
  if (original) {
    const [before, patch] = [JSON.parse(original), patchFor(original, entry)];
    const loss = lossFrom(before, JSON.parse(patch));
    if (loss && !(await ask("Move", `${before.name} to another origin`, loss))) return;
    saved = await api("PATCH", serverPath(before.name), patch);
  } else {
    saved = await api("POST", "servers", entry);
  }
  if (isShown()) dialog.close();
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
