// How the page answers a click: a busy button, a question, or a toast.

import { statusOf } from "./api.js";
import { byId, dialogById, h, render } from "./dom.js";
import { messageOf } from "./format.js";

/** @import { Server, Status } from "./api.js" */
/** @typedef {(servers: Server[], status: Status) => boolean} Holds Whether what a toast says is still so. */

const TOAST_MS = 5000;
let toastTimer = 0;
/** @type {{holds: Holds, readBy: number} | null} */
let lasting = null;
/** @type {WeakMap<HTMLDialogElement, number>} */
const timesOpened = new WeakMap();

export function dismissToast() {
  lasting = null;
  clearTimeout(toastTimer);
  byId("toast").replaceChildren();
}

/**
 * Good news fades. Other news stays until it is dismissed, or no longer holds.
 * @param {string} text
 * @param {"good" | "warn" | "bad"} tone
 * @param {Holds} holds
 */
export function toast(text, tone, holds = () => true) {
  dismissToast();
  const dismiss = tone !== "good" && h("button.quiet", { "data-action": "dismissToast" }, "Dismiss");
  byId("toast").append(h(`div.note.${tone}`, {}, h("span", {}, text), dismiss));
  if (tone === "good") toastTimer = window.setTimeout(dismissToast, TOAST_MS);
  else lasting = { holds, readBy: performance.now() + TOAST_MS };
}

/**
 * Returns what dismisses the present toast if it no longer holds, once there has been time to read it. Call this
 * before fetching the state, as older state says nothing of the toast.
 * @returns {(...state: Parameters<Holds>) => void}
 */
export function toastChecker() {
  const checked = lasting;
  return (...state) => {
    if (checked && checked === lasting && performance.now() > checked.readBy && !checked.holds(...state)) {
      dismissToast();
    }
  };
}

/**
 * Opens a dialog on a new subject. What it was doing for the last one must not hold this one up.
 * @param {HTMLDialogElement} dialog
 */
export function openDialog(dialog) {
  timesOpened.set(dialog, (timesOpened.get(dialog) ?? 0) + 1);
  for (const control of dialog.querySelectorAll("[aria-disabled]")) control.ariaDisabled = null;
  dialog.showModal();
}

/** A dialog whose content arrives late must not replace or cover one that has been opened meanwhile. */
export const isAnyDialogOpen = () => document.querySelector("dialog[open]") !== null;

/** @param {Parameters<typeof ask>} wording */
export function reword(...[verb, subject, consequence]) {
  render("question-title", `${verb} ${subject}?`);
  render("question-text", consequence);
  render("yes", verb);
}

/**
 * @param {string} verb
 * @param {string} subject
 * @param {string} consequence
 * @returns {Promise<boolean>}
 */
export function ask(verb, subject, consequence) {
  const question = dialogById("question");
  reword(verb, subject, consequence);
  question.returnValue = "";
  question.showModal();
  return new Promise((resolve) => (question.onclose = () => resolve(question.returnValue === "yes")));
}

/**
 * Takes away what a dialog said was wrong, once the operator changes something or tries again.
 * @param {HTMLDialogElement | null} dialog
 */
export const withdrawComplaint = (dialog) => dialog?.querySelector(".complaint")?.remove();

/**
 * A button's work. `isShown` tells whether its dialog is still open on the same subject, and so may be touched.
 * @typedef {(isShown: () => boolean) => Promise<void>} Work
 */

/**
 * Runs a button's work, once at a time. The button isn't `disabled` meanwhile, since that would drop the focus.
 * @param {HTMLElement} control
 * @param {Work} work
 */
export async function press(control, work) {
  if (control.ariaDisabled) return;
  const dialog = control.closest("dialog");
  const title = dialog?.querySelector("h2")?.textContent;
  const opening = dialog && timesOpened.get(dialog);
  const isReopened = () => dialog !== null && timesOpened.get(dialog) !== opening;
  const isShown = () => Boolean(dialog?.open) && !isReopened();
  withdrawComplaint(dialog);
  control.ariaDisabled = "true";
  try {
    await work(isShown);
  } catch (error) {
    // A toast would lie behind an open dialog, so a failure goes to the dialog's own status.
    const status = isShown() && dialog?.querySelector("[role=status]");
    if (status) {
      render(status.id, h("p.note.bad.complaint", {}, messageOf(error)));
      status.scrollIntoView({ block: "nearest" });
    } else if (title) {
      toast(`${title}: ${messageOf(error)}`, "bad");
    } else {
      // Any later answer shows that the proxy is back, and says whether its store is.
      const isOutage = statusOf(error) === 0 || statusOf(error) === 503;
      toast(messageOf(error), "bad", (_servers, { storeError }) => !isOutage || storeError !== null);
    }
  } finally {
    if (!isReopened()) control.ariaDisabled = null;
  }
}

/**
 * Makes a form's submit button run this work.
 * @param {HTMLFormElement} form
 * @param {Work} work
 */
export function onSubmit(form, work) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    press(event.submitter ?? form, work);
  });
}
