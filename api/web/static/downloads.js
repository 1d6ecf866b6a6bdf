// The files that can be exported, each with the line that installs it.

import { get, request } from "./api.js";
import { html, note } from "./dom.js";

const BLOB_LIFETIME_MS = 60_000;

export async function downloads(filters) {
  const files = await get(`v1/export?${new URLSearchParams(filters)}`);
  if (!files.length) return note("There is nothing to download yet.");
  return html("section", { class: "card downloads" }, files.map(offer));
}

/** The commands in the text become code, which one click selects. */
function installLine(text) {
  const parts = text.split(/(?<=: )((?:export |unzip |[A-Z_]+=).*?)(?=\. |$)/);
  return parts.map((part, index) => (index % 2 ? html("code", {}, part) : part));
}

function offer(file) {
  const href = file.url.slice(1);
  const about = html(
    "div",
    {},
    html("span", { class: "trait" }, file.backend),
    file.patched && html("span", { class: "trait" }, "patched"),
    html("span", { class: "install" }, installLine(file.install)),
    file.warnings.map((warning) => note(warning, "warning")),
  );
  // A plain link could not send the token.
  const save = async (event) => {
    event.preventDefault();
    try {
      const blob = URL.createObjectURL(await (await request(href)).blob());
      html("a", { href: blob, download: file.name }).click();
      setTimeout(() => URL.revokeObjectURL(blob), BLOB_LIFETIME_MS);
    } catch (error) {
      about.append(note(error.message, "bad"));
    }
  };
  return [html("a", { class: "button", href, onclick: save }, file.name), about];
}
