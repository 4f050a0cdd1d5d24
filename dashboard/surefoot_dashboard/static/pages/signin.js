// Trades a token, from the link or from the form, for a cookie.

import { api } from "../lib/api.js";
import { $, say } from "../lib/dom.js";

/** Only ever a page of this server. */
function destination(path) {
  const fallback = new URL("/", location.origin);
  const url = URL.canParse(path, fallback) ? new URL(path, fallback) : fallback;
  return url.origin === location.origin && url.protocol === location.protocol ? url : fallback;
}

// The fragment of the page that was asked for comes along with the redirect to here.
const asked = () => (new URLSearchParams(location.search).get("next") ?? "/") + location.hash;

async function signIn(token, next) {
  try {
    if (!/^[ -~]+$/.test(token)) throw new Error("That is not a token.");
    await api("/session", { method: "POST", headers: { Authorization: `Bearer ${token}` } });
    location.replace(destination(next));
  } catch (error) {
    say($("#refusal"), error.message);
  }
}

function followLink() {
  const link = new URLSearchParams(location.hash.slice(1));
  if (!link.has("token")) return;
  history.replaceState(null, "", location.pathname + location.search);
  signIn(link.get("token"), link.get("next") ?? asked());
}

$("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn($("#token").value.trim(), asked());
});
addEventListener("hashchange", followLink);
followLink();
