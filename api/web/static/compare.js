// The rows that differ between two sweeps or labels.

import { get } from "./api.js";
import { card, choice, html, note, prose, table, trait } from "./dom.js";
import { configWords, count, counted, micros } from "./format.js";
import { showWith } from "./state.js";
import { shapeColumns } from "./winners.js";

const SHOWN_CHANGES = 500;
const TIMES = "Each time is from its own sweep. `moetune diff --measure` times both sides together.";

export async function compareView({ query }, stored) {
  const sides = [
    ["", "choose…"],
    ...Object.keys((await get("v1/filters")).label).map((l) => [`label:${l}`, `label ${l}`]),
    ...stored.sweeps.map(({ id, label }) => [`sweep:${id}`, `sweep ${id} ${label ?? ""}`]),
  ];
  return html(
    "div",
    { "data-key": "compare" },
    html("h1", {}, "Compare"),
    html(
      "form",
      { class: "card fields", onchange: ({ currentTarget }) => showWith(currentTarget) },
      choice("Old", "old", sides, query.old ?? ""),
      choice("New", "new", sides, query.new ?? ""),
    ),
    query.old && query.new && (await changes(query)),
  );
}

async function changes(query) {
  let found;
  try {
    found = await get("v1/diff", query);
  } catch (error) {
    if (!error.status) throw error;
    return note(error.message, "bad");
  }
  if (!found.length) return note("No row differs.");
  const columns = [
    { title: "Change", cell: ({ change }) => trait(change) },
    ...shapeColumns,
    { title: "Old µs", kind: "number", cell: (row) => micros(row.old?.us) },
    { title: "New µs", kind: "number", cell: (row) => micros(row.new?.us) },
    { title: "Old", kind: "config", cell: (row) => marked(row.old, row.new) },
    { title: "New", kind: "config", cell: (row) => marked(row.new, row.old) },
  ];
  const verb = found.length === 1 ? "differs" : "differ";
  return card(
    "changes",
    html("h2", {}, `${counted(found.length, "row")} ${verb}`),
    table(columns, found.slice(0, SHOWN_CHANGES), "stacking"),
    found.length > SHOWN_CHANGES && note(`And ${count(found.length - SHOWN_CHANGES)} more.`),
    html("p", { class: "muted" }, prose(TIMES)),
  );
}

/** One side's config, with the words that the other side lacks in bold. */
function marked(own, other) {
  if (!own) return "–";
  const theirs = other ? configWords(other) : [];
  const word = (text) => [theirs.includes(text) ? text : html("b", {}, text), " "];
  return html("code", {}, configWords(own).map(word));
}
