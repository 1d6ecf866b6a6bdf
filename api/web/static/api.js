// Requests to the server. One that lacks the token waits until the user has given it.

const TOKEN = "moetune token";
let signingIn = null;

function signIn(wasRefused) {
  signingIn ??= new Promise((resolve) => {
    const dialog = document.getElementById("sign-in");
    const field = dialog.querySelector("input");
    document.getElementById("refused").hidden = !wasRefused;
    dialog.onclose = () => {
      sessionStorage.setItem(TOKEN, field.value);
      field.value = "";
      signingIn = null;
      resolve();
    };
    dialog.showModal();
  });
  return signingIn;
}

export async function request(path, options = {}) {
  const token = sessionStorage.getItem(TOKEN);
  const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.status === 401) {
    if (token === sessionStorage.getItem(TOKEN)) await signIn(Boolean(token));
    return request(path, options);
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.detail ?? `The server answered ${response.status}.`);
}

export const get = async (path) => (await request(path)).json();

export async function post(path, body) {
  const headers = { "Content-Type": "application/json" };
  return (await request(path, { method: "POST", headers, body: JSON.stringify(body) })).json();
}
