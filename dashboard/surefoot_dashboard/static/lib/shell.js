// The bar at the top of every page.

import { api, report } from "./api.js";
import { $ } from "./dom.js";

$("#theme").addEventListener("click", () => {
  const dark = document.documentElement.dataset.theme === "dark";
  localStorage.setItem("theme", dark ? "light" : "dark");
  dispatchEvent(new StorageEvent("storage", { key: "theme" }));
});

$("#sign-out")?.addEventListener("click", () => {
  api("/session", { method: "DELETE" }).then(() => location.assign("/signin"), report);
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest("input, textarea, select, dialog")) return;
  const boxes = [...document.querySelectorAll("input[type=search]")];
  boxes.find((box) => box.offsetParent)?.focus();
  event.preventDefault();
});
