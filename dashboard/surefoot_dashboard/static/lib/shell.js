// The bar at the top of every page.

import { api } from "./api.js";
import { $, h } from "./dom.js";
import { empty } from "./widgets.js";

const ACTIONS = "[data-action], [data-add], [data-remove], [type=submit]";
const A_YEAR = 365 * 86400;

$("#theme").addEventListener("click", () => {
  const dark = document.documentElement.dataset.theme === "dark";
  localStorage.setItem("theme", dark ? "light" : "dark");
  dispatchEvent(new StorageEvent("storage", { key: "theme" }));
});

$("#sign-out")?.addEventListener("click", async ({ currentTarget: { dataset } }) => {
  // biome-ignore lint/suspicious/noDocumentCookie: cookieStore needs HTTPS
  document.cookie = `${dataset.cookie}=1; path=/; max-age=${A_YEAR}; samesite=lax`;
  sessionStorage.clear();
  try {
    await api("/session", { method: "DELETE" });
    location.assign("/signin");
  } catch {
    const why = "The server cannot be reached. It will ask this browser for a token again.";
    $("main").hidden = true;
    $(".account").hidden = true;
    document.body.append(empty("Signed out", h("p", why)));
  }
});

// By a second click, or while a key is held, Pause has turned into Resume.
for (const type of ["click", "keydown"]) {
  const ignoreRepeats = (event) => {
    const repeated = event.detail > 1 || (event.repeat && event.key === "Enter");
    if (!repeated || !event.target.closest(ACTIONS)) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener(type, ignoreRepeats, { capture: true });
}

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest("input, textarea, select, dialog")) return;
  const boxes = [...document.querySelectorAll("input[type=search]")];
  boxes.find((box) => box.offsetParent)?.focus();
  event.preventDefault();
});
