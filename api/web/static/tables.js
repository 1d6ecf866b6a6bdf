// What serves now under some filters: its files, its rows, and the imports behind it.

import { get, upload } from "./api.js";
import { card, html, note, table } from "./dom.js";
import { downloads } from "./downloads.js";
import { count, moment } from "./format.js";
import { action, showWith, verbButton } from "./state.js";
import { filterFields, winnerTable } from "./winners.js";

const SHOWN_WINNERS = 200;
const SHOWN_EVENTS = 20;

export async function tablesView({ query }, stored) {
  const tag = [query.label, query.device].filter(Boolean).join("-");
  const [choices, { winners, more }, files] = await Promise.all([
    get("v1/filters"),
    get("v1/winners", { ...query, limit: SHOWN_WINNERS }),
    downloads(query, tag, stored),
  ]);
  const sweeps = choices.label[query.label];
  const about = sweeps?.length
    ? `${query.label} serves sweep ${sweeps.join(" over sweep ")}.`
    : "For each key, the newest measured winner serves, or else the newest import.";
  const onchange = ({ currentTarget }) => showWith(currentTarget);
  return html(
    "div",
    { "data-key": "tables" },
    html("h1", {}, "All tables"),
    html("p", { class: "muted" }, about),
    html("form", { class: "card fields", onchange }, filterFields(choices, query)),
    files,
    importsCard(stored.imports),
    winners.length > 0 &&
      card(
        "serving",
        html("h2", {}, "What serves now"),
        winnerTable(winners, stored),
        more && note("Only the newest are shown. A download has them all; Look up finds any one."),
      ),
    stored.history.length > 0 && historyCard(stored.history),
  );
}

function importsCard(imports) {
  const toggle = ({ id, withdrawn }) =>
    verbButton(`imports/${id}`, withdrawn ? "restore" : "withdraw");
  const columns = [
    { title: "Id", kind: "number", cell: (each) => each.id },
    { title: "File", cell: (each) => each.name },
    { title: "Rows", kind: "number", cell: (each) => count(each.rows) },
    { title: "Imported", cell: (each) => moment(each.created_at) },
    { title: "State", cell: (each) => (each.withdrawn ? "withdrawn" : "serves") },
    { title: "", kind: "number", cell: toggle },
  ];
  const onchange = action(async (field) => {
    const stored = await upload(field, (name) => `v1/imports?${new URLSearchParams({ name })}`);
    const skipped = stored.skipped.map((row) => `skipped: ${row.detail}`);
    return [stored.summary, ...skipped, ...stored.warnings].join("\n");
  });
  return card(
    "imports",
    html("h2", {}, "Imports"),
    imports.length > 0 && table(columns, imports),
    html("label", {}, "Import a tuned table or a bundle", html("input", { type: "file", onchange })),
  );
}

function historyCard(events) {
  const what = ({ action: verb, sweep_id: sweep, import_id: table, label }) =>
    `${verb} ${sweep ? `sweep ${sweep}` : `import ${table}`}${label ? ` to ${label}` : ""}`;
  const columns = [
    { title: "When", cell: (event) => moment(event.created_at) },
    { title: "What", cell: what },
  ];
  const newest = events.slice(-SHOWN_EVENTS).reverse();
  return card("history", html("h2", {}, "Promotions and withdrawals"), table(columns, newest));
}
