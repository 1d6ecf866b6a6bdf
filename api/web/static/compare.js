// Compares two sweeps, imports, labels or releases.

import { get, NoAnswer } from "./api.js";
import { changeTable } from "./changes.js";
import { card, choice, html, note, prose } from "./dom.js";
import { counted } from "./format.js";
import { newestFirst, sourceName } from "./releases.js";
import { showWith } from "./state.js";

const TIMES = "Each time is from its own sweep. `moetune diff --measure` times both sides together.";
const KEPT = "A promotion keeps the rows that are marked as removed, unless it is told to drop them.";
// Of the labels, and of the earlier sweeps.
const MOST_TRIED_SIDES = 5;

export async function compareView({ query }, stored) {
  const old = query.old ?? (await predecessor(query.new, stored));
  const sides = new Map([
    ...stored.labels.map(({ label }) => [`label:${label}`, `label ${label}`]),
    ...stored.sweeps.map(({ id, label }) => [`sweep:${id}`, `sweep ${id} ${label ?? ""}`]),
    ...stored.imports.map(({ id, name }) => [`import:${id}`, `import ${id} ${name}`]),
  ]);
  for (const side of [old, query.new]) {
    if (side && !sides.has(side)) sides.set(side, sourceName(side));
  }
  const field = (title, name, side) =>
    choice(title, name, side ? [...sides] : [["", "choose…"], ...sides], side ?? "");
  const onchange = ({ currentTarget }) => showWith(currentTarget);
  return html(
    "div",
    { "data-key": "compare" },
    html("h1", {}, "Compare"),
    html(
      "form",
      { class: "card fields", onchange, "data-key": query.old ? "given" : old },
      field("Old", "old", old),
      field("New", "new", query.new),
    ),
    old && query.new && (await changes({ ...query, old })),
  );
}

/** What a sweep or an import would replace: a label with some of its keys, or an earlier sweep. */
async function predecessor(side, { sweeps, imports, labels }) {
  const sweep = sweeps.find(({ id }) => side === `sweep:${id}`);
  const rows = sweep?.done_shapes ?? imports.find(({ id }) => side === `import:${id}`)?.rows;
  if (!rows) return null;
  const isAlike = (other) => other.backend === sweep.backend && other.device === sweep.device;
  const earlier = sweeps.filter((s) => s.id < sweep?.id && s.status === "done" && isAlike(s));
  // A label that it has just changed is compared as it was before.
  const asBefore = ({ label, release, sources, last_change: last }) =>
    side in sources && [`sweep:${last.sweep_id}`, `import:${last.import_id}`].includes(side)
      ? release > 1 && `label:${label}@${release - 1}`
      : `label:${label}`;
  const rank = ({ label, reviewed }) => (label === sweep?.label ? 0 : reviewed ? 1 : 2);
  const ranked = newestFirst(labels).sort((a, b) => rank(a) - rank(b)).map(asBefore);
  for (const old of [
    ...ranked.filter(Boolean).slice(0, MOST_TRIED_SIDES),
    ...earlier.slice(0, MOST_TRIED_SIDES).map(({ id }) => `sweep:${id}`),
  ]) {
    const found = await diff({ old, new: side });
    const added = found.changes?.filter(({ change }) => change === "added");
    if (added?.length < rows) return old;
  }
  return null;
}

/** `{changes}`, or the server's `{refusal}`. */
async function diff(query) {
  try {
    return { changes: await get("v1/diff", query) };
  } catch (error) {
    if (error instanceof NoAnswer) throw error;
    return { refusal: error.message };
  }
}

async function changes(query) {
  const { changes: found, refusal } = await diff(query);
  if (refusal) return note(refusal, "bad");
  if (!found.length) return note("No row differs.");
  const isPromotable = query.old.startsWith("label:") && !query.new.startsWith("label:");
  const verb = found.length === 1 ? "differs" : "differ";
  return card(
    "changes",
    html("h2", {}, `${counted(found.length, "row")} ${verb}`),
    isPromotable && found.some(({ change }) => change === "removed") && note(KEPT),
    changeTable(found),
    html("p", { class: "muted" }, prose(TIMES)),
  );
}
