// Winners of any origin as a table, and the filters that choose among them.

import { get } from "./api.js";
import { gainColumn, shapeColumns } from "./columns.js";
import { card, choice, html, note, table, trait } from "./dom.js";
import * as format from "./format.js";
import { rowButton } from "./releases.js";

const SHOWN_WINNERS = 200;
const FILTERS = {
  backend: "Backend",
  device: "Device",
  cu_num: "CUs or SMs",
  software: "Software",
  label: "Label",
};

/** `choices` are the server's, for each filter. One from the address is offered even if gone. */
export const filterFields = (choices, query) =>
  Object.entries(FILTERS).map(([name, title]) => {
    const known = name === "label" ? Object.keys(choices.label) : choices[name];
    const values = new Set([...known.map(String), query[name]].filter(Boolean));
    return choice(title, name, [["", "any"], ...values], query[name] ?? "");
  });

function origin(winner, imports) {
  if (winner.sweep) return html("a", { href: `#sweep/${winner.sweep}` }, `sweep ${winner.sweep}`);
  return imports.find((each) => each.id === winner.import_id)?.name.split("/").pop();
}

export function winnerTable(winners, stored) {
  const from = (winner) => [origin(winner, stored.imports), " ", trait(winner.backend)];
  const columns = [
    ...shapeColumns,
    { title: "µs", kind: "number", cell: (winner) => format.micros(winner.us) },
    gainColumn("Gain", (winner) => winner),
    { title: "From", kind: "name", cell: from },
    { title: "Config", kind: "config", cell: (winner) => html("code", {}, format.config(winner)) },
    { title: "", kind: "tools", cell: rowButton },
  ];
  return table(columns, winners, "cards");
}

/** The rows that serve under some filters, or nothing if there are none. */
export async function servingCard(filters, stored) {
  const { winners, more } = await get("v1/winners", { ...filters, limit: SHOWN_WINNERS });
  return (
    winners.length > 0 &&
    card(
      "serving",
      html("h2", {}, "What serves now"),
      winnerTable(winners, stored),
      more && note("Only the newest are shown. A download has them all; Look up finds any one."),
    )
  );
}
