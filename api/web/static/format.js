// How numbers, shapes and candidates read on the page.

const WORKLOAD = { shared_experts: 0, ep: 1, hidden_pad: 0, intermediate_pad: 0 };
// The server leaves these out where they are 0.
const RARE = {
  extra_routes: 0,
  zero_points: 0,
  swiglu_limit: 0,
  swiglu_alpha: 0,
  swiglu_beta: 0,
  situ_beta: 0,
  situ_linear_beta: 0,
};
// The `grounded` of a serving engine's gate.
const GATE = 2;
const VARIANT = { use_g1u1: 1, doweight_stage1: 0, gate_mode: "separated", grounded: 1 };
const LAYER_COLUMNS = [
  ...["kind", "model_dim", "inter_dim", "expert", "topk", "act_type", "dtype"],
  ...["q_dtype_a", "q_dtype_w", "q_type", ...Object.keys({ ...WORKLOAD, ...VARIANT, ...RARE })],
];

export const count = (number) => number.toLocaleString("en");

export const micros = (us) =>
  us == null ? "–" : us < 1000 ? us.toFixed(1) : count(Math.round(us));

/** The server gives exactly 1 for a gain that lies inside the noise. */
export const times = (gain) => (gain === 1 ? "no gain" : gain ? `${gain.toFixed(2)}×` : "–");

/** The class that colours a gain. */
export const tone = (gain) => (gain > 1 ? "won" : gain > 0 && gain < 1 ? "bad" : "muted");

export const percent = (share, digits = 1) =>
  share == null ? "–" : `${(100 * share).toFixed(digits)}%`;

export const capital = (text) => text.replace(/^[a-z]/, (letter) => letter.toUpperCase());

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const moment = (text) =>
  new Date(text).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export function meanGain(winners) {
  const gains = winners.map((winner) => winner.gain).filter(Boolean);
  return Math.exp(gains.reduce((sum, gain) => sum + Math.log(gain), 0) / gains.length);
}

export const deviceOf = (row) => row.device_name || `${row.device || "any"}/${row.cu_num}`;

export function duration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** Equal for all the shapes that share weights. */
export const layerKey = (shape) => LAYER_COLUMNS.map((name) => shape[name]).join();

export const shapeKey = (shape) => `${shape.token} ${layerKey(shape)}`;

/** The columns that pick this one shape, and none that differs only in a rare column. */
export function shapeColumnsOf(shape) {
  const given = ["token", ...LAYER_COLUMNS].filter((name) => name in shape);
  const rare = shape.kind === "moe" ? RARE : {};
  return { ...rare, ...Object.fromEntries(given.map((name) => [name, shape[name]])) };
}

export function layerTitle(shape) {
  const sizes =
    shape.kind === "router"
      ? `${shape.grounded === GATE ? "Gate" : "Router"}, ${shape.model_dim}`
      : `${shape.model_dim} × ${shape.inter_dim}`;
  return `${sizes}, top ${shape.topk} of ${shape.expert}`;
}

/** The quantisation and activation, and whatever else is out of the ordinary. */
export function layerTraits(shape) {
  const unusual = Object.entries({ ...WORKLOAD, ...VARIANT, ...RARE })
    .filter(([name, usual]) => name in shape && shape[name] !== usual)
    .map(([name]) => `${name} ${shape[name]}`);
  const names = [shape.quant ?? shape.q_dtype_w ?? shape.dtype, shape.act_type].filter(Boolean);
  return [...names.map((name) => name.split(".").pop().toLowerCase()), ...unusual];
}

export function configWords(candidate) {
  return [
    candidate.kernelName1,
    candidate.kernelName2,
    `block_m=${candidate.block_m}`,
    candidate.ksplit && `ksplit=${candidate.ksplit}`,
    candidate.use_non_temporal_load && "nt",
    ...Object.entries(candidate.params).map(([name, value]) => `${name}=${value}`),
  ].filter(Boolean);
}

export const config = (candidate) => configWords(candidate).join(" ");
