// Runs the action that a button names. Buttons are redrawn at each poll, so they carry names and not listeners.

import { press, toast } from "./feedback.js";

/**
 * What each `data-action` does with its button's `data-subject`. An action may return good news to announce.
 * @typedef {Record<string, (subject: string) => string | void | Promise<string | void>>} Actions
 */

/**
 * The first click of a double click may put Enable where Disable was, or an unread change under Approve, so the
 * second is dropped. Only turning pages is worth doing twice.
 * @param {MouseEvent} event
 */
function dropRepeatedClick(event) {
  const button = event.target instanceof Element && event.target.closest("button");
  if (event.detail < 2 || !button || button.closest(".pager")) return;
  event.preventDefault();
  event.stopPropagation();
}

/**
 * @param {Actions} actions
 * @param {() => Promise<void>} update Redraws the page after an action.
 */
export function listenForActions(actions, update) {
  document.addEventListener("click", dropRepeatedClick, { capture: true });
  document.addEventListener("click", ({ target }) => {
    if (!(target instanceof HTMLElement && target.dataset.action)) return;
    const action = actions[target.dataset.action];
    press(target, async () => {
      const news = await action(target.dataset.subject ?? "");
      await update();
      if (news) toast(news, "good");
    });
  });
}
