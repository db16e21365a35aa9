// The dialog that signs in to a server with OAuth, or signs out of it.

import { api, serverPath } from "./api.js";
import { byId, dialogById, fieldOf, filledFields, formById, h, render } from "./dom.js";
import { ask, onSubmit, openDialog, press, toast } from "./feedback.js";

const dialog = dialogById("login");
const whoForm = formById("login-who");
const codeForm = formById("login-code");
let server = "";

/** A link is for one user, so it goes when the user is changed. */
function withdrawLink() {
  codeForm.hidden = true;
  codeForm.reset();
  render("login-link");
  render("login-status");
}

/** @param {string} name */
export function openLogin(name) {
  server = name;
  whoForm.reset();
  withdrawLink();
  render("login-title", `Sign in to ${name}`);
  render("login-command", `mcp-sidecar login ${name}`);
  openDialog(dialog);
}

onSubmit(whoForm, async (isShown) => {
  const who = JSON.stringify(filledFields(whoForm));
  const { signInUrl } = await api("POST", `${serverPath(server)}/login`, who);
  if (!isShown() || who !== JSON.stringify(filledFields(whoForm))) return;
  render("login-status");
  render("login-link", h("a", { href: signInUrl, target: "_blank", rel: "noreferrer" }, "Open the sign-in page"));
  codeForm.hidden = false;
});

onSubmit(codeForm, async (isShown) => {
  const [name, code] = [server, fieldOf(codeForm, "code").value.trim()];
  await api("POST", `${serverPath(name)}/login/confirm`, { ...filledFields(whoForm), code });
  if (isShown()) dialog.close();
  toast(`Signed in to ${name}.`, "good");
});

/** @type {import("./feedback.js").Work} */
async function signOut(isShown) {
  const [name, who] = [server, filledFields(whoForm)];
  const tokens = who.user ? `The tokens of ${who.user}` : "The tokens that all callers share";
  if (!(await ask("Sign out", `of ${name}`, `${tokens} are forgotten, and their sessions end.`))) return;
  await api("POST", `${serverPath(name)}/logout`, who);
  if (isShown()) dialog.close();
  toast(`Signed out of ${name}.`, "good");
}

byId("logout").addEventListener("click", () => press(byId("logout"), signOut));
whoForm.addEventListener("input", withdrawLink);
