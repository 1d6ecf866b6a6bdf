// A sweep's latest bench: the engine's real server, with and without the table.

import { axis, gridLines, series, spaced, text } from "./axes.js";
import { withLegend } from "./chart.js";
import { card, html, note, pill, svg, table } from "./dom.js";
import { count, moment, percent } from "./format.js";

const [WIDTH, HEIGHT] = [400, 270];
const PLOT = { left: 46, right: WIDTH - 22, top: 24, bottom: HEIGHT - 36 };
const RIVAL_COLOURS = 3;
const MEASURES = [
  { title: "Per output token, ms", value: "tpot_ms", gain: "tpot_gain" },
  { title: "To first token, ms", value: "ttft_ms", gain: "ttft_gain" },
  { title: "Tokens a second", value: "throughput", gain: "throughput_gain" },
];

const amount = (value) => (value < 100 ? value.toPrecision(3) : count(Math.round(value)));

export function benchCard(bench) {
  const [baseline, ...others] = bench.entrants;
  const timed = bench.entrants.filter((entrant) => entrant.batches.length);
  const server = [bench.engine, bench.engine_version].filter(Boolean).join(" ");
  const setting = [bench.model, server, ...new Set(bench.gpus), moment(bench.created_at)];
  const evidence = bench.entrants.flatMap(({ name, evidence: lines }) =>
    lines.map((line) => `${name}: ${line}`),
  );
  const said = [bench.server_args.join(" "), ...evidence].filter(Boolean);
  return card(
    "bench",
    html(
      "div",
      { class: "lead" },
      html("h2", {}, "On the real server ", pill(bench.verdict)),
      html("p", { class: `headline ${bench.verdict.replaceAll(" ", "-")}` }, headline(bench)),
      html("p", { class: "muted" }, setting.join(" · ")),
    ),
    timed.length > 1 && chart(timed),
    html(
      "div",
      { class: timed.length > 1 ? null : "lead" },
      others.map((entrant) => entrantSection(entrant, baseline, others.length > 1)),
      bench.notes.map((each) => note(each)),
      said.length > 0 &&
        html(
          "details",
          {},
          html("summary", {}, "The servers' arguments, and what their logs say"),
          html("pre", {}, said.join("\n")),
        ),
    ),
  );
}

function headline({ verdict, gain, entrants: [{ name }] }) {
  if (verdict === "not used") return "The server did not use the table.";
  if (verdict === "answers differ") return `The answers differ from those of ${name}.`;
  if (verdict === "no different") return `No gain over ${name}.`;
  const gains = Object.values(gain).sort((a, b) => a - b);
  const ends = new Set([gains[0], gains.at(-1)].map((each) => `${each?.toFixed(2)}×`));
  return gains.length > 0 && `Decodes at ${[...ends].join(" to ")} the speed of ${name}.`;
}

function entrantSection(entrant, baseline, isOneOfSeveral) {
  const before = (batch) => baseline.batches.find((each) => each.batch === batch);
  const measure = ({ title, value, gain }) => ({
    title,
    kind: "measure",
    cell: (result) => [
      interval(result[gain]),
      html(
        "small",
        {},
        [before(result.batch), result]
          .filter(Boolean)
          .map((each) => amount(each[value]))
          .join(" → "),
      ),
    ],
  });
  const columns = [
    { title: "Batch", kind: "number", cell: (result) => count(result.batch) },
    ...MEASURES.map(measure),
  ];
  return html(
    "section",
    {},
    isOneOfSeveral && html("h3", {}, entrant.name, " ", pill(entrant.verdict ?? "failed")),
    entrant.failure && note(entrant.failure, "bad"),
    entrant.batches.length > 0 && table(columns, entrant.batches),
    entrant.answers && answers(entrant, baseline),
  );
}

/** A gain whose interval holds 1 could be chance, so it gets no colour. */
function interval(gain) {
  if (!gain) return null;
  const { value, low, high } = gain;
  const tone = low > 1 ? "won" : high < 1 ? "bad" : "muted";
  const range = html("span", { class: "range" }, `${low.toFixed(2)}–${high.toFixed(2)}`);
  const middle = html("b", { class: tone }, `${value.toFixed(2)}× `);
  return html("div", { title: "The gain, and its 99% confidence interval" }, middle, range);
}

function answers({ answers: { gap, agreement, limit, differ_in: places }, repeatable }, baseline) {
  const ownGap = baseline.answers?.gap.toFixed(4);
  const own = ownGap ? `batching alone makes ${ownGap}, and ` : "";
  const sentences = [
    places.length ? `The answers differ in ${places.join(", ")}.` : "The answers agree.",
    `The gap in log-probability is ${gap.toFixed(4)}; ${own}the limit is ${limit.toFixed(4)}.`,
    `${percent(agreement)} of the top tokens are the same.`,
    repeatable != null && `A repeat gives ${repeatable ? "the same" : "other"} bits.`,
  ];
  return note(sentences.filter(Boolean).join(" "), places.length ? "bad" : "");
}

/** Latency against throughput: a line for each entrant, and a point for each batch size. */
function chart(entrants) {
  const all = (field) => entrants.flatMap(({ batches }) => batches.map((each) => each[field]));
  const x = axis(all("throughput"), PLOT.left, PLOT.right);
  const y = axis(all("tpot_ms"), PLOT.bottom, PLOT.top);
  const kind = ({ role }, place) =>
    ({ baseline: "baseline", table: "best" })[role] ?? `rival-${place % RIVAL_COLOURS}`;
  const points = ({ name, batches }) =>
    batches.map(({ batch, throughput, tpot_ms: ms }) => ({
      batch,
      x: x.at(throughput),
      y: y.at(ms),
      about: `${name} at batch ${batch}: ${amount(ms)} ms a token, ${amount(throughput)} tokens/s`,
    }));
  const batchName = ({ batch }) => `batch ${batch}`;
  const leftToRight = points(entrants[0]).sort((a, b) => a.x - b.x);
  const drawing = svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" },
    svg("title", {}, "Time per output token against throughput. Lower and further right is better."),
    gridLines(y, PLOT),
    text(2, 10, "", "ms per output token"),
    spaced(x.ticks, x.at, count).map((n) => text(x.at(n), PLOT.bottom + 15, "middle", count(n))),
    text(WIDTH - 2, HEIGHT - 4, "end", "tokens a second"),
    entrants.map((entrant, place) => series(kind(entrant, place), points(entrant))),
    spaced(leftToRight, (point) => point.x, batchName).map((point) =>
      text(Math.max(point.x, PLOT.left + 24), point.y - 10, "middle batch", batchName(point)),
    ),
  );
  return withLegend(
    drawing,
    entrants.map((entrant, place) => [kind(entrant, place), entrant.name]),
  );
}
