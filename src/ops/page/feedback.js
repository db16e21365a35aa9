// How the page answers a click: a busy button, a question, or a toast.

import { byId, dialogById, h, render } from "./dom.js";
import { messageOf } from "./format.js";

const TOAST_MS = 5000;
let toastTimer = 0;

export const dismissToast = () => byId("toast").replaceChildren();

/**
 * @param {string} text
 * @param {"good" | "warn" | "bad"} tone
 * @param {boolean} fades Unless told otherwise, good news fades and other news stays until it is dismissed.
 */
export function toast(text, tone, fades = tone === "good") {
  const dismiss = !fades && h("button.quiet", { "data-action": "dismissToast" }, "Dismiss");
  byId("toast").replaceChildren(h(`div.note.${tone}`, {}, h("span", {}, text), dismiss));
  clearTimeout(toastTimer);
  if (fades) toastTimer = window.setTimeout(dismissToast, TOAST_MS);
}

/**
 * @param {string} verb
 * @param {string} subject
 * @param {string} consequence
 * @returns {Promise<boolean>}
 */
export function ask(verb, subject, consequence) {
  const question = dialogById("question");
  render("question-title", `${verb} ${subject}?`);
  render("question-text", consequence);
  render("yes", verb);
  question.returnValue = "";
  question.showModal();
  return new Promise((resolve) => (question.onclose = () => resolve(question.returnValue === "yes")));
}

/**
 * Runs a button's work, once at a time. The button isn't `disabled` meanwhile, since that would drop the focus.
 * @param {HTMLElement} control
 * @param {() => Promise<void>} work
 */
export async function press(control, work) {
  if (control.ariaDisabled) return;
  // A toast would lie behind an open dialog, so a failure goes to the dialog's own status.
  const dialog = control.closest("dialog");
  const status = dialog?.querySelector("[role=status]");
  control.ariaDisabled = "true";
  try {
    await work();
  } catch (error) {
    if (dialog?.open && status) {
      render(status.id, h("p.note.bad", {}, messageOf(error)));
      status.scrollIntoView({ block: "nearest" });
    } else {
      toast(messageOf(error), "bad");
    }
  } finally {
    control.ariaDisabled = null;
  }
}

/**
 * Makes a form's submit button run this work.
 * @param {HTMLFormElement} form
 * @param {() => Promise<void>} work
 */
export function onSubmit(form, work) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    press(event.submitter ?? form, work);
  });
}
