// The page: it fetches one record at a time, and sends each verdict as it is given.

import { DocumentPane } from "./document.js";
import { element } from "./elements.js";
import { parse, pointerOf, same } from "./exact.js";
import { Field } from "./field.js";
import { PagesPane } from "./pages.js";

const $ = (id) => document.getElementById(id);
const pane = new DocumentPane($("document"), { onSelect: (quote, span) => act(() => fill(quote, span)), onPick: pick });
const pages = new PagesPane(
  { box: $("pages"), text: $("document"), menu: $("page-menu"), toggle: $("as-text") },
  { fetchImage: async (index) => (await call("POST", `records/${position}/page`, String(index))).blob(), onPick: pick },
);
const drafts = new Map(); // By position, the editors whose changes are not stored.
const given = new Set(); // The positions whose verdicts were given on this page, the latest last.
let job, schema, position, record, editor;
let target; // The field that selected text goes into.
let isBusy = false;

async function call(method, path, body) {
  const headers = { Authorization: `Bearer ${location.hash.slice(1)}` };
  const response = await fetch(`api/${path}`, { method, headers, body }).catch(() => {
    throw new Error("`structgen review` does not answer. Start it again, and open the address that it prints");
  });
  if (response.ok) return response;
  const { error, problems } = await response.json();
  throw Object.assign(new Error(error), { problems });
}

const ask = async (...request) => (await call(...request)).json();

function say(message, isError = false) {
  Object.assign($("status"), { textContent: message, className: isError ? "error" : "faint" });
}

// One thing at a time, so that a second key press cannot accept a record that is not yet on the screen.
async function act(action) {
  if (isBusy) return;
  document.body.ariaBusy = isBusy = true;
  try {
    await action();
  } catch (error) {
    say(`${error.message[0].toUpperCase()}${error.message.slice(1)}.`, true);
  } finally {
    document.body.ariaBusy = isBusy = false;
  }
}

async function start() {
  if (!JSON.rawJSON) throw new Error("this browser is too old to keep every digit of a number");
  job = await ask("GET", "job");
  schema = parse(job.schema);
  $("job").textContent = `${job.name}, ${job.is_audit ? "a random sample" : "the least sure first"}`;
  $("position").max = job.progress.total;
  showProgress(job.progress);
  await open(job.progress.next ?? 0);
}

function showProgress({ total, judged, unbroken }) {
  Object.assign($("meter"), { max: total, value: judged });
  $("progress").textContent = `${judged} of ${total} reviewed`;
  let advice = "";
  if (judged === total) {
    const then = job.is_audit ? "run structgen extract again with --max-error" : "the output holds every verdict";
    advice = `All are reviewed. Press Ctrl-C in the terminal, and ${then}.`;
  } else if (job.is_audit) {
    advice = `An audit counts only up to its first record without a verdict, which is record ${unbroken + 1}.`;
  }
  $("advice").textContent = advice;
}

async function open(wanted) {
  record = await ask("GET", `records/${wanted}`);
  position = wanted;
  $("position").value = position + 1;
  $("row").textContent = record.id;
  $("verdict").textContent = record.reviewed ?? "";
  $("failure").textContent = record.error ? `The extraction failed: ${record.error}. Fill the record in by hand.` : "";
  $("model").hidden = record.reviewed !== "corrected";
  $("model").lastChild.textContent = JSON.stringify(parse(record.model_value), null, 2);
  $("back").disabled = position === 0;
  $("next").disabled = position === job.progress.total - 1;
  pane.show(record.text);
  pages.show(record.pages, Boolean(record.text.trim()));
  edit(drafts.get(position) ?? editorOf(storedValue()));
  scrollTo(0, 0);
  const reported = fields().filter((field) => field.report);
  choose(reported.sort((one, other) => one.report.confidence - other.report.confidence)[0]);
  if (record.has_image) pane.show("", await (await call("GET", `records/${position}/image`)).blob());
}

const storedValue = () => (record.value === null ? undefined : parse(record.value));
const fields = () => Array.from(editor.walk(), ([field]) => field);

// An editor of a value. Where that agrees with the stored record, its fields show the model's reports.
function editorOf(value, asJson = false) {
  const made = Object.assign(new Field(schema, asJson ? true : schema, value), { asJson });
  const reports = new Map(record.fields.map((report) => [report.pointer, report]));
  const stored = storedValue();
  for (const [field, path] of made.walk()) {
    const report = reports.get(pointerOf(path));
    if (report && same(field.first, path.reduce((inner, key) => inner?.[key], stored))) field.attach(report);
  }
  return made;
}

function edit(made) {
  editor = made;
  aim(undefined);
  $("editor").replaceChildren(editor.element);
  $("as-json").ariaPressed = editor.asJson;
  $("as-json").textContent = editor.asJson ? "Edit as a form" : "Edit as JSON";
  refresh();
}

function refresh() {
  const isDraft = drafts.has(position);
  $("accept").firstChild.textContent = isDraft ? "Save" : "Accept";
  $("undo").disabled = !isDraft && !record.reviewed && !given.size;
  const sources = fields().map((field) => field.source);
  pane.mark(sources);
  pages.mark(sources);
  if (target) choose(target);
}

function choose(field) {
  pages.choose(field, pane.marks.some(({ keys }) => keys.includes(field)));
  pane.choose(field);
}

function aim(field) {
  target?.element.classList.remove("target");
  target = field;
  target?.element.classList.add("target");
  if (target) choose(target);
}

// A click on a mark leads to its field, unless it is the start of selecting a word for another.
function pick(field) {
  if (target) return;
  choose(field);
  field.element.scrollIntoView({ block: "nearest" });
}

async function fill(quote, span) {
  const [field, path] = [...editor.walk()].find(([one]) => one === target) ?? [];
  if (!field?.box || field.typed.type === "json") return;
  const { value } = await ask("POST", `records/${position}/meaning`, JSON.stringify({ path, quote }));
  field.fill(parse(value), span);
  field.input.focus(); // The person may type on, and those letters must not be taken as commands.
}

// The editor's value. A box of JSON that cannot be read is pointed out.
function entered() {
  for (const field of fields()) field.complain("");
  for (const field of fields().filter(({ form }) => form?.type === "json")) {
    try {
      field.read();
    } catch (error) {
      field.complain(error.message);
      throw new Error("a field does not hold JSON");
    }
  }
  return editor.read();
}

function showProblems(problems) {
  const byPointer = [...editor.walk()].map(([field, path]) => [pointerOf(path), field]);
  for (const { pointer, message } of problems) {
    const [own, field] = byPointer.findLast(([outer]) => `${pointer}/`.startsWith(`${outer}/`));
    field.complain(`${field.problem.textContent} ${own === pointer ? "" : `${pointer}: `}${message}`.trim());
  }
  const first = fields().find((field) => field.problem.textContent);
  first.input?.focus();
  first.problem.scrollIntoView({ block: "nearest" });
}

async function accept() {
  const progress = await ask("PUT", `records/${position}/verdict`, JSON.stringify(entered() ?? null)).catch((error) => {
    if (error.problems) showProblems(error.problems);
    throw error;
  });
  drafts.delete(position);
  given.delete(position);
  given.add(position);
  showProgress(progress);
  say(`Record ${position + 1} is stored.`);
  await open(progress.next ?? position);
}

// Drop this record's changes that are not stored. Without any, take back its verdict, or else the last one given.
async function undo() {
  if (drafts.delete(position)) {
    say("The changes are dropped.");
    return open(position);
  }
  const wanted = record.reviewed ? position : [...given].at(-1);
  const { reviewed, value } = await ask("GET", `records/${wanted}`);
  showProgress(await ask("DELETE", `records/${wanted}/verdict`));
  given.delete(wanted);
  await open(wanted);
  if (reviewed === "corrected" && !drafts.has(position)) {
    drafts.set(position, editorOf(parse(value)));
    edit(drafts.get(position));
  }
  say(`Record ${position + 1} has no verdict now.${drafts.has(position) ? " Undo again to drop your changes too." : ""}`);
}

async function move(wanted) {
  say(drafts.has(position) ? `Record ${position + 1} has changes that are not stored.` : "");
  await open(Math.max(0, Math.min(wanted, job.progress.total - 1)));
}

async function download() {
  const href = URL.createObjectURL(await (await call("GET", "labels")).blob());
  element("a", { href, download: "labels.jsonl" }).click();
}

function switchEditor() {
  edit(editorOf(entered(), !editor.asJson));
  if (drafts.has(position)) drafts.set(position, editor);
}

const actions = { accept, undo, download, next: () => move(position + 1), back: () => move(position - 1), "as-json": switchEditor };
for (const [id, action] of Object.entries(actions)) $(id).onclick = () => editor && act(action);
$("position").onchange = () => editor && act(() => move(Math.floor($("position").value) - 1));
$("position").onkeydown = (event) => event.key === "Enter" && event.target.blur(); // So that the keys work again.

$("editor").addEventListener("edit", () => {
  drafts.set(position, editor);
  refresh();
});
addEventListener("focusin", (event) => editor && aim(fields().findLast((field) => field.element.contains(event.target))));
addEventListener("mousedown", (event) => event.target.closest("#document, #editor, #as-text") || aim(undefined));
addEventListener("beforeunload", (event) => drafts.size && event.preventDefault());
addEventListener("hashchange", () => location.reload()); // A new run on the same port has a new token.

const KEYS = { a: "accept", n: "next", arrowright: "next", b: "back", arrowleft: "back", u: "undo" };
addEventListener("keydown", (event) => {
  const hasControl = event.ctrlKey || event.metaKey;
  if (event.key === "Escape") {
    document.activeElement.blur();
    return aim(undefined);
  }
  const isTyping = event.target.matches("textarea, input, select");
  const id = hasControl ? event.key === "Enter" && "accept" : !isTyping && !event.altKey && KEYS[event.key.toLowerCase()];
  if (!id) return;
  event.preventDefault();
  if (!event.repeat || id === "next" || id === "back") $(id).click();
});

act(start);
