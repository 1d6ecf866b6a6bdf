// Requests to the server. One that lacks the token waits until the user has given it.

const TOKEN = "moetune token";
const SENDABLE = /^[ -~]+$/;
// Planning a sweep or building a large export can take minutes.
const PATIENCE_MS = 600_000;
let signingIn = null;

/** The server gave no answer, so what was asked of it may or may not have happened. */
export class NoAnswer extends Error {}

function storedToken() {
  const token = sessionStorage.getItem(TOKEN);
  return SENDABLE.test(token ?? "") ? token : null;
}

/** Asks for a token. `reason` is the id of the note that says why, if there is one. */
function signIn(reason) {
  signingIn ??= new Promise((resolve) => {
    const dialog = document.getElementById("sign-in");
    const field = dialog.querySelector("input");
    for (const note of dialog.querySelectorAll(".note")) note.hidden = note.id !== reason;
    dialog.onclose = () => {
      if (dialog.returnValue) sessionStorage.setItem(TOKEN, field.value);
      else if (reason !== "read-only") sessionStorage.removeItem(TOKEN);
      field.value = dialog.returnValue = "";
      signingIn = null;
      resolve();
    };
    dialog.showModal();
  });
  return signingIn;
}

/** Throws an error that has the server's `status`, `field` and other details. */
export async function request(path, { patience = PATIENCE_MS, ...options } = {}) {
  const token = storedToken();
  const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${token}` }) };
  const signal = AbortSignal.timeout(patience);
  const response = await fetch(path, { ...options, headers, signal }).catch(noAnswer);
  if (response.status === 401) {
    if (token === storedToken()) await signIn(token && "refused");
    return request(path, { patience, ...options });
  }
  if (response.headers.get("WWW-Authenticate")?.includes("insufficient_scope")) {
    if (token === storedToken()) await signIn("read-only");
    if (token !== storedToken()) return request(path, { patience, ...options });
  }
  if (response.ok) return response;
  const { detail, ...problem } = await response.json().catch(() => ({}));
  const kind = detail ? Error : NoAnswer;
  const error = new kind(detail ?? `The server answered ${response.status}.`);
  throw Object.assign(error, problem, { status: response.status });
}

function noAnswer() {
  throw new NoAnswer("The server does not answer.");
}

const json = async (path, options) => (await request(path, options)).json().catch(noAnswer);

export const get = (path, query = {}, options = {}) =>
  json(`${path}?${new URLSearchParams(query)}`, options);

export const post = (path, body, headers = {}) =>
  json(path, {
    method: "POST",
    headers: { "Content-Type": "application/json", ...headers },
    body: JSON.stringify(body),
  });

export const remove = (path, query, headers) =>
  json(`${path}?${new URLSearchParams(query)}`, { method: "DELETE", headers });

/** Sends the chosen file's bytes, and empties the field so that it can be chosen again. */
export async function upload(field, path) {
  const [file] = field.files;
  const body = await file.arrayBuffer();
  field.value = "";
  return json(path(file.name), { method: "POST", body });
}
