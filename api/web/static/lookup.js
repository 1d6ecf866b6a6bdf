// The config that serves one call, from measured and imported rows alike.

import { get } from "./api.js";
import { card, html, note } from "./dom.js";
import { showWith } from "./state.js";
import { filterFields, winnerTable } from "./winners.js";

const SIZES = {
  token: "Tokens",
  model_dim: "Hidden size",
  inter_dim: "Expert width",
  expert: "Experts",
  topk: "Top-k",
};

export async function lookUpView({ query }, stored) {
  const onsubmit = (event) => {
    event.preventDefault();
    showWith(event.currentTarget);
  };
  const sizeField = ([name, title]) => {
    const more = name === "inter_dim" ? { placeholder: "none for a router" } : { required: true };
    const field = html("input", { name, type: "number", min: 1, value: query[name], ...more });
    return html("label", {}, title, field);
  };
  return html(
    "div",
    { "data-key": "best" },
    html("h1", {}, "Look up a shape"),
    html("p", { class: "muted" }, "Sizes are one rank's, after any padding."),
    html(
      "form",
      { class: "card", onsubmit },
      html("div", { class: "fields" }, Object.entries(SIZES).map(sizeField)),
      html("div", { class: "fields" }, filterFields(await get("v1/filters"), query)),
      html("button", { class: "primary" }, "Look up"),
    ),
    query.token && (await answer(query, stored)),
  );
}

/** Where several winners match, each of them is shown. */
async function answer(query, stored) {
  const route = query.inter_dim ? "v1/best" : "v1/routers/best";
  try {
    const winners = await get(route, query).catch((error) => {
      if (!error.choices) throw error;
      return Promise.all(error.choices.map((filters) => get(route, { ...query, ...filters })));
    });
    return card("answer", winnerTable([winners].flat(), stored));
  } catch (error) {
    if (!error.status) throw error;
    return note(error.message, error.status === 404 ? "" : "bad");
  }
}
