// What the charts share: scales, ticks and labels.

import { svg } from "./dom.js";

const CHARACTER_WIDTH = 7;
const LABEL_GAP = 6;
// Beyond this spread, a linear axis would flatten the small values.
const LOG_AXIS_SPREAD = 12;

/** Maps the first of `ends` to `from` and the last to `to`, evenly in `warp`. */
export function scale(ends, from, to, warp) {
  const [low, high] = [warp(ends[0]), warp(ends.at(-1))];
  return (value) => from + (to - from) * (high === low ? 0.5 : (warp(value) - low) / (high - low));
}

/** The 1, 2, 5, 10, ... nearest to `value`, on the side that `direction` (1 or -1) gives. */
function round125(value, direction) {
  const decade = 10 ** Math.floor(Math.log10(value));
  const steps = [1, 2, 5, 10].map((step) => step * decade);
  return direction > 0 ? steps.find((s) => s >= value) : steps.findLast((s) => s <= value);
}

/** Round `ticks` that span positive `values`, and `at`, which places a value between two ends. */
export function axis(values, from, to) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  if (most / least < LOG_AXIS_SPREAD) {
    const step = round125(most / 5, 1);
    const ticks = Array.from({ length: Math.ceil(most / step) + 1 }, (_, index) => index * step);
    return { ticks, at: scale(ticks, from, to, (value) => value) };
  }
  const ticks = [round125(least, -1)];
  while (ticks.at(-1) < most) ticks.push(round125(ticks.at(-1) * 1.5, 1));
  return { ticks: thinned(ticks, 6), at: scale(ticks, from, to, Math.log) };
}

const thinned = (items, most) =>
  items.filter((_, index) => index % Math.ceil(items.length / most) === 0);

/** The items whose labels, centred on `x`, keep clear of the one before. */
export function spaced(items, x, label) {
  let end = -Infinity;
  return items.filter((item) => {
    const half = (CHARACTER_WIDTH * label(item).length) / 2;
    if (x(item) - half < end + LABEL_GAP) return false;
    end = x(item) + half;
    return true;
  });
}

export const text = (x, y, kind, words) => svg("text", { x, y, class: kind }, words);

/** A horizontal line across the plot at each tick of the vertical axis, with its value. */
export const gridLines = ({ ticks, at }, plot) =>
  ticks.map((tick) => [
    svg("line", { x1: plot.left, x2: plot.right, y1: at(tick), y2: at(tick) }),
    text(plot.left - 7, at(tick) + 3.5, "end", tick.toLocaleString("en")),
  ]);

/** A line through `points`, each `{x, y, about}`, with a dot that tells `about` on each. */
export const series = (kind, points) =>
  svg(
    "g",
    { class: kind },
    svg("polyline", { points: outline(points) }),
    points.map(({ x, y, about }) => svg("circle", { cx: x, cy: y, r: 3.5 }, svg("title", {}, about))),
  );

export const outline = (points) => points.map(({ x, y }) => `${x},${y}`).join(" ");
