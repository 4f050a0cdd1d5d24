// The form for a job or a sweep. The server checks it, and each error shows beside its cause.

import { specText } from "../job/records.js";
import { api, Refused, report } from "../lib/api.js";
import { $, h, on, render } from "../lib/dom.js";

const JOB = `entrypoint: train.py
workers: 1..2
params:
  lr: 1e-3
`;
const SWEEP = `entrypoint: train.py
search:
  metric: loss
  goal: minimize
  trials: 12
  params:
    lr: {min: 1e-5, max: 0.1, log: true}
`;

const form = $("#submit");
const spec = $("#spec");
const asked = new URLSearchParams(location.search);
const DRAFT = `spec${location.search}`; // {text, sent}, which outlasts Back and signing in again
let badLines = [];
let attempt; // stays the same until the form changes, so sending it twice makes one job

function edited() {
  attempt = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const lines = spec.value.split("\n");
  render(
    $("#gutter"),
    lines.map((_, i) => h("div", { class: badLines.includes(i) ? "bad" : null }, i + 1)),
  );
  spec.rows = Math.max(10, lines.length + 1);
}

function selectLine(index) {
  const lines = spec.value.split("\n");
  const start = lines.slice(0, index).reduce((sum, line) => sum + line.length + 1, 0);
  spec.focus();
  spec.setSelectionRange(start, start + (lines[index]?.length ?? 0));
}

function showErrors(found) {
  const lineOf = ({ line = 0 }) => line - 1;
  const errors = found.toSorted((a, b) => lineOf(a) - lineOf(b));
  const place = ({ field }) =>
    field ? (["code", "secrets"].includes(field) ? field : "spec") : "other";
  const item = (error) => {
    const line = place(error) === "spec" ? lineOf(error) : -1;
    const link =
      line >= 0 && h("button.quiet", { type: "button", "data-line": line }, `Line ${line + 1}`);
    return h("li", link, error.field && [h("code", error.field), ": "], error.message);
  };
  for (const name of ["code", "spec", "secrets", "other"]) {
    const own = errors.filter((error) => place(error) === name);
    render($(`#${name}-errors`), own.map(item));
    form.elements[name]?.setAttribute("aria-invalid", own.length > 0);
  }
  badLines = errors.filter((error) => place(error) === "spec").map(lineOf);
  if (errors.some(({ field }) => field === "secrets") && !$("#secrets input")) addSecret();
}

function addSecret() {
  $("#secrets").append($("#secret").content.cloneNode(true));
  $("#secrets > :last-child input").focus();
}

/** A browser reads a chosen file only as it was then, and calls anything else a network error. */
async function chosenFile() {
  const [file] = form.elements.code.files;
  try {
    await file.slice(0, 1).arrayBuffer();
    return file;
  } catch {
    form.elements.code.value = "";
    const message = `${file.name} has changed on disk since it was chosen. Choose it again.`;
    throw new Refused({ status: 422, errors: [{ field: "code", message }] });
  }
}

function keepDraft(sent = false) {
  sessionStorage.setItem(DRAFT, JSON.stringify({ text: spec.value, sent }));
}

async function firstSpec() {
  const draft = JSON.parse(sessionStorage.getItem(DRAFT));
  const cameBack = performance.getEntriesByType("navigation")[0].type !== "navigate";
  if (draft && (cameBack || !draft.sent)) return draft.text;
  if (asked.has("like")) return specText(asked.get("like")).catch((error) => report(error) ?? JOB);
  return asked.has("sweep") ? SWEEP : JOB;
}

async function send() {
  const secrets = [...$("#secrets").children]
    .map((row) => [...row.querySelectorAll("input")].map(({ value }) => value))
    .filter(([name]) => name);
  const body = new FormData();
  body.set("spec", new Blob([spec.value]), "job.yaml"); // as text, its line ends would be rewritten
  body.set("code", await chosenFile());
  body.set("secrets", JSON.stringify(Object.fromEntries(secrets)));
  const post = async (path) => {
    const { id } = await api(path, {
      method: "POST",
      body,
      headers: { "Idempotency-Key": attempt },
    });
    keepDraft(true);
    location.assign(`${path}/${id}`);
  };
  // Only the server reads YAML, so a wrong guess is put right by its refusal.
  const paths = /^search\s*:/m.test(spec.value) ? ["/sweeps", "/jobs"] : ["/jobs", "/sweeps"];
  await post(paths[0]).catch((error) => {
    if (
      !error.errors?.some(({ field, message }) => field === "search" && message.includes(paths[1]))
    )
      throw error;
    return post(paths[1]);
  });
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const button = $("[type=submit]", form);
  button.disabled = true;
  showErrors([]);
  try {
    await send();
  } catch (error) {
    showErrors(error.errors?.length ? error.errors : [{ message: error.message }]);
    if (error.status < 500) edited();
    if (badLines[0] >= 0) selectLine(badLines[0]);
  }
  button.disabled = false;
});
form.addEventListener("input", edited);
spec.addEventListener("input", () => keepDraft());
form.elements.code.addEventListener("change", ({ target }) => {
  const name = target.files[0]?.name;
  if (/^[\w.-]+\.py$/.test(name))
    spec.value = spec.value.replace(/^(entrypoint: )train\.py$/m, `$1${name}`);
});
on(form, "click", "[data-line]", ({ dataset }) => selectLine(Number(dataset.line)));
$("#add-secret").addEventListener("click", addSecret);

edited();
const first = await firstSpec();
spec.value ||= first; // unless something was typed meanwhile
edited();
