// Winners of any origin as a table, and the filters that choose among them.

import { choice, html, table, trait } from "./dom.js";
import * as format from "./format.js";

const FILTERS = { backend: "Backend", device: "Device", software: "Software", label: "Label" };

/** `choices` are the server's, for each filter. One from the address is offered even if gone. */
export const filterFields = (choices, query) =>
  Object.entries(FILTERS).map(([name, title]) => {
    const known = name === "label" ? Object.keys(choices.label) : choices[name];
    const values = new Set([...known, query[name]].filter(Boolean));
    return choice(title, name, [["", "any"], ...values], query[name] ?? "");
  });

export const shapeColumns = [
  {
    title: "Layer",
    cell: (row) => [format.layerTitle(row), " ", format.layerTraits(row).map((t) => trait(t))],
  },
  { title: "Tokens", kind: "number", cell: (row) => format.count(row.token) },
  { title: "Device", cell: format.deviceOf },
];

function origin(winner, imports) {
  if (winner.sweep) return html("a", { href: `#sweep/${winner.sweep}` }, `sweep ${winner.sweep}`);
  return imports.find((each) => each.id === winner.import_id)?.name.split("/").pop();
}

export function winnerTable(winners, stored) {
  const columns = [
    ...shapeColumns,
    { title: "µs", kind: "number", cell: (winner) => format.micros(winner.us) },
    { title: "Gain", kind: "number gain", cell: (winner) => format.times(format.gainOf(winner)) },
    { title: "From", cell: (winner) => [origin(winner, stored.imports), " ", trait(winner.backend)] },
    { title: "Config", kind: "config", cell: (winner) => html("code", {}, format.config(winner)) },
  ];
  return table(columns, winners, "stacking");
}
