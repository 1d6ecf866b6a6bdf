// One sweep: where it stands, each layer's results, and its files.

import { post } from "./api.js";
import { chart } from "./chart.js";
import { html, note, pill, table } from "./dom.js";
import { downloads } from "./downloads.js";
import * as format from "./format.js";
import { openTrials } from "./trials.js";

const LAYERS_AT_ONCE = 24;
const MOST_ROOMY_ROWS = 5;

const noticesBySweep = new Map();
const layersShownBySweep = new Map();

/** What the server said as it planned a sweep, which it does not store. */
export const rememberNotices = (id, notices) => noticesBySweep.set(id, notices.join("\n"));

export async function sweepView(sweep, refresh) {
  return html(
    "div",
    { id: "sweep" },
    heading(sweep, refresh),
    sweep.message && note(sweep.message, sweep.status === "failed" ? "bad" : ""),
    noticesBySweep.get(sweep.id) && note(noticesBySweep.get(sweep.id)),
    !sweep.ended_at && html("progress", { value: sweep.share_done || null }),
    figures(sweep),
    layerCards(sweep),
    sweep.ended_at && [html("h2", {}, "Downloads"), await downloads({ sweep: sweep.id })],
  );
}

function heading(sweep, refresh) {
  const action = sweep.ended_at ? "resume" : "cancel";
  const act = async ({ target }) => {
    target.disabled = true;
    try {
      await post(`v1/sweeps/${sweep.id}/${action}`);
    } catch (error) {
      target.closest("header").after(note(error.message, "bad"));
      target.disabled = false;
    }
    refresh();
  };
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
    ),
    sweep.status !== "done" && html("button", { class: "verb", onclick: act }, action),
  );
}

function figures(sweep) {
  const gains = sweep.winners.map(format.gainOf).filter(Boolean);
  const mean = Math.exp(gains.reduce((sum, gain) => sum + Math.log(gain), 0) / gains.length);
  const start = new Date(sweep.created_at);
  const seconds = ((sweep.ended_at ? new Date(sweep.ended_at) : new Date()) - start) / 1000;
  const failed = (number) => (number ? `${format.count(number)} failed` : "none failed");
  const figure = (name, value, remark) =>
    html(
      "div",
      { class: "card" },
      html("dt", {}, name),
      html("dd", {}, value),
      html("small", {}, remark),
    );
  return html(
    "dl",
    { class: "figures" },
    figure("Gain over the default", format.times(mean), "geometric mean"),
    figure("Shapes tuned", `${sweep.done_shapes} of ${sweep.shapes}`, failed(sweep.failed_shapes)),
    figure("Trials", format.count(sweep.trials), failed(sweep.failed_trials)),
    figure(
      "Time",
      format.duration(sweep.ended_at ? (sweep.seconds.wall ?? seconds) : Math.max(seconds, 0)),
      `queued ${start.toLocaleString([], { dateStyle: "medium", timeStyle: "short" })}`,
    ),
  );
}

/** Each layer's shapes by token count, with their winners and their places in `progress`. */
function layersOf(sweep) {
  const key = (shape) => `${shape.token} ${format.layerKey(shape)}`;
  const winners = new Map(sweep.winners.map((winner) => [key(winner), winner]));
  const layers = new Map();
  sweep.progress.forEach((shape, place) => {
    const layer = format.layerKey(shape);
    if (!layers.has(layer)) layers.set(layer, []);
    layers.get(layer).push({ ...shape, place, winner: winners.get(key(shape)) });
  });
  return [...layers.values()].map((shapes) => shapes.sort((a, b) => a.token - b.token));
}

function layerCards(sweep) {
  const layers = layersOf(sweep);
  const shown = layersShownBySweep.get(sweep.id) ?? LAYERS_AT_ONCE;
  const showMore = () => {
    layersShownBySweep.set(sweep.id, shown + LAYERS_AT_ONCE);
    cards.replaceWith(layerCards(sweep));
  };
  const cards = html(
    "div",
    { class: "layers" },
    layers.slice(0, shown).map((shapes) => layerCard(sweep, shapes)),
    layers.length > shown &&
      html(
        "button",
        { onclick: showMore },
        `Show more of the other ${layers.length - shown} layers`,
      ),
  );
  return cards;
}

function layerCard(sweep, shapes) {
  const gain = ({ winner }) => format.gainOf(winner);
  const trials = (shape) => [
    html(
      "button",
      { class: "link", title: "Show the trials", onclick: () => openTrials(sweep.id, shape) },
      shape.trials,
    ),
    shape.failed_trials > 0 &&
      html("div", { class: "bad reason" }, `${shape.failed_trials}\u00a0failed`),
  ];
  const columns = [
    { title: "Tokens", kind: "number", cell: (shape) => format.count(shape.token) },
    {
      title: "Default µs",
      kind: "number",
      cell: ({ winner }) => format.micros(winner?.default_us),
    },
    { title: "Best µs", kind: "number", cell: ({ winner }) => format.micros(winner?.us) },
    { title: "Gain", kind: "number gain", cell: (shape) => format.times(gain(shape)) },
    { title: "Trials", kind: "number", cell: trials },
    { title: "Winner", kind: "config", cell: outcome },
  ];
  return html(
    "section",
    { class: `card layer ${shapes.length > MOST_ROOMY_ROWS ? "dense" : ""}` },
    html(
      "h2",
      {},
      format.layerTitle(shapes[0]),
      format.layerTraits(shapes[0]).map((trait) => html("span", { class: "trait" }, trait)),
    ),
    chart(shapes),
    table(columns, shapes),
  );
}

function outcome({ winner, state, reason }) {
  if (state === "failed") return html("span", { class: "bad reason" }, reason);
  if (!winner) return html("span", { class: "muted" }, "not decided yet");
  const text = format.config(winner);
  const mark = winner.is_default && html("span", { class: "trait" }, "default");
  return html("div", { class: "winner", title: text }, mark, html("code", {}, text));
}
