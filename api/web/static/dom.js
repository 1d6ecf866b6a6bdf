// Builds elements. Strings become text nodes and never markup, so users' text stays text.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Each column is `{title, cell(item), kind}`, where `kind` is its cells' class. */
export function table(columns, items) {
  const heading = ({ title, kind }) => html("th", { class: kind }, title);
  const row = (item) => columns.map(({ cell, kind }) => html("td", { class: kind }, cell(item)));
  return html(
    "table",
    {},
    html("thead", {}, html("tr", {}, columns.map(heading))),
    html(
      "tbody",
      {},
      items.map((item) => html("tr", {}, row(item))),
    ),
  );
}

export const pill = (status) => html("span", { class: `pill ${status}` }, status);

export const note = (text, kind = "") => html("p", { class: `note ${kind}` }, text);

/** Text in which `this` is code. */
export function prose(text = "") {
  return text.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));
}
