// One sweep: where it stands, what can be done with it, its results and its files.

import { get, post } from "./api.js";
import { html, note, pill, trait } from "./dom.js";
import { downloads } from "./downloads.js";
import * as format from "./format.js";
import { layerCards } from "./layers.js";
import { action, verbButton } from "./state.js";

const ALL_WINNERS = 100_000;

export async function sweepView({ id }, stored) {
  const sweep = await get(`v1/sweeps/${encodeURIComponent(id)}`);
  // A patched sweep has two winners for each shape, and lists the patched one.
  const isPatched = sweep.winners.some((winner) => winner.patched);
  const query = { sweep: sweep.id, limit: ALL_WINNERS };
  const stock = isPatched ? (await get("v1/winners", query)).winners : null;
  const tag = stored.sweeps.length > 1 ? `sweep-${sweep.id}` : null;
  return html(
    "div",
    { id: "sweep", "data-key": sweep.id },
    heading(sweep),
    html("div", { "data-key": "notes" }, notes(sweep, stored)),
    !sweep.ended_at && html("progress", { value: sweep.share_done || null }),
    sweep.ended_at && actions(sweep, stored),
    figures(sweep, stock),
    layerCards(sweep, stock),
    sweep.ended_at && [
      html("h2", {}, "Downloads"),
      await downloads({ sweep: sweep.id }, tag, stored),
    ],
  );
}

const button = (sweep, verb) => verbButton(`sweeps/${sweep.id}`, verb);

/** Cancel has this corner to itself, so that a second click on it does nothing else. */
function heading(sweep) {
  const targets = new Set(
    sweep.progress.map((on) => `${on.backend} on ${on.device_name} · ${on.software}`),
  );
  return html(
    "header",
    {},
    html(
      "div",
      {},
      html("h1", {}, sweep.label || `Sweep ${sweep.id}`, " ", pill(sweep.status)),
      [...targets].map((target) => html("p", { class: "muted" }, target)),
      sweep.labels.map((label) => trait(`serves as ${label}`, "won")),
    ),
    !sweep.ended_at && button(sweep, "cancel"),
  );
}

function notes(sweep, stored) {
  const said = [sweep.command, ...sweep.notices.map(format.inFormWords)].filter(Boolean);
  const message = sweep.message || (sweep.status === "queued" && waitingFor(sweep, stored));
  return [
    sweep.withdrawn && note("This sweep is withdrawn, so its winners do not serve.", "warning"),
    message && note(message, sweep.status === "failed" ? "bad" : ""),
    sweep.warnings.map((warning) => note(format.inFormWords(warning), "warning")),
    said.length > 0 &&
      html(
        "details",
        { open: !sweep.ended_at },
        html("summary", {}, "How it was planned"),
        note(said.join("\n")),
      ),
  ];
}

function waitingFor(sweep, stored) {
  const ahead = stored.sweeps.filter((other) => !other.ended_at && other.id < sweep.id);
  if (!ahead.length) return "It is next, and waits for a device to be ready.";
  const ids = ahead.map((other) => other.id).reverse();
  return `It waits for ${ids.length > 1 ? "sweeps" : "sweep"} ${ids.join(", ")}.`;
}

function actions(sweep, stored) {
  const isDone = sweep.status === "done";
  const earlier = stored.sweeps.find((other) => other.id < sweep.id && other.status === "done");
  const sides = { ...(earlier && { old: `sweep:${earlier.id}` }), new: `sweep:${sweep.id}` };
  const promote = action(async (form) => {
    const to = form.elements.to.value.trim();
    await post(`v1/sweeps/${sweep.id}/promote`, { to });
    return `${to} now serves sweep ${sweep.id}.`;
  });
  return html(
    "div",
    { class: "actions", "data-key": "actions" },
    html("a", { class: "button", href: `#compare?${new URLSearchParams(sides)}` }, "Compare"),
    (!isDone || sweep.failed_shapes > 0) && !sweep.bundle && button(sweep, "resume"),
    button(sweep, sweep.withdrawn ? "restore" : "withdraw"),
    isDone &&
      !sweep.withdrawn &&
      html(
        "form",
        { onsubmit: promote },
        html("input", { name: "to", required: true, placeholder: "prod", "aria-label": "To label" }),
        html("button", {}, "Promote"),
      ),
  );
}

function figures(sweep, stock) {
  const failed = (number) => (number ? `${format.count(number)} failed` : "none failed");
  const reused = sweep.reused_trials ? `, ${format.count(sweep.reused_trials)} reused` : "";
  const gain = (name, winners) =>
    figure(name, format.times(format.meanGain(winners)), "geometric mean over the baseline");
  return html(
    "dl",
    { class: "figures" },
    stock
      ? [gain("Gain, stock", stock), gain("Gain, patched", sweep.winners)]
      : gain("Gain", sweep.winners),
    figure("Shapes tuned", `${sweep.done_shapes} of ${sweep.shapes}`, failed(sweep.failed_shapes)),
    figure(
      "Trials",
      format.count(sweep.trials + sweep.reused_trials),
      failed(sweep.failed_trials) + reused,
    ),
    figure(
      "Time",
      format.duration(sweep.seconds.wall ?? 0),
      `queued ${format.moment(sweep.created_at)}`,
    ),
  );
}

const figure = (name, value, remark) =>
  html(
    "div",
    { class: "card" },
    html("dt", {}, name),
    html("dd", {}, value),
    html("small", {}, remark),
  );
