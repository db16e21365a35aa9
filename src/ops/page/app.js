// The status page's entry point: signs in, polls the admin API, and hands what it says to the views.

import { listenForActions } from "./actions.js";
import { api, forgetToken, hasToken, keepToken, statusOf } from "./api.js";
import { callActions } from "./calls.js";
import { NONE_WAITING, confirmationActions, drawTitle, drawWaiting, fetchWaiting } from "./confirmations.js";
import { decisionActions } from "./decision.js";
import { byId, fieldOf, formById, h, render, steadily } from "./dom.js";
import { dismissToast, toastChecker, withdrawComplaint } from "./feedback.js";
import { messageOf } from "./format.js";
import { drawOutage, drawOverview, updateReadiness } from "./overview.js";
import { serverActions } from "./servers.js";
import { sessionActions } from "./sessions.js";
import { VIEWS, drawServerChoices, drawTab, openTab, showOpenTab, tabActions } from "./tabs.js";
import { toolActions } from "./tools.js";

const POLL_MS = 2000;
const TYPING_PAUSE_MS = 150;

const signInForm = formById("sign-in");
const tokenInput = fieldOf(signInForm, "token");
/** Updates overlap, and only the one that started last may draw. */
let latestUpdate = 0;
/** Whether the operator has done something whose effect is not drawn yet. Only then may rows move under the pointer. */
let isRedrawOwed = false;
let typingTimer = 0;

/** @param {"api-off" | "sign-in" | "dashboard"} view */
function show(view) {
  if (!byId(view).hidden) return;
  for (const id of ["api-off", "sign-in", "dashboard"]) byId(id).hidden = id !== view;
  byId("sign-out").hidden = view !== "dashboard";
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  if (view === "sign-in") tokenInput.focus();
}

/** @param {string} reason */
function signOut(reason) {
  latestUpdate += 1;
  forgetToken();
  for (const id of ["problems", "totals", "version", ...Object.keys(VIEWS)]) render(id);
  drawServerChoices([]);
  drawWaiting(NONE_WAITING);
  dismissToast();
  render("sign-in-error", reason);
  show("sign-in");
}

/** @param {unknown} error Why an update failed. */
function explain(error) {
  if (statusOf(error) === 404) {
    show("api-off");
  } else if (statusOf(error) === 401) {
    signOut(hasToken() ? "That is not the admin token." : "");
  } else if (hasToken()) {
    drawOutage(messageOf(error));
    show("dashboard");
  } else {
    signOut(messageOf(error));
  }
}

async function update({ isPoll = false } = {}) {
  const own = ++latestUpdate;
  isRedrawOwed ||= !isPoll;
  const checkToast = toastChecker();
  const tab = openTab();
  try {
    // These go one after the other, so that a wrong token is refused once.
    const status = await api("GET", "status");
    const [servers, waiting] = await Promise.all([api("GET", "servers"), fetchWaiting()]);
    // A tab that can't be fetched must not hide the overview, which may say why.
    const content = await Promise.resolve(VIEWS[tab](servers)).catch((error) => [
      h("p.empty.bad", {}, messageOf(error)),
    ]);
    if (own !== latestUpdate) return;
    const draw = () => {
      byId("held").hidden = true;
      drawOverview(status, servers, waiting);
      drawWaiting(waiting);
      drawServerChoices(servers);
      drawTab(tab, content);
    };
    if (isRedrawOwed) draw();
    else steadily(draw);
    isRedrawOwed = false;
    checkToast(servers, status);
    show("dashboard");
  } catch (error) {
    if (own === latestUpdate) explain(error);
  }
}

async function updateIfSignedIn() {
  if (!byId("dashboard").hidden) await update();
}

/** The title is all that shows of a tab in the background. */
async function updateTitleIfSignedIn() {
  if (byId("dashboard").hidden) return;
  const own = latestUpdate;
  const waiting = await fetchWaiting();
  if (own === latestUpdate) drawTitle(waiting);
}

async function poll() {
  if (document.hidden) await updateTitleIfSignedIn();
  else await Promise.all([updateReadiness(), byId("dashboard").hidden || update({ isPoll: true })]);
  setTimeout(poll, POLL_MS);
}

/** `--open` passes the token in the fragment, which must not stay in the address or the tab's history. */
function takeTokenFromAddress() {
  const token = location.hash.match(/^#token=(.*)/)?.[1];
  if (token === undefined) return;
  history.replaceState(null, "", location.pathname + location.search);
  try {
    keepToken(decodeURIComponent(token));
  } catch {
    // A stray percent sign shows that it was not encoded.
    keepToken(token);
  }
}

function followAddress() {
  takeTokenFromAddress();
  showOpenTab();
  // With no token yet, the refusal tells whether the API is on.
  update();
}

signInForm.addEventListener("submit", async (event) => {
  event.preventDefault();
  keepToken(tokenInput.value.trim());
  signInForm.reset();
  render("sign-in-error");
  await update();
  byId(`${openTab()}-title`).focus({ preventScroll: true });
});
for (const filters of document.querySelectorAll(".filters")) {
  filters.addEventListener("submit", (event) => event.preventDefault());
  filters.addEventListener("input", () => {
    clearTimeout(typingTimer);
    typingTimer = window.setTimeout(updateIfSignedIn, TYPING_PAUSE_MS);
  });
}
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.querySelector(".closes")?.addEventListener("click", () => dialog.close());
  dialog.addEventListener("input", () => withdrawComplaint(dialog));
  // A dialog may have changed something.
  dialog.addEventListener("close", updateIfSignedIn);
}
byId("sign-out").addEventListener("click", () => signOut(""));
window.addEventListener("hashchange", followAddress);
listenForActions(
  {
    ...serverActions,
    ...callActions,
    ...confirmationActions,
    ...decisionActions,
    ...toolActions,
    ...sessionActions,
    ...tabActions,
    dismissToast,
  },
  updateIfSignedIn,
);

followAddress();
poll();
