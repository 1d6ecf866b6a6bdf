// The controls that change what labels serve. Each one goes through the review dialog.
// A `source` is a sweep or an import, spelled `sweep:3` or `import:1`.

import { post, remove } from "./api.js";
import { html } from "./dom.js";
import { capital, counted, layerTitle, shapeColumnsOf } from "./format.js";
import { review } from "./review.js";

export const sourceName = (source) => source.replace(":", " ");

const idOf = (source) => (source.startsWith("sweep:") ? Number(source.slice(6)) : source);

const released = ({ label, release, rows }) =>
  release
    ? `${label} is at release ${release}, with ${counted(rows, "row")}.`
    : `${label} did not change.`;

const opener = (text, kind, open) =>
  html("button", { type: "button", class: kind, "data-key": text, onclick: open }, text);

/** A change to one label. The server refuses it if the label has moved since the preview. */
const labelChange = (path, body) => ({
  preview: async (options) => ({
    outcomes: [await post(path, { ...body, ...options, dry_run: true })],
  }),
  commit: async (fields, headers, [{ previous }]) =>
    released(await post(path, { ...body, ...fields, expect: previous }, headers)),
});

/** The reviewed label that changed last, of those with rows of the same backend as `source`. */
function likelyLabel(source, { labels, sweeps, imports }) {
  const backends = new Map([
    ...sweeps.map(({ id, backend }) => [`sweep:${id}`, backend]),
    ...imports.map(({ id, backend }) => [`import:${id}`, backend]),
  ]);
  const isAlike = (other) => backends.get(other) === backends.get(source);
  const alike = labels.filter((each) => each.reviewed && Object.keys(each.sources).some(isAlike));
  return newestFirst(alike)[0]?.label;
}

export function newestFirst(labels) {
  const changedAt = (label) => Date.parse(label.last_change.created_at);
  return labels.toSorted((a, b) => changedAt(b) - changedAt(a));
}

export function promoteForm(source, stored) {
  const onsubmit = (event) => {
    event.preventDefault();
    const to = event.currentTarget.elements.to.value.trim();
    review({
      title: `Promote ${sourceName(source)} to ${to}`,
      verb: "Promote",
      options: { replace: "Drop the label's other rows" },
      ...labelChange("v1/promote", { ids: [idOf(source)], to }),
    });
  };
  const value = likelyLabel(source, stored);
  const field = { name: "to", list: "label-names", "aria-label": "To label", placeholder: "label" };
  return html(
    "form",
    { class: "promote", autocomplete: "off", onsubmit },
    html("input", { ...field, required: true, pattern: ".*\\S.*", value }),
    html("button", {}, "Promote…"),
  );
}

/** With no `release`, it undoes the label's latest promotion. */
export const rollbackButton = (label, release) =>
  opener(release ? "Go back to this…" : "Roll back…", release && "link", () =>
    review({
      title: release ? `Take ${label} back to release ${release}` : `Roll ${label} back`,
      verb: "Roll back",
      ...labelChange("v1/rollback", { label, to: release }),
    }),
  );

export function deleteButton({ label, rows }) {
  const remark = `A deployment that pulls ${label} will no longer get its ${counted(rows, "row")}.`;
  return opener("Delete…", null, () =>
    review({
      title: `Delete the label ${label}`,
      verb: "Delete",
      preview: async () => ({ outcomes: [], remark }),
      async commit({ note }, headers) {
        await remove("v1/labels", { label, note }, headers);
        return `${label} is deleted.`;
      },
    }),
  );
}

/** Withdraws what `body` names, or restores it if it `isWithdrawn`. */
function withdrawal(subject, body, isWithdrawn, kind) {
  const [verb, done] = isWithdrawn ? ["restore", "restored"] : ["withdraw", "withdrawn"];
  const path = `v1/${verb}`;
  return opener(`${capital(verb)}…`, kind, () =>
    review({
      title: `${capital(verb)} ${subject}`,
      verb: capital(verb),
      async preview() {
        const { rows, labels } = await post(path, { ...body, dry_run: true });
        const effect = labels.length ? "" : " No label changes.";
        return { outcomes: labels, remark: `${counted(rows, "row")} will be ${done}.${effect}` };
      },
      async commit(fields, headers) {
        const { rows, labels } = await post(path, { ...body, ...fields }, headers);
        return [`${capital(done)}: ${counted(rows, "row")}.`, ...labels.map(released)].join(" ");
      },
    }),
  );
}

export const withdrawButton = (source, isWithdrawn, kind) =>
  withdrawal(sourceName(source), { id: idOf(source) }, isWithdrawn, kind);

/** Takes one winner out of service, or puts it back. */
export function rowButton(winner) {
  if (!winner.sweep && !winner.import_id) return null;
  const source = winner.sweep ? `sweep:${winner.sweep}` : `import:${winner.import_id}`;
  const row = `${layerTitle(winner)}, at ${counted(winner.token, "token")}`;
  // An import may hold one shape for several cards.
  const card = winner.sweep ? {} : { device: winner.device || undefined, cu_num: winner.cu_num };
  const body = { id: idOf(source), shape: { ...shapeColumnsOf(winner), ...card } };
  return withdrawal(`${sourceName(source)}'s row for ${row}`, body, winner.withdrawn, "link");
}
