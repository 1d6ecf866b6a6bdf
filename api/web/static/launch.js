// The form that launches a sweep. Its options are built from the server's schema.

import { get, NoAnswer, post, upload } from "./api.js";
import { html, note, table, update } from "./dom.js";
import { loadDraft, saveDraft } from "./draft.js";
import { count, counted, layerKey, layerTitle, layerTraits } from "./format.js";
import { inPageWords, nameField, splitNotices } from "./wording.js";

const PREVIEWED_LAYERS = 50;
const ATTEMPTS = 3;
const RETRY_PAUSE_MS = 1000;

// The fields that each source's tab keeps for itself. The options of a model join them.
const perSource = ["text", "model", "tokens", "quant"];
// What was typed under each source's tab. A value meant for one must not apply to another.
const typed = new Map();
let shownSource = null;
// Sent with a launch, so that sending it again makes no second sweep. An edit clears it.
let launchKey = null;
let edits = 0;
let labels = [];

export async function setUpLaunch(form) {
  if (shownSource) return;
  const { paths } = await get("openapi.json");
  const { properties } = paths["/v1/sweeps"].post.requestBody.content["application/json"].schema;
  if (shownSource) return;
  form.elements.preset.append(...properties.preset.examples.map((name) => option(name)));
  for (const [name, schema] of Object.entries(properties)) {
    if (schema["x-section"]) addOption(form, name, schema);
  }
  form.elements.tokens.after(html("small", { id: "tokens-read", "aria-hidden": "true" }));
  form.elements.label.setAttribute("list", "label-names");
  for (const [source, values] of loadDraft(form)) typed.set(source, values);
  const { baseline, baseline_label: baselineLabel } = form.elements;
  baseline.closest("details").open = Boolean(baseline.value || baselineLabel.value);
  showSource(form);
  form.addEventListener("input", ({ target }) =>
    target.name === "source" ? showSource(form) : edited(form),
  );
  form.addEventListener("change", ({ target }) => target.files?.length && read(form, target));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    submit(form, event.submitter?.value === "preview");
  });
}

/** Offers the server's labels as baselines here, and as completions wherever one is typed. */
export function offerLabels(form, newest) {
  labels = newest;
  const options = () => labels.map(({ label }) => option(label));
  document.getElementById("label-names").replaceChildren(...options());
  const field = form.elements.baseline_label;
  const chosen = field.value;
  field.replaceChildren(option("", "none"), ...options());
  // One that has gone stays chosen, so that the launch is refused and not run without it.
  if (chosen && !labels.some(({ label }) => label === chosen)) field.append(option(chosen));
  field.value = chosen;
  warnOfLabel(form);
}

function warnOfLabel(form) {
  const name = form.elements.label.value.trim();
  const known = labels.find(({ label }) => label === name);
  const warning = form.querySelector("#label-warning");
  const instead = "Leave the label empty to promote the sweep once you have read its results.";
  const effect = known?.reviewed
    ? `${name} is a reviewed label, so a sweep cannot change it.`
    : `${name} will serve this sweep's winners as soon as it ends, with no review.`;
  warning.textContent = `${effect} ${instead}`;
  warning.hidden = !name;
}

const option = (value, text = value) => html("option", { value }, text);

/** Adds the field for one of `SweepOptions` to the section that its schema names. */
function addOption(form, name, schema) {
  const { title, description, "x-section": section } = schema;
  const field = fieldFor(name, schema);
  nameField(name, title);
  const isBox = field.type === "checkbox";
  const label = html("label", { title: description }, isBox ? [field, title] : [title, field]);
  form.querySelector(`[data-${isBox ? "checks" : "fields"}=${section}]`).append(label);
  if (section === "model" && !isBox) perSource.push(name);
}

/** An empty field is not sent. One that is marked `data-json` holds true or false. */
function fieldFor(name, { anyOf, type, examples, default: fallback, "x-blank": blank }) {
  const types = anyOf?.map((each) => each.type) ?? [type];
  const placeholder = blank || String(fallback ?? "");
  if (type === "boolean") {
    return html("input", { name, type: "checkbox", value: "true", "data-json": "" });
  }
  if (types.includes("boolean")) {
    const choices = [option("", placeholder), option("true", "yes"), option("false", "no")];
    return html("select", { name, "data-json": "" }, choices);
  }
  if (examples) {
    const choices = examples.map((each) => option(each));
    return html("select", { name }, fallback == null && option("", placeholder), choices);
  }
  if (types.includes("string")) return html("input", { name, placeholder });
  const step = types.includes("number") && "any";
  return html("input", { name, placeholder, step, type: "number", min: 0 });
}

function showSource(form) {
  const { elements } = form;
  shownSource = elements.source.value;
  for (const name of perSource) elements[name].value = typed.get(shownSource)?.[name] ?? "";
  for (const part of form.querySelectorAll("[data-sources]")) {
    part.hidden = part.disabled = !part.dataset.sources.split(" ").includes(shownSource);
  }
  elements.model.required = shownSource === "model";
  edited(form);
}

/** An answer is about the form as it was, so any edit clears it. */
function edited(form) {
  edits++;
  launchKey = null;
  show(form, []);
  const own = perSource.map((name) => [name, form.elements[name].value]);
  typed.set(shownSource, Object.fromEntries(own));
  saveDraft(form, typed, perSource);
  warnOfLabel(form);
  const tokens = form.elements.tokens.value.split(/[,\s]+/).filter(Boolean);
  const read = tokens.length > 1 ? `${tokens.length} counts: ${tokens.join(" | ")}` : "";
  form.querySelector("#tokens-read").textContent = read;
}

function show(form, content) {
  const answer = form.querySelector("#answer");
  update(answer, content);
  if (answer.firstChild) answer.scrollIntoView({ block: "nearest" });
}

const refusal = (error) => note(inPageWords(error.message), "bad");

/** The server decodes the bytes, so that a file reads here as it does on the command line. */
async function read(form, field) {
  try {
    form.elements[field.dataset.into].value = (await upload(field, () => "v1/text")).text;
    edited(form);
  } catch (error) {
    show(form, refusal(error));
  }
}

function parseConfig(text) {
  try {
    // Python writes these into configs, though JSON has no such numbers.
    return JSON.parse(text.replace(/-?\bInfinity\b|\bNaN\b/g, "null"));
  } catch (error) {
    throw new Error(`The config is not valid JSON: ${error.message}`);
  }
}

function requestBody(form) {
  const body = {};
  for (const [name, value] of new FormData(form)) {
    const { type, dataset } = form.elements[name];
    if (name === "source" || !value.trim()) continue;
    if (name === "model") body.model = parseConfig(value);
    else if (type === "number") body[name] = Number(value);
    else body[name] = "json" in dataset ? JSON.parse(value) : value;
  }
  const { baseline_label: label, ...sent } = body;
  if (label && sent.baseline) {
    throw new Error("Give the deployed table as a label or as text, not both.");
  }
  const needed = { table: "text", log: "text", model: "model" }[shownSource];
  if (needed && !sent[needed]) {
    throw new Error("There is nothing to tune. Paste some text, or choose a file.");
  }
  return label ? { ...sent, baseline: `label:${label}` } : sent;
}

async function launch(body) {
  launchKey ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
  const headers = { "Idempotency-Key": launchKey };
  for (let attempt = 1; ; attempt++) {
    try {
      return await post("v1/sweeps", body, headers);
    } catch (error) {
      if (!(error instanceof NoAnswer)) throw error;
      if (attempt === ATTEMPTS) {
        throw new Error(`${error.message} The sweep may be queued: launching again makes no second.`);
      }
      await new Promise((resolve) => setTimeout(resolve, RETRY_PAUSE_MS));
    }
  }
}

async function submit(form, isPreview) {
  const buttons = form.querySelectorAll("button");
  const editsBefore = edits;
  for (const button of buttons) button.disabled = true;
  show(form, note("Asking the devices what they can run…"));
  try {
    if (isPreview) {
      const plan = await post("v1/sweeps", { ...requestBody(form), dry_run: true });
      if (edits === editsBefore) show(form, preview(plan));
    } else {
      location.hash = `#sweep/${(await launch(requestBody(form))).id}`;
      form.reset();
      typed.clear();
      showSource(form);
    }
  } catch (error) {
    show(form, refusal(error));
  }
  for (const button of buttons) button.disabled = false;
}

function preview(plan) {
  const layers = new Map();
  for (const shape of plan.shapes) {
    if (!layers.has(layerKey(shape))) layers.set(layerKey(shape), { ...shape, tokens: [] });
    layers.get(layerKey(shape)).tokens.push(shape.token);
  }
  const columns = [
    { title: "Layer", kind: "wide", cell: layerTitle },
    { title: "Kind", cell: (layer) => layerTraits(layer).join(", ") },
    { title: "Backend", cell: (layer) => layer.backend },
    { title: "Tokens", cell: (layer) => layer.tokens.join(", ") },
  ];
  const { warnings, remarks } = splitNotices(plan.notices);
  const unshown = layers.size - PREVIEWED_LAYERS;
  return html(
    "section",
    { class: "card" },
    html("h2", {}, `${counted(plan.shapes.length, "shape")} on ${plan.devices.join(", ")}`),
    [...new Set([...plan.warnings.map(inPageWords), ...warnings])].map((w) => note(w, "warning")),
    table(columns, [...layers.values()].slice(0, PREVIEWED_LAYERS), "cards"),
    unshown > 0 && note(`And ${count(unshown)} more.`),
    remarks.length > 0 && note(remarks.join("\n")),
  );
}
