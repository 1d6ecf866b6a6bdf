// The rows that differ between two tables.

import { shapeColumns } from "./columns.js";
import { html, note, table, trait } from "./dom.js";
import { configWords, count, micros } from "./format.js";

const SHOWN_CHANGES = 500;
const ORDER = ["changed", "removed", "added"];

export function changeTable(changes) {
  const columns = [
    { title: "Change", cell: ({ change }) => trait(change, change) },
    ...shapeColumns,
    { title: "Old µs", kind: "number", cell: (row) => micros(row.old?.us) },
    { title: "New µs", kind: "number", cell: (row) => micros(row.new?.us) },
    { title: "Old", kind: "config", cell: (row) => marked(row.old, row.new) },
    { title: "New", kind: "config", cell: (row) => marked(row.new, row.old) },
  ];
  const sorted = changes.toSorted((a, b) => ORDER.indexOf(a.change) - ORDER.indexOf(b.change));
  return [
    table(columns, sorted.slice(0, SHOWN_CHANGES), "cards"),
    changes.length > SHOWN_CHANGES && note(`And ${count(changes.length - SHOWN_CHANGES)} more.`),
  ];
}

/** A release's counts, each as a badge. */
export function tally({ added, changed, dropped }) {
  const badges = Object.entries({ added, changed, dropped })
    .filter(([, number]) => number > 0)
    .map(([name, number]) => trait(`${count(number)} ${name}`, name));
  return badges.length ? badges : trait("no row changes");
}

/** One side's config, with the words that the other side lacks in bold. */
function marked(own, other) {
  if (!own) return "–";
  const theirs = configWords(other ?? own);
  const word = (text) => [theirs.includes(text) ? text : html("b", {}, text), " "];
  return html("code", {}, configWords(own).map(word));
}
