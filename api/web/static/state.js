// What the views share: the address, and the outcome of the user's last action.

import { post } from "./api.js";
import { html } from "./dom.js";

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

/** A handler that runs `work` once at a time. Its error, or the text it returns, is shown. */
export function action(work) {
  return async (event) => {
    event.preventDefault();
    const control = event.currentTarget;
    if (control.isBusy) return;
    control.isBusy = true;
    try {
      const text = await work(control);
      shared.outcome = text ? { text, kind: "" } : null;
    } catch (error) {
      shared.outcome = { text: error.message, kind: "bad" };
    }
    control.isBusy = false;
    redraw();
  };
}

/** A button that asks the server to do `verb` to a `subject`, such as `sweeps/1`. */
export function verbButton(subject, verb) {
  const onclick = action(async () => void (await post(`v1/${subject}/${verb}`)));
  return html("button", { class: "verb", "data-key": `${verb} ${subject}`, onclick }, verb);
}
