// What serves now under some filters: its files, its rows, and the imports behind it.

import { get, upload } from "./api.js";
import { card, html, link, table, trait } from "./dom.js";
import { downloads } from "./downloads.js";
import { count, counted, moment } from "./format.js";
import { promoteForm, withdrawButton } from "./releases.js";
import { action, showWith } from "./state.js";
import { filterFields, servingCard } from "./winners.js";

export async function tablesView({ query }, stored) {
  const tag = [query.label, query.device, query.cu_num].filter(Boolean).join("-");
  const [choices, rows, files] = await Promise.all([
    get("v1/filters"),
    servingCard(query, stored),
    downloads(query, tag, stored),
  ]);
  const label = stored.labels.find((each) => each.label === query.label);
  const about = label
    ? [link("label", { name: label.label }, label.label), ` serves release ${label.release}.`]
    : "With no label, each key's newest measured winner serves, or else its newest import.";
  const onchange = ({ currentTarget }) => showWith(currentTarget);
  return html(
    "div",
    { "data-key": "tables" },
    html("h1", {}, "All tables"),
    html("p", { class: "muted" }, about),
    html("form", { class: "card fields", onchange }, filterFields(choices, query)),
    files,
    importsCard(stored),
    rows,
  );
}

function importsCard(stored) {
  const file = ({ name, withdrawn, withdrawn_rows: rows }) => [
    `${name} `,
    (withdrawn || rows > 0) &&
      trait(withdrawn ? "withdrawn" : `${counted(rows, "row")} withdrawn`, "withdrawn"),
  ];
  const tools = ({ id, withdrawn, withdrawn_rows: rows }) => [
    link("compare", { new: `import:${id}` }, "Compare"),
    (withdrawn || rows > 0) && withdrawButton(`import:${id}`, true, "link"),
    !withdrawn && [
      withdrawButton(`import:${id}`, false, "link"),
      promoteForm(`import:${id}`, stored),
    ],
  ];
  const columns = [
    { title: "Id", kind: "number", cell: (each) => each.id },
    { title: "File", kind: "wide", cell: file },
    { title: "Rows", kind: "number", cell: (each) => count(each.rows) },
    { title: "Imported", cell: (each) => moment(each.created_at) },
    { title: "", kind: "tools", cell: tools },
  ];
  const onchange = action("Import", async (field) => {
    const read = await upload(field, (name) => `v1/imports?${new URLSearchParams({ name })}`);
    const skipped = read.skipped.map((row) => `skipped: ${row.detail}`);
    return [read.summary, ...skipped, ...read.warnings].join("\n");
  });
  return card(
    "imports",
    html("h2", {}, "Imports"),
    stored.imports.length > 0 && table(columns, stored.imports, "cards"),
    html("label", {}, "Import a tuned table or a bundle", html("input", { type: "file", onchange })),
  );
}
