// The files that can be exported, each with the line that installs it.

import { get, request } from "./api.js";
import { card, html, note, trait } from "./dom.js";
import { action } from "./state.js";
import { inPageWords } from "./wording.js";

const BLOB_LIFETIME_MS = 60_000;
// Letters, digits and signs of any script are safe in a file's name, and in a shell.
const UNFIT_FOR_NAMES = /[^\p{L}\p{M}\p{N}\p{So}_.]+/gu;
const LONGEST_TAG = 50;
const OPEN_WARNINGS = 3;

// What came with each download that was too large for the list to examine.
const lateNotes = new Map();

/** `tag` goes into the saved files' names, so that one download does not pass for another. */
export async function downloads(filters, tag, stored) {
  const files = await get("v1/export", { ...filters, all: true });
  if (!files.length) return note("There is nothing to download yet.");
  const version = JSON.stringify([stored.imports, stored.history, stored.sweeps.length]);
  return card(
    "downloads",
    files.map((file) => offer(file, savedName(file, tag, files), `${file.url} ${version}`)),
  );
}

function savedName({ name, patched, backend }, tag, files) {
  const isShared = files.some((other) => other.name === name && other.backend !== backend);
  const parts = [isShared && backend, tag, patched && "patched"]
    .filter(Boolean)
    .map((part) => [...part.replace(UNFIT_FOR_NAMES, "-")].slice(0, LONGEST_TAG).join(""));
  return name.replace(/(?=\.[^.]*$)|$/, parts.map((part) => `-${part}`).join(""));
}

/** The commands in the text become code, which one click selects. */
function installLine(text) {
  const parts = text.split(/(?<=: )((?:export |unzip |moetune |optuna-|[A-Z_]+=).*?)(?=\. |$)/);
  return parts.map((part, index) => (index % 2 ? html("code", {}, part) : part));
}

function offer(file, name, key) {
  const href = file.url.slice(1);
  const { install, warnings } = lateNotes.get(key) ?? file;
  const renamed = install.replace(/(?<=\$PWD\/|unzip )[\w.]*\w/g, (said) =>
    said === file.name ? name : said,
  );
  const notes = warnings.map((warning) => note(inPageWords(warning), "warning"));
  // A plain link could not send the token.
  const save = action("Download", async () => {
    const response = await request(href);
    const header = (title) => decodeURIComponent(response.headers.get(`Moetune-${title}`) ?? "");
    const blob = URL.createObjectURL(await response.blob());
    html("a", { href: blob, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(blob), BLOB_LIFETIME_MS);
    if (file.is_whole) return;
    const said = header("Warnings").split("\n").filter(Boolean);
    lateNotes.set(key, { install: header("Install"), warnings: said });
  });
  return [
    html("a", { class: "button", href, onclick: save, "data-key": href }, name),
    html(
      "div",
      {},
      trait(file.backend),
      file.patched && trait("patched"),
      html("span", { class: "install" }, installLine(renamed)),
      notes.slice(0, OPEN_WARNINGS),
      notes.length > OPEN_WARNINGS &&
        html(
          "details",
          {},
          html("summary", {}, `And ${notes.length - OPEN_WARNINGS} more`),
          notes.slice(OPEN_WARNINGS),
        ),
    ),
  ];
}
