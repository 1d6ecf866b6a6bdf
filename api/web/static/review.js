// The dialog that shows what a change would do to labels, and makes it only once it is confirmed.

import { NoAnswer } from "./api.js";
import { changeTable, tally } from "./changes.js";
import { html, note, update } from "./dom.js";
import { counted } from "./format.js";
import { announce } from "./state.js";
import { inPageWords } from "./wording.js";

const USER = "moetune user";
const NO_OVERRIDE = "Promote it to another label, or drop this label's other rows.";
const UNSURE = "The change may have been made. What is shown below is what is left to do.";

/**
 * `preview(options)` resolves to `{outcomes, remark}`, with an outcome for each label touched.
 * `commit(fields, headers, outcomes)` makes the change, and resolves to a sentence about it.
 * `options` has the title of each checkbox that changes the preview, by its name.
 */
export function review({ title, verb, preview, commit, options = {} }) {
  const dialog = document.getElementById("review");
  const form = reviewForm(title, verb, options, () => dialog.close());
  const { force, confirm, user } = form.elements;
  const [shown, failure] = [".preview", ".failure"].map((part) => form.querySelector(part));
  const chosen = () =>
    Object.fromEntries(Object.keys(options).map((name) => [name, form.elements[name].checked]));
  // Null while no preview is shown, and so nothing may be confirmed.
  let outcomes = null;
  let newestLook = 0;

  function allow() {
    const refused = outcomes?.filter((outcome) => outcome.refusals.length) ?? [];
    force.parentElement.hidden = !refused.length || !refused.every((each) => each.can_force);
    confirm.disabled = !outcomes || (refused.length > 0 && !force.checked);
  }

  async function look() {
    const turn = ++newestLook;
    outcomes = null;
    force.checked = false;
    allow();
    const found = await preview(chosen()).catch((error) => ({ error }));
    if (turn !== newestLook) return;
    outcomes = found.outcomes ?? null;
    update(shown, found.error ? refusal(found.error.message) : previewOf(found));
    allow();
  }

  form.onchange = ({ target }) => (target.name in options ? look() : allow());
  confirm.onclick = async () => {
    const previewed = outcomes;
    const fields = { ...chosen(), note: form.elements.note.value.trim() };
    if (force.checked) fields.force = true;
    const name = user.value.trim().toWellFormed();
    const headers = name ? { "Moetune-User": encodeURIComponent(name) } : {};
    localStorage.setItem(USER, name);
    outcomes = null;
    allow();
    try {
      announce(await commit(fields, headers, previewed));
      if (form.isConnected) dialog.close();
    } catch (error) {
      const text = error instanceof NoAnswer ? `${error.message} ${UNSURE}` : error.message;
      if (!dialog.open || !form.isConnected) return announce(inPageWords(text), "bad");
      update(failure, refusal(text));
      look();
    }
  };
  dialog.replaceChildren(form);
  dialog.showModal();
  look();
}

const refusal = (text) => note(inPageWords(text), "bad");

function reviewForm(title, verb, options, close) {
  const box = (name, text) => html("label", {}, html("input", { type: "checkbox", name }), text);
  const field = (text, attributes) => html("label", {}, text, html("input", attributes));
  return html(
    "form",
    { autocomplete: "off" },
    html("h2", {}, title),
    html("div", { class: "failure", role: "alert" }),
    html("div", { class: "preview" }, note("Working out what would change…")),
    html(
      "div",
      { class: "checks" },
      Object.entries(options).map(([name, text]) => box(name, text)),
      box("force", "Override: I have read why this is refused"),
    ),
    html(
      "footer",
      {},
      field("Why", { name: "note", placeholder: "kept in the history", autofocus: "" }),
      field("Your name", { name: "user", value: localStorage.getItem(USER) }),
      html("button", { type: "button", onclick: close }, "Close"),
      // It submits nothing, so that a second Enter cannot confirm a change that nobody has read.
      html("button", { type: "button", name: "confirm", class: "primary" }, verb),
    ),
  );
}

const previewOf = ({ outcomes, remark }) => [remark && note(remark), outcomes.map(labelSection)];

function labelSection(outcome) {
  const { label, previous, rows, refusals, warnings, changes } = outcome;
  const from = previous ? `now at release ${previous}` : "a new label";
  const emptied = `${label} will have no rows, so its table will mean the engine's own choice.`;
  return html(
    "section",
    {},
    html(
      "p",
      { class: "outcome" },
      html("b", {}, label),
      `, ${from}, will have ${counted(rows, "row")} `,
      tally(outcome),
    ),
    refusals.map((text) => refusal(`Refused: ${text}`)),
    refusals.length > 0 && !outcome.can_force && note(NO_OVERRIDE),
    rows === 0 && outcome.dropped > 0 && note(emptied, "warning"),
    warnings.map((text) => note(inPageWords(text), "warning")),
    changes.length > 0 && changeTable(changes),
  );
}
