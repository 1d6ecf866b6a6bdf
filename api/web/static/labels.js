// The labels, and each one's release, files, history and rows.

import { get } from "./api.js";
import { tally } from "./changes.js";
import { card, figure, html, link, note, prose, table, trait } from "./dom.js";
import { downloads } from "./downloads.js";
import { capital, count, moment } from "./format.js";
import { deleteButton, newestFirst, rollbackButton, sourceName } from "./releases.js";
import { servingCard } from "./winners.js";

const SHOWN_LABELS = 200;
const SHOWN_RELEASES = 100;
const ABOUT =
  "A label points to a release: a numbered, frozen set of rows. " +
  "Deployments pull its table with `?label=NAME`.";

const labelLink = (name) => link("label", { name }, name);

const policy = ({ reviewed }) => (reviewed ? trait("reviewed", "won") : trait("follows sweeps"));

export function labelsView(_, { labels, history }) {
  const columns = [
    { title: "Label", kind: "wide", cell: (each) => [labelLink(each.label), " ", policy(each)] },
    { title: "Release", kind: "number", cell: (each) => each.release },
    { title: "Rows", kind: "number", cell: (each) => count(each.rows) },
    { title: "From", kind: "name", cell: sources },
    { title: "Last change", kind: "wide", cell: ({ last_change: last }) => cause(last) },
    { title: "When", cell: ({ last_change: last }) => signature(last) },
  ];
  const labelColumn = { title: "Label", cell: ({ label }) => (label ? labelLink(label) : "–") };
  return html(
    "div",
    { "data-key": "labels" },
    html("h1", {}, "Labels"),
    html("p", { class: "muted" }, prose(ABOUT)),
    labels.length
      ? card(
          "labels",
          table(columns, newestFirst(labels).slice(0, SHOWN_LABELS), "cards"),
          labels.length > SHOWN_LABELS && note(prose("`moetune labels` lists the older ones.")),
        )
      : note("There is no label yet. Promote a sweep or an import to make one."),
    history.length > 0 && historyCard("Latest changes", history, [labelColumn], []),
  );
}

export async function labelView({ query: { name = "" } }, stored) {
  const label = stored.labels.find((each) => each.label === name);
  const events = await get("v1/history", { label: name, limit: SHOWN_RELEASES });
  const tools = ({ release }) => [
    label && release > 1 && changesLink(name, release),
    label && release > 0 && release < label.release && rollbackButton(name, release),
  ];
  const toolColumn = { title: "", kind: "tools", cell: tools };
  const history = events.length > 0 && historyCard("History", events, [], [toolColumn]);
  if (!label && !history) return note(`There is no label ${name}.`, "bad");
  if (!label) {
    const heading = html("h1", {}, name, " ", trait("deleted", "withdrawn"));
    return [heading, html("div", { class: "actions" }, rollbackButton(name)), history];
  }

  const filters = { label: name };
  const [files, rows] = await Promise.all([
    downloads(filters, name, stored),
    servingCard(filters, stored),
  ]);
  const last = label.last_change;
  return html(
    "div",
    { id: "label", "data-key": `label ${name}` },
    html("h1", {}, name, " ", policy(label)),
    html(
      "p",
      { class: "muted" },
      label.reviewed
        ? "Its new rows come only from promotions."
        : "A sweep that runs under this label changes it, until someone promotes to it by hand.",
    ),
    html("div", { class: "actions" }, rollbackButton(name), deleteButton(label)),
    html(
      "dl",
      { class: "figures" },
      figure("Release", label.release, `${capital(last.cause)}, ${moment(last.created_at)}`),
      figure("Rows", count(label.rows), label.rows ? sources(label) : "the engine's own choice"),
    ),
    history,
    html("h2", {}, "Downloads"),
    files,
    rows,
  );
}

function changesLink(name, release) {
  const sides = { old: `label:${name}@${release - 1}`, new: `label:${name}@${release}` };
  return link("compare", sides, "Changes");
}

/** The sweeps and imports that a label's rows come from, the largest share first. */
function sources(label) {
  const badge = ([source, rows]) => {
    const href = source.startsWith("sweep:") ? `#${source.replace(":", "/")}` : "#tables";
    return html("a", { class: "trait", href }, `${count(rows)} from ${sourceName(source)}`);
  };
  return Object.entries(label.sources)
    .sort(([, a], [, b]) => b - a)
    .map(badge);
}

const cause = (event) => [
  capital(event.cause),
  event.note && html("div", { class: "why" }, event.note),
];

const signature = ({ created_at: time, user }) => [
  moment(time),
  user && html("div", { class: "muted" }, user),
];

/** `events` come oldest first. The columns `before` and `after` go around the usual ones. */
function historyCard(title, events, before, after) {
  const columns = [
    ...before,
    { title: "Release", kind: "number", cell: (event) => event.release ?? "–" },
    { title: "What and why", kind: "wide", cell: cause },
    { title: "Rows", cell: (event) => (event.release ? tally(event) : "–") },
    { title: "When and who", cell: signature },
    ...after,
  ];
  return card("history", html("h2", {}, title), table(columns, events.toReversed(), "cards"));
}
