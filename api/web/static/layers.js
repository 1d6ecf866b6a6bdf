// A sweep's results, layer by layer: a chart, and a row for each token count.

import { chart } from "./chart.js";
import { gainColumn } from "./columns.js";
import { html, link, table, trait } from "./dom.js";
import * as format from "./format.js";
import { rowButton } from "./releases.js";
import { redraw } from "./state.js";
import { openTrials } from "./trials.js";

const LAYERS_AT_ONCE = 24;
const MOST_ROOMY_ROWS = 5;

const layersShownBySweep = new Map();

/** `stock` holds a patched sweep's winners for the stock engine. */
export function layerCards(sweep, stock, hasLabels) {
  const layers = layersOf(sweep, stock);
  const shown = layersShownBySweep.get(sweep.id) ?? LAYERS_AT_ONCE;
  const showMore = () => {
    layersShownBySweep.set(sweep.id, shown + LAYERS_AT_ONCE);
    redraw();
  };
  const unshown = format.counted(layers.length - shown, "layer");
  return html(
    "div",
    { class: "layers", "data-key": "layers" },
    layers.slice(0, shown).map((shapes) => layerCard(sweep, shapes, Boolean(stock), hasLabels)),
    layers.length > shown && html("button", { onclick: showMore }, `Show more: ${unshown} left`),
  );
}

/** Each layer's shapes by token count, with their winners and their places in `progress`. */
function layersOf(sweep, stock) {
  const byShape = (list) => new Map(list.map((winner) => [format.shapeKey(winner), winner]));
  const [winners, stockWinners] = [byShape(sweep.winners), byShape(stock ?? [])];
  const layers = new Map();
  sweep.progress.forEach((shape, place) => {
    const [layer, key] = [format.layerKey(shape), format.shapeKey(shape)];
    const found = { winner: winners.get(key), stock: stockWinners.get(key) };
    if (!layers.has(layer)) layers.set(layer, []);
    layers.get(layer).push({ ...shape, place, ...found });
  });
  return [...layers.values()].map((shapes) => shapes.sort((a, b) => a.token - b.token));
}

function layerCard(sweep, shapes, isPatched, hasLabels) {
  const common = shapes.length > MOST_ROOMY_ROWS ? commonWords(shapes) : [];
  const number = (title, cell) => ({ title, cell, kind: "number" });
  const gain = (title, tier) => gainColumn(title, (shape) => shape[tier]);
  const names = new Set(shapes.map(({ winner }) => winner?.before_name).filter(Boolean));
  const before = [...names].join(" or ") || "before";
  const canWithdraw = sweep.ended_at && !sweep.withdrawn;
  const marks = (winner) => [canWithdraw && rowButton(winner), standing(sweep, winner, hasLabels)];
  const columns = [
    number("Tokens", (shape) => format.count(shape.token)),
    number("Before µs", ({ winner }) => format.micros(winner?.before_us)),
    number("Best µs", ({ winner }) => format.micros(winner?.us)),
    ...(isPatched ? [gain("Stock", "stock"), gain("Patched", "winner")] : [gain("Gain", "winner")]),
    number("Noise", ({ winner }) => html("span", { class: "muted" }, format.percent(winner?.noise))),
    number("Trials", (shape) => trials(sweep, shape)),
    { title: "Winner", kind: "config", cell: (shape) => outcome(shape, common, marks) },
  ];
  return html(
    "section",
    { class: "card layer" },
    html(
      "h2",
      {},
      format.layerTitle(shapes[0]),
      format.layerTraits(shapes[0]).map((each) => trait(each)),
    ),
    chart(shapes, before),
    html(
      "div",
      {},
      table(columns, shapes, "stacking"),
      common.length > 0 &&
        html("p", { class: "config muted" }, "Every winner has ", html("code", {}, common.join(" "))),
    ),
  );
}

/** What all the winners share is said once, so that each row shows what differs. */
function commonWords(shapes) {
  const winners = shapes.flatMap(({ winner, stock }) => [winner, stock]).filter(Boolean);
  const [first, ...others] = winners.map(format.configWords);
  return others.length ? first.filter((word) => others.every((words) => words.includes(word))) : [];
}

const reason = (kind, text) => html("div", { class: `${kind} reason` }, text);

const trials = (sweep, shape) => [
  html(
    "button",
    { class: "link", title: "Show the trials", onclick: () => openTrials(sweep.id, shape) },
    shape.trials + shape.reused_trials,
  ),
  shape.failed_trials > 0 && reason("bad", `${shape.failed_trials}\u00a0failed`),
];

function outcome({ winner, stock, state, reason: failure }, common, marksOf) {
  if (state === "failed") return reason("bad", failure);
  if (!winner) return html("span", { class: "muted" }, "not decided yet");
  const line = (one, ...marks) => {
    const words = format.configWords(one).filter((word) => !common.includes(word));
    const text = html("code", {}, words.join(" "));
    return html("div", { class: "winner", title: format.config(one) }, marks, text);
  };
  const hasTwo = stock && format.config(stock) !== format.config(winner);
  return [
    line(winner, marksOf(winner), kept(winner), hasTwo && trait("patched")),
    hasTwo && line(stock, kept(stock), trait("stock")),
    winner.failure && reason("bad", `Since found ${winner.failure}`),
    winner.gain_over !== "peer" &&
      winner.peer_us > 0 &&
      winner.peer_us < winner.us &&
      reason("warning", `${winner.peer} takes ${format.micros(winner.peer_us)} µs`),
  ];
}

const kept = (winner) =>
  winner.is_baseline ? trait("baseline") : winner.is_default && trait("default");

/** Where labels are in use, they say what is deployed. Otherwise the newest winner serves. */
function standing(sweep, { withdrawn, labels, served_by: serving }, hasLabels) {
  if (withdrawn) return trait("withdrawn", "withdrawn");
  if (hasLabels) return labels.map((name) => link("label", { name }, name, "trait won"));
  if (serving === sweep.id) return trait("serves", "won");
  const href = `#sweep/${serving}`;
  return serving && html("a", { class: "trait", href }, `replaced by #${serving}`);
}
