// What the views share: the address, and the outcome of the user's last action.

import { NoAnswer } from "./api.js";

/** `#name/ID?a=1` as `{name, id, query}`. */
export function place() {
  const [, name, id, search] = location.hash.match(/^#?([^/?]*)\/?([^?]*)\??(.*)$/s);
  return { name, id, query: Object.fromEntries(new URLSearchParams(search)) };
}

/** A form's filled fields become the query of the view that is shown. */
export function showWith(form) {
  const filled = [...new FormData(form)].filter(([, value]) => value.trim());
  location.hash = `#${place().name}?${new URLSearchParams(filled)}`;
}

/** `changes` counts what the user has changed, so that the view is drawn again for each. */
export const shared = { changes: 0, outcome: null };

export function redraw() {
  shared.changes++;
  dispatchEvent(new Event("redraw"));
}

/** Says how the user's last action went, above whichever view is shown. */
export function announce(text, kind = "") {
  shared.outcome = text ? { text, kind } : null;
  redraw();
}

/** A handler that runs `work` once at a time. Its error, or the text it returns, is shown. */
export function action(name, work) {
  return async (event) => {
    event.preventDefault();
    const control = event.currentTarget;
    if (control.isBusy) return;
    control.isBusy = true;
    try {
      announce(await work(control));
    } catch (error) {
      const isLost = error instanceof NoAnswer;
      const text = isLost ? `“${name}” got no answer.` : error.message;
      shared.outcome = { text, kind: "bad", lost: isLost && name };
      redraw();
    }
    control.isBusy = false;
  };
}

/** Called when a poll is answered, so that no error about a silent server outlives its silence. */
export function serverIsBack() {
  if (!shared.outcome?.lost) return;
  const text = `The server answers again, but “${shared.outcome.lost}” was probably lost.`;
  shared.outcome = { text: `${text} Repeat it if it has not taken effect.`, kind: "warning" };
}
