// One shape's trials, and why its winner won.

import { get } from "./api.js";
import { html, note, pill, table, trait, update } from "./dom.js";
import { config, counted, layerTitle, micros, percent, times } from "./format.js";

const PAGE = 1000;
const ABOUT =
  "A first timing can be lucky, so it only picks the finalists. Those are timed again, in turns " +
  "with the current config, which stays unless it is beaten by more than the noise.";

async function fetchTrials(sweepId, place) {
  const trials = [];
  for (let after = 0; after !== null;) {
    const page = await get(`v1/sweeps/${sweepId}/trials`, { shape: place, limit: PAGE, after });
    trials.push(...page.trials);
    after = page.next;
  }
  return trials;
}

/** The winner first, then the finalists, the other trials and the failures, each fastest first. */
function ranked(trials, winner) {
  const [won, baseline] = [winner, winner?.baseline_config].map((each) => each && config(each));
  const marked = trials.map((trial) => {
    const [isWinner, isBaseline] = [config(trial) === won, config(trial) === baseline];
    // These two have the times of the deciding heat, as in the sweep's table.
    const finalUs = isWinner ? winner.us : isBaseline ? winner.baseline_us : trial.retimed_us;
    return { ...trial, isWinner, isBaseline, finalUs };
  });
  const group = (trial) => (trial.isWinner ? 0 : trial.status !== "ok" ? 3 : trial.finalUs ? 1 : 2);
  const us = (trial) => trial.finalUs ?? trial.us ?? 0;
  return marked.sort((a, b) => group(a) - group(b) || us(a) - us(b));
}

function trialTable(trials) {
  const candidate = (trial) => [
    trial.isWinner && trait("winner", "won"),
    trial.isBaseline && trait("baseline"),
    !trial.isWinner && !trial.isBaseline && trial.retimings > 0 && trait("finalist", "running"),
    trial.reused && trait("reused"),
    html("code", {}, config(trial)),
    trial.reason && html("div", { class: "bad reason" }, trial.reason),
  ];
  const columns = [
    { title: "Status", cell: (trial) => pill(trial.status) },
    { title: "Finals µs", kind: "number", cell: (trial) => html("b", {}, micros(trial.finalUs)) },
    { title: "Re-timed", kind: "number", cell: (trial) => trial.retimings || "–" },
    { title: "First µs", kind: "number", cell: (trial) => micros(trial.us) },
    { title: "Error", kind: "number", cell: (trial) => percent(trial.error, 2) },
    { title: "Candidate", kind: "config", cell: candidate },
  ];
  return table(columns, trials, "stacking");
}

function verdict(winner) {
  const { us, before_us: beforeUs, before_name: before, gain, noise } = winner;
  const isOverPeer = winner.gain_over === "peer";
  const isBeside = before && (isOverPeer || !winner.is_baseline);
  return [
    winner.is_baseline && "No finalist beat the baseline by enough, so it stays.",
    `In the deciding heat, the winner took ${micros(us)} µs` +
      (isBeside ? `, and ${before} ${micros(beforeUs)} µs: ${times(gain)}.` : "."),
    winner.peer_us && !isOverPeer && `${winner.peer} took ${micros(winner.peer_us)} µs.`,
    noise != null && `The noise was ${percent(noise)}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

export async function openTrials(sweepId, shape) {
  const dialog = document.getElementById("trials");
  const body = html("div", {}, note("Loading…"));
  dialog.replaceChildren(
    html(
      "header",
      {},
      html("h2", {}, `${layerTitle(shape)}, at ${counted(shape.token, "token")}`),
      html("button", { onclick: () => dialog.close() }, "Close"),
    ),
    html("p", { class: "verdict" }, shape.winner && verdict(shape.winner)),
    html("p", { class: "muted" }, ABOUT),
    body,
  );
  dialog.showModal();
  try {
    const trials = ranked(await fetchTrials(sweepId, shape.place), shape.winner);
    update(body, trials.length ? trialTable(trials) : note("No trials."));
  } catch (error) {
    update(body, note(error.message, "bad"));
  }
}
