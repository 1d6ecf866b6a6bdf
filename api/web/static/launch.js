// The form that launches a sweep. Its choices come from the server's specification.

import { get, post } from "./api.js";
import { html, note, table } from "./dom.js";
import { layerKey, layerTitle, layerTraits } from "./format.js";
import { rememberNotices } from "./sweep.js";

const PREVIEWED_LAYERS = 50;

export async function setUpLaunch(form) {
  const { paths } = await get("openapi.json");
  const { properties } = paths["/v1/sweeps"].post.requestBody.content["application/json"].schema;
  for (const select of form.querySelectorAll("select")) {
    select.append(...properties[select.name].examples.map((name) => html("option", {}, name)));
  }
  form.elements.budget.placeholder = `${properties.budget.default}, or all`;
  showSource(form);
  form.addEventListener("change", async ({ target }) => {
    if (target.name === "source") showSource(form);
    if (target.files?.length)
      form.elements[target.dataset.into].value = await read(target.files[0]);
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    submit(form, event.submitter?.value === "preview");
  });
}

function showSource(form) {
  const source = form.elements.source.value;
  for (const part of form.querySelectorAll("[data-sources]")) {
    part.hidden = part.disabled = !part.dataset.sources.split(" ").includes(source);
  }
  form.elements.model.required = source === "model";
}

/** Spreadsheets and PowerShell save UTF-16, which `File.text` would garble. */
async function read(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2).join()];
  return new TextDecoder(encoding).decode(bytes);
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
    const { type } = form.elements[name];
    if (name === "source" || !value.trim()) continue;
    if (name === "model") body.model = parseConfig(value);
    else body[name] = type === "checkbox" || (type === "number" ? Number(value) : value);
  }
  return body;
}

async function submit(form, dryRun) {
  const answer = form.querySelector("#answer");
  const buttons = form.querySelectorAll("button");
  for (const button of buttons) button.disabled = true;
  answer.replaceChildren(note("Asking the devices what they can run…"));
  try {
    const result = await post("v1/sweeps", { ...requestBody(form), dry_run: dryRun });
    answer.replaceChildren(dryRun ? preview(result) : "");
    if (!dryRun) {
      rememberNotices(result.id, result.notices);
      location.hash = `#sweep/${result.id}`;
    }
  } catch (error) {
    answer.replaceChildren(note(error.message, "bad"));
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
    { title: "Layer", cell: layerTitle },
    { title: "Kind", cell: (layer) => layerTraits(layer).join(", ") },
    { title: "Backend", cell: (layer) => layer.backend },
    { title: "Tokens", cell: (layer) => layer.tokens.join(", ") },
  ];
  return html(
    "section",
    { class: "card" },
    html("h2", {}, `${plan.shapes.length} shapes on ${plan.devices.join(", ")}`),
    table(columns, [...layers.values()].slice(0, PREVIEWED_LAYERS)),
    layers.size > PREVIEWED_LAYERS && note(`And ${layers.size - PREVIEWED_LAYERS} more layers.`),
    plan.notices.length > 0 && note(plan.notices.join("\n")),
  );
}
