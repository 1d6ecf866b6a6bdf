// Builds elements, and updates the page in place from newly built ones.
// Strings become text nodes and never markup, so users' text stays text.

const HANDLERS = ["onclick", "onchange", "onsubmit"];

const nodes = (children) => [children].flat(Infinity).filter((child) => child || child === 0);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...nodes(children));
  return element;
}

const isAlike = (shown, fresh) =>
  shown.nodeName === fresh.nodeName && shown.dataset?.key === fresh.dataset?.key;

/**
 * Makes `parent` show `children`. A node that is there already is changed and not replaced, so
 * that a click in progress, the focus, typed text and scroll positions all survive a poll.
 * Nodes are matched in order, by tag and `data-key`.
 */
export function update(parent, children) {
  const wanted = html("template");
  wanted.append(...nodes(children));
  let next = parent.firstChild;
  for (const fresh of [...wanted.childNodes]) {
    let shown = next;
    while (shown && !isAlike(shown, fresh)) shown = shown.nextSibling;
    if (!shown) {
      parent.insertBefore(fresh, next);
      continue;
    }
    removeUpTo(next, shown);
    next = shown.nextSibling;
    copyInto(shown, fresh);
  }
  removeUpTo(next, null);
}

function removeUpTo(first, end) {
  for (let node = first, following; node !== end; node = following) {
    following = node.nextSibling;
    node.remove();
  }
}

function copyInto(shown, fresh) {
  if (shown.nodeType === Node.TEXT_NODE) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
    return;
  }
  for (const name of shown.getAttributeNames()) {
    // Whether a `details` is open is the user's choice.
    if (!fresh.hasAttribute(name) && name !== "open") shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  for (const name of HANDLERS) shown[name] = fresh[name];
  const chosen = shown.value;
  update(shown, [...fresh.childNodes]);
  // A list whose options change picks another by itself.
  if (shown.nodeName === "SELECT") shown.value = chosen;
}

export function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Each column is `{title, cell(item), kind}`, where `kind` is its cells' class. */
export function table(columns, items, kind) {
  const heading = ({ title, kind }) => html("th", { class: kind }, title);
  const row = (item) =>
    columns.map(({ title, cell, kind }) =>
      html("td", { class: kind, "data-title": title || null }, cell(item)),
    );
  return html(
    "table",
    { class: kind },
    html("thead", {}, html("tr", {}, columns.map(heading))),
    html(
      "tbody",
      {},
      items.map((item) => html("tr", {}, row(item))),
    ),
  );
}

export const pill = (status) =>
  html("span", { class: `pill ${status.replaceAll(" ", "-")}` }, status);

export const note = (text, kind = "") =>
  html("p", { class: `note ${kind}`, "data-key": "note" }, text);

export const trait = (text, kind = "") => html("span", { class: `trait ${kind}` }, text);

export const card = (key, ...children) =>
  html("section", { class: `card ${key}`, "data-key": key }, children);

/** A link to a view, such as `link("label", { name }, "prod")`. */
export const link = (view, query, text, kind) =>
  html("a", { href: `#${view}?${new URLSearchParams(query)}`, class: kind }, text);

export const figure = (name, value, remark, kind = "") =>
  html(
    "div",
    { class: "card" },
    html("dt", {}, name),
    html("dd", { class: kind }, value),
    html("small", {}, remark),
  );

/** A labelled `select`. Each of `choices` is a value, or a value with its text. */
export function choice(title, name, choices, chosen) {
  const options = choices.map((each) => {
    const [value, text = value] = [each].flat();
    return html("option", { value, selected: String(value) === chosen }, text);
  });
  return html("label", {}, title, html("select", { name }, options));
}

/** Text in which `this` is code. */
export function prose(text = "") {
  return text.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));
}
