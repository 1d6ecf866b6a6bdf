// Shows the view that the address names, and keeps it and the list of sweeps up to date.

import { get, NoAnswer } from "./api.js";
import { compareView } from "./compare.js";
import { html, note, pill, trait, update } from "./dom.js";
import { counted, times } from "./format.js";
import { labelsView, labelView } from "./labels.js";
import { offerLabels, setUpLaunch } from "./launch.js";
import { lookUpView } from "./lookup.js";
import { announce, place, serverIsBack, shared } from "./state.js";
import { sweepView } from "./sweep.js";
import { tablesView } from "./tables.js";

const BUSY_POLL_MS = 1000;
const IDLE_POLL_MS = 4000;
const POLL_PATIENCE_MS = 8000;
const NEWEST_EVENTS = 30;
const VIEWS = {
  sweep: { build: sweepView },
  labels: { build: labelsView, title: "Labels" },
  label: { build: labelView, title: "Label" },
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
let drawnAddress = null;
let isBuilding = false;

function sweepLink(sweep) {
  const href = `#sweep/${sweep.id}`;
  const counts = `${sweep.done_shapes} of ${counted(sweep.shapes, "shape")}`;
  const gain = sweep.gain ? times(sweep.gain) : counted(sweep.trials, "trial");
  const served = sweep.labels.map((label) => trait(label, "won"));
  return html(
    "a",
    { href, "data-key": sweep.id, "aria-current": href === location.hash && "page" },
    html("span", { class: "name" }, html("b", {}, `#${sweep.id}`), " ", served),
    pill(sweep.withdrawn ? "withdrawn" : sweep.status),
    html("small", {}, `${counts}, ${gain}`),
    sweep.bench_verdict && html("small", {}, "Bench ", pill(sweep.bench_verdict)),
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
    content = error instanceof NoAnswer ? null : note(error.message, "bad");
    builtFrom = error.status < 500 ? from : null;
  }
  isBuilding = false;
  if (hash === location.hash && content !== null) {
    update(view, content ?? note("There is no such page.", "bad"));
    // What was typed or chosen survives a poll, but a new address has the last word.
    if (hash !== drawnAddress) view.querySelectorAll("form").forEach((each) => each.reset());
    drawnAddress = hash;
  }
  if (from !== source()) drawView();
}

const dismissal = () =>
  html("button", { class: "link", "aria-label": "Dismiss", onclick: () => announce(null) }, "×");

function drawFrame() {
  const where = place();
  const sweep = stored && shownSweep(where);
  const title = sweep ? `Sweep ${sweep.id}, ${sweep.status}` : VIEWS[where.name]?.title;
  document.title = title ? `${title} · moetune` : "moetune";
  update(outcome, shared.outcome && [note(shared.outcome.text, shared.outcome.kind), dismissal()]);
  for (const each of document.querySelectorAll(".places a")) {
    each.ariaCurrent = each.dataset.views.split(" ").includes(where.name) ? "page" : null;
  }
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
      ask("v1/history", { limit: NEWEST_EVENTS }),
    ]);
    // A label changes only with an entry in the history.
    const isSame = JSON.stringify(events) === JSON.stringify(stored?.history);
    const labels = isSame ? stored.labels : await ask("v1/labels");
    await setUpLaunch(form);
    if (turn !== newestPoll) return;
    stored = { sweeps, imports, labels, history: events };
    if (!isSame) offerLabels(form, labels);
    const first = sweeps.length ? `#sweep/${sweeps[0].id}` : imports.length ? "#tables" : "#new";
    if (/^(#(sweep\/?)?)?$/.test(location.hash)) history.replaceState(null, "", first);
    trouble.hidden = true;
    serverIsBack();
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
  for (const id of ["trials", "review"]) document.getElementById(id).close();
  drawFrame();
  poll();
});
addEventListener("redraw", () => {
  drawFrame();
  poll();
});
poll();
