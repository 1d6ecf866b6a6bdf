// Shows the view that the address names, and keeps it and the list of sweeps up to date.

import { get } from "./api.js";
import { compareView } from "./compare.js";
import { html, note, pill, update } from "./dom.js";
import { counted, times } from "./format.js";
import { setUpLaunch } from "./launch.js";
import { lookUpView } from "./lookup.js";
import { place, shared } from "./state.js";
import { sweepView } from "./sweep.js";
import { tablesView } from "./tables.js";

const BUSY_POLL_MS = 1000;
const IDLE_POLL_MS = 4000;
const POLL_PATIENCE_MS = 8000;
const VIEWS = {
  sweep: { build: sweepView },
  tables: { build: tablesView, title: "All tables" },
  best: { build: lookUpView, title: "Look up a shape" },
  compare: { build: compareView, title: "Compare" },
  new: { build: () => "", title: "New sweep" },
};

const [list, view, form, trouble, outcome] = ["sweeps", "view", "launch", "trouble", "outcome"].map(
  (id) => document.getElementById(id),
);
let timer;
let newestPoll = 0;
let stored = null;
// What the view was last built from, so that a poll with no news asks for nothing more.
let builtFrom = null;
let isBuilding = false;

function sweepLink(sweep) {
  const href = `#sweep/${sweep.id}`;
  const counts = `${sweep.done_shapes} of ${counted(sweep.shapes, "shape")}`;
  const gain = sweep.gain ? times(sweep.gain) : counted(sweep.trials, "trial");
  return html(
    "a",
    { href, "data-key": sweep.id, "aria-current": href === location.hash && "page" },
    html("span", { class: "name" }, html("b", {}, `#${sweep.id}`), " ", sweep.label),
    pill(sweep.withdrawn ? "withdrawn" : sweep.status),
    html("small", {}, `${counts}, ${gain}`),
  );
}

const shownSweep = ({ name, id }) =>
  name === "sweep" && stored.sweeps.find((sweep) => String(sweep.id) === id);

function source() {
  const decided = stored.sweeps.map((sweep) => [sweep.id, sweep.status, sweep.done_shapes]);
  const { imports, history } = stored;
  const shown = shownSweep(place());
  return JSON.stringify([location.hash, shared.changes, decided, imports, history, shown]);
}

/** Builds one at a time, and again at once if there was news meanwhile. */
async function drawView() {
  if (isBuilding || source() === builtFrom) return;
  const [from, hash, where] = [source(), location.hash, place()];
  let content;
  isBuilding = true;
  try {
    content = await VIEWS[where.name]?.build(where, stored);
    builtFrom = from;
  } catch (error) {
    // With no answer, what is shown stays, and the next poll tries again.
    content = error.status ? note(error.message, "bad") : null;
    builtFrom = error.status < 500 ? from : null;
  }
  isBuilding = false;
  if (hash === location.hash && content !== null) {
    update(view, content ?? note("There is no such page.", "bad"));
  }
  if (from !== source()) drawView();
}

function drawFrame() {
  const where = place();
  const sweep = stored && shownSweep(where);
  const title = sweep ? `Sweep ${sweep.id}, ${sweep.status}` : VIEWS[where.name]?.title;
  document.title = title ? `${title} · moetune` : "moetune";
  update(outcome, shared.outcome && note(shared.outcome.text, shared.outcome.kind));
  if (!stored) return;
  form.hidden = where.name !== "new";
  update(list, stored.sweeps.map(sweepLink));
}

async function poll() {
  const turn = ++newestPoll;
  const ask = (path, query) => get(path, query, { patience: POLL_PATIENCE_MS });
  clearTimeout(timer);
  try {
    const [sweeps, imports, events] = await Promise.all([
      ask("v1/sweeps", { progress: false }),
      ask("v1/imports"),
      ask("v1/history"),
    ]);
    await setUpLaunch(form);
    if (turn !== newestPoll) return;
    stored = { sweeps, imports, history: events };
    const first = sweeps.length ? `#sweep/${sweeps[0].id}` : imports.length ? "#tables" : "#new";
    if (!location.hash) history.replaceState(null, "", first);
    trouble.hidden = true;
    drawView();
  } catch (error) {
    if (turn !== newestPoll) return;
    trouble.textContent = `${error.message} What is shown may be out of date.`;
    trouble.hidden = false;
  }
  drawFrame();
  const isBusy = stored?.sweeps.some((sweep) => !sweep.ended_at);
  timer = setTimeout(poll, isBusy || !trouble.hidden ? BUSY_POLL_MS : IDLE_POLL_MS);
}

addEventListener("hashchange", ({ oldURL }) => {
  // A new query keeps its view's form, and so the focus in it.
  const isSameView = new URL(oldURL).hash.split("?")[0] === location.hash.split("?")[0];
  if (!isSameView) update(view, []);
  builtFrom = shared.outcome = null;
  document.getElementById("trials").close();
  drawFrame();
  poll();
});
addEventListener("redraw", () => {
  drawFrame();
  poll();
});
poll();
