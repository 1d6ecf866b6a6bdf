// One sweep: where it stands, what can be done with it, its results and its files.

import { get, post } from "./api.js";
import { benchCard } from "./bench.js";
import { figure, html, link, note, pill } from "./dom.js";
import { downloads } from "./downloads.js";
import * as format from "./format.js";
import { layerCards } from "./layers.js";
import { promoteForm, withdrawButton } from "./releases.js";
import { action } from "./state.js";
import { inPageWords, splitNotices } from "./wording.js";

const ALL_WINNERS = 100_000;
const NAMED_LEFT_OUT = 10;

export async function sweepView({ id }, stored) {
  const sweep = await get(`v1/sweeps/${encodeURIComponent(id)}`);
  // A patched sweep has two winners for each shape, and lists the patched one.
  const isPatched = sweep.winners.some((winner) => winner.patched);
  const query = { sweep: sweep.id, limit: ALL_WINNERS };
  const stock = isPatched ? (await get("v1/winners", query)).winners : null;
  const tag = stored.sweeps.length > 1 ? `sweep-${sweep.id}` : null;
  const hasLabels = stored.labels.length > 0;
  return html(
    "div",
    { id: "sweep", "data-key": sweep.id },
    heading(sweep, hasLabels),
    !sweep.ended_at && html("progress", { value: sweep.share_done || null }),
    sweep.ended_at && actions(sweep, stored),
    html("div", { "data-key": "notes" }, notes(sweep, stored)),
    sweep.bench && benchCard(sweep.bench),
    figures(sweep, stock),
    layerCards(sweep, stock, hasLabels),
    sweep.ended_at && [
      html("h2", {}, "Downloads"),
      await downloads({ sweep: sweep.id }, tag, stored),
    ],
  );
}

function button(sweep, verb) {
  const name = format.capital(verb);
  const onclick = action(name, async () => void (await post(`v1/sweeps/${sweep.id}/${verb}`)));
  return html("button", { "data-key": verb, onclick }, name);
}

/** Cancel has this corner to itself, so that a second click on it does nothing else. */
function heading(sweep, hasLabels) {
  const targets = new Set(
    sweep.progress.map((on) => `${on.backend} on ${on.device_name} · ${on.software}`),
  );
  return html(
    "header",
    {},
    html(
      "div",
      {},
      html("h1", {}, `Sweep ${sweep.id} `, pill(sweep.status)),
      [...targets].map((target) => html("p", { class: "muted" }, target)),
      html("p", { class: "standing" }, standing(sweep, hasLabels)),
    ),
    !sweep.ended_at && button(sweep, "cancel"),
  );
}

/** Which labels serve the sweep now. The one that it ran under may have moved on. */
function standing({ label, labels, winners, ended_at: hasEnded }, hasLabels) {
  const served = (name) => {
    const rows = winners.filter((winner) => winner.labels.includes(name)).length;
    const share = rows < winners.length ? ` in ${rows} of ${winners.length} rows` : "";
    return link("label", { name }, `serves as ${name}${share}`, "trait won");
  };
  const unserved = () => {
    if (!label) return hasEnded && hasLabels && !labels.length && "No label serves it.";
    if (!hasEnded) return `${label} will serve its winners when it ends.`;
    return !labels.includes(label) && `It ran under ${label}, which serves none of its rows now.`;
  };
  return [labels.map(served), html("span", { class: "muted" }, unserved())];
}

function notes(sweep, stored) {
  const { warnings, remarks } = splitNotices(sweep.notices);
  const said = [sweep.command, ...remarks].filter(Boolean);
  const message = sweep.message || (sweep.status === "queued" && waitingFor(sweep, stored));
  const all = [
    sweep.withdrawn && "This sweep is withdrawn, so its winners do not serve.",
    losses(sweep.winners),
    leftOut(sweep.left_out),
    ...[sweep.noise_warning ?? "", ...sweep.warnings].map(inPageWords),
    ...warnings.filter((warning) => !sweep.left_out.length || !warning.startsWith("left out ")),
  ];
  return [
    message && note(inPageWords(message), sweep.status === "failed" ? "bad" : ""),
    [...new Set(all)].filter(Boolean).map((warning) => note(warning, "warning")),
    said.length > 0 &&
      html(
        "details",
        { open: !sweep.ended_at },
        html("summary", {}, "How it was planned"),
        note(said.join("\n")),
      ),
  ];
}

function losses(winners) {
  const lost = winners.filter(({ gain }) => gain && gain < 1);
  const names = [...new Set(lost.map((winner) => winner.before_name))].join(" or ");
  const shapes = format.counted(lost.length, "shape");
  return lost.length > 0 && `On ${shapes}, the winner is slower than ${names}.`;
}

function leftOut(sentences) {
  if (!sentences.length) return null;
  const unnamed = sentences.length - NAMED_LEFT_OUT;
  return [
    `${format.counted(sentences.length, "row")} of the source could not be tuned.`,
    ...sentences.slice(0, NAMED_LEFT_OUT).map((each) => inPageWords(each.replace(/^left out /, ""))),
    ...(unnamed > 0 ? [`And ${format.count(unnamed)} more.`] : []),
  ].join("\n");
}

/** One sweep runs at a time on each kind of device, and the oldest of those that wait is next. */
function waitingFor(sweep, stored) {
  const isAhead = (other) =>
    other.id !== sweep.id &&
    other.device_name === sweep.device_name &&
    (other.status === "running" || (other.status === "queued" && other.id < sweep.id));
  const ids = stored.sweeps.filter(isAhead).map((other) => other.id);
  if (!ids.length) return "It is next, and waits for a device to be ready.";
  return `It waits for ${ids.length > 1 ? "sweeps" : "sweep"} ${ids.reverse().join(", ")}.`;
}

function actions(sweep, stored) {
  const [isDone, source] = [sweep.status === "done", `sweep:${sweep.id}`];
  return html(
    "div",
    { class: "actions", "data-key": "actions" },
    isDone && !sweep.withdrawn && promoteForm(source, stored),
    link("compare", { new: source }, "Compare", "button"),
    (!isDone || sweep.failed_shapes > 0) && !sweep.bundle && button(sweep, "resume"),
    withdrawButton(source, sweep.withdrawn),
  );
}

function figures(sweep, stock) {
  const failed = (number) => (number ? `${format.count(number)} failed` : "none failed");
  const more = (number, what) => (number ? `, ${format.count(number)} ${what}` : "");
  const gain = (name, winners) => {
    const mean = format.meanGain(winners);
    const remark = sweep.gain_over ? `over ${sweep.gain_over}, geometric mean` : "none timed yet";
    return figure(name, format.times(mean), remark, format.tone(mean));
  };
  return html(
    "dl",
    { class: "figures" },
    stock
      ? [gain("Gain, stock", stock), gain("Gain, patched", sweep.winners)]
      : gain("Gain in the layer", sweep.winners),
    figure(
      "Shapes tuned",
      `${sweep.done_shapes} of ${sweep.shapes}`,
      failed(sweep.failed_shapes) + more(sweep.left_out.length, "left out"),
    ),
    figure(
      "Trials",
      format.count(sweep.trials + sweep.reused_trials),
      failed(sweep.failed_trials) + more(sweep.reused_trials, "reused"),
    ),
    figure(
      "Time",
      format.duration(sweep.seconds.wall ?? 0),
      `queued ${format.moment(sweep.created_at)}`,
    ),
  );
}
