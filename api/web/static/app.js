// Shows the view that the address names, and keeps it and the list of sweeps up to date.

import { get } from "./api.js";
import { html, pill } from "./dom.js";
import { downloads } from "./downloads.js";
import { setUpLaunch } from "./launch.js";
import { sweepView } from "./sweep.js";

const BUSY_POLL_MS = 1000;
const IDLE_POLL_MS = 4000;

const [list, view, form, trouble] = ["sweeps", "view", "launch", "trouble"].map((id) =>
  document.getElementById(id),
);
// What each part was last drawn from, so that a poll with no news disturbs nothing.
const drawn = new Map();
let timer;
let newestRefresh = 0;

function sweepLink(sweep, place) {
  const href = `#sweep/${sweep.id}`;
  return html(
    "a",
    { href, "aria-current": href === place && "page" },
    html("span", { class: "name" }, html("b", {}, `#${sweep.id}`), " ", sweep.label),
    pill(sweep.status),
    html("small", {}, `${sweep.done_shapes} of ${sweep.shapes} shapes, ${sweep.trials} trials`),
  );
}

async function content(place) {
  const id = place.match(/^#sweep\/(\d+)$/)?.[1];
  if (id) return sweepView(await get(`v1/sweeps/${id}`), refresh);
  if (place !== "#tables") return "";
  const about = "The newest winner for every key, from all sweeps and imports.";
  const heading = [html("h1", {}, "All tables"), html("p", { class: "muted" }, about)];
  return html("div", {}, heading, await downloads({}));
}

async function refresh() {
  const turn = ++newestRefresh;
  const draw = async (part, from, build) => {
    const state = JSON.stringify(from);
    if (drawn.get(part) === state) return;
    const children = await build();
    if (turn !== newestRefresh) return;
    part.replaceChildren(...[children].flat());
    drawn.set(part, state);
  };
  clearTimeout(timer);
  let busy = false;
  try {
    const sweeps = await get("v1/sweeps?progress=false");
    busy = sweeps.some((sweep) => !sweep.ended_at);
    if (!location.hash) {
      history.replaceState(null, "", sweeps.length ? `#sweep/${sweeps[0].id}` : "#new");
    }
    const place = location.hash;
    const shown = sweeps.find((sweep) => place === `#sweep/${sweep.id}`);
    await draw(list, [place, sweeps], () => sweeps.map((sweep) => sweepLink(sweep, place)));
    await draw(view, [place, shown], () => content(place));
    form.hidden = location.hash !== "#new";
    trouble.hidden = true;
  } catch (error) {
    trouble.textContent = error.message;
    trouble.hidden = false;
  }
  if (turn === newestRefresh) timer = setTimeout(refresh, busy ? BUSY_POLL_MS : IDLE_POLL_MS);
}

addEventListener("hashchange", refresh);
await setUpLaunch(form);
refresh();
