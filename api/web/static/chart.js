// Baseline against best, over a layer's token counts.

import { html, svg } from "./dom.js";
import { baselineUs, count, counted, gainOf, micros, times } from "./format.js";

const WIDTH = 400;
const MARGIN = { left: 46, right: 6, top: 24, bottom: 34 };
const INSET = 22;
const CHARACTER_WIDTH = 7;
const LABEL_GAP = 6;
// Beyond this spread, a linear axis would flatten the small token counts.
const LOG_AXIS_SPREAD = 12;

/** Maps the first of `ends` to `from` and the last to `to`, evenly in `warp`. */
function scale(ends, from, to, warp) {
  const [low, high] = [warp(ends[0]), warp(ends.at(-1))];
  return (value) => from + (to - from) * (high === low ? 0.5 : (warp(value) - low) / (high - low));
}

/** The 1, 2, 5, 10, ... nearest to `value`, on the side that `direction` (1 or -1) gives. */
function round125(value, direction) {
  const decade = 10 ** Math.floor(Math.log10(value));
  const steps = [1, 2, 5, 10].map((step) => step * decade);
  return direction > 0 ? steps.find((s) => s >= value) : steps.findLast((s) => s <= value);
}

function timeAxis(values, plot) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  if (most / least < LOG_AXIS_SPREAD) {
    const step = round125(most / 4, 1);
    const ticks = Array.from({ length: Math.ceil(most / step) + 1 }, (_, index) => index * step);
    return { ticks, y: scale(ticks, plot.bottom, plot.top, (us) => us) };
  }
  const ticks = [round125(least, -1)];
  while (ticks.at(-1) < most) ticks.push(round125(ticks.at(-1) * 1.5, 1));
  const y = scale(ticks, plot.bottom, plot.top, Math.log);
  return { ticks: thinned(ticks, 6), y };
}

const thinned = (items, most) =>
  items.filter((_, index) => index % Math.ceil(items.length / most) === 0);

/** The items whose labels, centred on `x`, keep clear of the one before. */
function spaced(items, x, label) {
  let end = -Infinity;
  return items.filter((item) => {
    const half = (CHARACTER_WIDTH * label(item).length) / 2;
    if (x(item) - half < end + LABEL_GAP) return false;
    end = x(item) + half;
    return true;
  });
}

const text = (x, y, kind, words) => svg("text", { x, y, class: kind }, words);

export function chart(shapes) {
  const winners = shapes
    .filter(({ winner }) => winner?.us > 0)
    .map(({ winner }) => ({ ...winner, before: baselineUs(winner) }));
  if (!winners.length) return html("div", { class: "chart empty" }, "No winner to plot");

  // About as high as the table beside it.
  const height = Math.min(Math.max(190, 30 * shapes.length), 380);
  const plot = { ...MARGIN, right: WIDTH - MARGIN.right, bottom: height - MARGIN.bottom };
  const tokens = shapes.map((shape) => shape.token);
  const x = scale(tokens, plot.left + INSET, plot.right - INSET, Math.log);
  const { ticks, y } = timeAxis(
    winners.flatMap((w) => [w.us, w.before ?? w.us]),
    plot,
  );
  const compared = winners.filter((winner) => winner.before);
  const points = (list, field) => list.map((winner) => `${x(winner.token)},${y(winner[field])}`);
  const series = (list, field, name, legendAt) =>
    svg(
      "g",
      { class: name },
      svg("polyline", { points: points(list, field).join(" ") }),
      list.map((winner) =>
        svg(
          "circle",
          { cx: x(winner.token), cy: y(winner[field]), r: 3.5 },
          svg("title", {}, `${name} at ${counted(winner.token, "token")}: ${micros(winner[field])} µs`),
        ),
      ),
      svg("rect", { x: legendAt, y: height - 9, width: 12, height: 3, rx: 1.5 }),
      text(legendAt + 17, height - 4, "", name),
    );
  const gain = (winner) => times(gainOf(winner));
  const saving = [...points(compared, "before"), ...points(compared, "us").reverse()];

  return svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${WIDTH} ${height}`, role: "img" },
    svg("title", {}, "Baseline and best time over token counts"),
    ticks.map((us) => [
      svg("line", { x1: plot.left, x2: plot.right, y1: y(us), y2: y(us) }),
      text(plot.left - 7, y(us) + 3.5, "end", count(us)),
    ]),
    text(plot.left - 7, 10, "end", "µs"),
    spaced(tokens, x, count).map((n) => text(x(n), plot.bottom + 15, "middle token", count(n))),
    text(plot.right, height - 4, "end", "tokens"),
    svg("polygon", { points: saving.join(" ") }),
    series(compared, "before", "baseline", plot.left),
    series(winners, "us", "best", plot.left + 80),
    spaced(compared, (winner) => x(winner.token), gain).map((winner) => {
      const above = y(Math.max(winner.us, winner.before)) - 9;
      return text(x(winner.token), above, "middle gain", gain(winner));
    }),
  );
}
