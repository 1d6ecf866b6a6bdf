// What ran before against the best, over a layer's token counts.

import { axis, gridLines, outline, scale, series, spaced, text } from "./axes.js";
import { html, svg } from "./dom.js";
import { count, counted, micros, times, tone } from "./format.js";

const WIDTH = 400;
const MARGIN = { left: 46, right: 6, top: 24, bottom: 34 };
const INSET = 22;

/** `before` names what the winners were timed beside. */
export function chart(shapes, before) {
  const winners = shapes.map((shape) => shape.winner).filter((winner) => winner?.us > 0);
  if (!winners.length) return html("div", { class: "chart empty" }, "No winner to plot");

  // About as high as the table beside it.
  const height = Math.min(Math.max(190, 30 * shapes.length), 380);
  const plot = { ...MARGIN, right: WIDTH - MARGIN.right, bottom: height - MARGIN.bottom };
  const tokens = shapes.map((shape) => shape.token);
  const x = scale(tokens, plot.left + INSET, plot.right - INSET, Math.log);
  const us = winners.flatMap((winner) => [winner.us, winner.before_us ?? winner.us]);
  const y = axis(us, plot.bottom, plot.top);
  const compared = winners.filter((winner) => winner.before_us);
  const points = (list, field, name) =>
    list.map((winner) => ({
      x: x(winner.token),
      y: y.at(winner[field]),
      about: `${name} at ${counted(winner.token, "token")}: ${micros(winner[field])} µs`,
    }));
  const earlier = points(compared, "before_us", before);
  const gain = (winner) => times(winner.gain);
  const changed = compared.filter((winner) => !winner.within_noise);

  const drawing = svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${WIDTH} ${height}`, role: "img" },
    svg("title", {}, "The time before and the best time, over token counts"),
    gridLines(y, plot),
    text(plot.left - 7, 10, "end", "µs"),
    spaced(tokens, x, count).map((n) => text(x(n), plot.bottom + 15, "middle token", count(n))),
    text(plot.right, height - 4, "end", "tokens"),
    svg("polygon", { points: outline([...earlier, ...points(compared, "us").reverse()]) }),
    series("baseline", earlier),
    series("best", points(winners, "us", "best")),
    spaced(changed, (winner) => x(winner.token), gain).map((winner) => {
      const above = y.at(Math.max(winner.us, winner.before_us)) - 9;
      return text(x(winner.token), above, `middle gain ${tone(winner.gain)}`, gain(winner));
    }),
  );
  return withLegend(drawing, [
    ["baseline", before],
    ["best", "best"],
  ]);
}

/** Each of `entries` is a series' class and its name. Names are HTML, so that long ones wrap. */
export function withLegend(drawing, entries) {
  const entry = ([kind, name]) => html("span", {}, html("i", { class: kind }), name);
  return html("figure", {}, drawing, html("figcaption", {}, entries.map(entry)));
}
