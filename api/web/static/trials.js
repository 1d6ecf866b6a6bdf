// One shape's trials: the fastest first, then the failures with their reasons.

import { get } from "./api.js";
import { html, note, pill, table, trait, update } from "./dom.js";
import { config, counted, layerTitle, micros } from "./format.js";

const PAGE = 1000;

async function fetchTrials(sweepId, place) {
  const trials = [];
  for (let after = 0; after !== null;) {
    const page = await get(`v1/sweeps/${sweepId}/trials`, { shape: place, limit: PAGE, after });
    trials.push(...page.trials);
    after = page.next;
  }
  const rank = (trial) => (trial.status === "ok" ? trial.us : Number.MAX_VALUE);
  return trials.sort((a, b) => rank(a) - rank(b));
}

function trialTable(trials, winner) {
  const won = winner && config(winner);
  const candidate = (trial) => [
    config(trial) === won && trait("winner", "won"),
    trial.reused && trait("reused"),
    html("code", {}, config(trial)),
    trial.reason && html("div", { class: "bad reason" }, trial.reason),
  ];
  const error = (trial) => (trial.error == null ? "–" : `${(100 * trial.error).toFixed(2)}%`);
  const columns = [
    { title: "Status", cell: (trial) => pill(trial.status) },
    { title: "µs", kind: "number", cell: (trial) => micros(trial.us) },
    { title: "Error", kind: "number", cell: error },
    { title: "Candidate", kind: "config", cell: candidate },
  ];
  return table(columns, trials, "stacking");
}

export async function openTrials(sweepId, shape) {
  const dialog = document.getElementById("trials");
  const body = html("div", {}, note("Loading…"));
  const about =
    "These are first timings. The winner was decided by re-timing the finalists side by side. " +
    "A reused trial is an earlier sweep's, which this one timed again.";
  dialog.replaceChildren(
    html(
      "header",
      {},
      html("h2", {}, `${layerTitle(shape)}, at ${counted(shape.token, "token")}`),
      html("button", { onclick: () => dialog.close() }, "Close"),
    ),
    html("p", { class: "muted" }, about),
    body,
  );
  dialog.showModal();
  try {
    const trials = await fetchTrials(sweepId, shape.place);
    update(body, trials.length ? trialTable(trials, shape.winner) : note("No trials."));
  } catch (error) {
    update(body, note(error.message, "bad"));
  }
}
