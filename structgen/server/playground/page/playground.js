// The page's state, and what each of the user's actions does to it.

import {asCurl, asPython} from "./calls.js";
import {fill, mark, reveal} from "./editor.js";
import {$, element, say} from "./elements.js";
import {showRecord} from "./record.js";
import {load, save} from "./saved.js";
import {checkSchema, clearProblems} from "./schema.js";
import {KeyError, call, stream} from "./server.js";

const CHECK_DELAY_MS = 400;
const COPIED_MS = 4000;
const MAX_FILE_CHARS = 1_000_000;  // Typing in a longer text would freeze the page.
const NO_RECORD = {text: "", fields: [], partial: false};

let images = [];  // As data: URLs.
let record = NO_RECORD;
let recordBody = null;  // The request that the record answers.
let needsKey = false;
let running = null, reading = null, checking = null;  // An AbortController for each thing that is under way.
let checkTimer = 0, copiedTimer = 0;

/** The body for /extract. The schema goes as text: parsing it here would reorder keys and round large numbers. */
const requestBody = () => ({text: $("text").value, json_schema: $("schema").value, ...(images.length && {images})});

function isCurrent(body) {
  const now = requestBody();
  return ["text", "json_schema", "images"].every((name) => body[name] === now[name]);
}

function report(id, error) {
  say(id, error.message, true);
  if (error instanceof KeyError) {
    needsKey = true;
    $("key").ariaInvalid = "true";
    $("key").focus();
  }
}

// ---- Edits

/** Say if the output is not what it seems, and keep it over a reload if it is whole. */
function judgeRecord() {
  const isOld = record.text && !isCurrent(recordBody);
  const isCut = record.partial && !running;
  $("caveat").textContent = isCut ? "Unfinished, and not validated" : isOld ? "From before your last edit" : "";
  save("record", record.text && !record.partial ? {record, isOld} : null);
}

/** Take away every message that an edit may have made untrue. */
function edited() {
  if (!running) say("status");
  say("copied");
  $("call").hidden = true;
  judgeRecord();
}

function textEdited() {
  mark("text");
  save("text", $("text").value);
  if (!reading) say("file-status");
  edited();
}

function checkSoon() {
  clearTimeout(checkTimer);
  checking?.abort();
  const {signal} = (checking = new AbortController());
  // A failure to reach the server shows when the user runs the schema.
  checkTimer = setTimeout(() => checkSchema(signal).catch(() => {}), CHECK_DELAY_MS);
}

function schemaEdited() {
  clearProblems();
  save("schema", $("schema").value);
  checkSoon();
  edited();
}

function keyEdited() {
  if ($("key").ariaInvalid && !reading) say("file-status");
  $("key").ariaInvalid = null;
  checkSoon();
  edited();
}

function setImages(urls) {
  images = urls;
  $("images").replaceChildren(...urls.map((src, index) => element("img", {src, alt: `Image ${index + 1}`})));
  $("attached").hidden = !urls.length;
  save("images", urls);
}

// ---- Files

async function openDocument(file) {
  reading?.abort();
  const mine = (reading = new AbortController());
  say("file-status", `Reading ${file.name}…`);
  try {
    const converted = await call(`convert?name=${encodeURIComponent(file.name)}`, file, mine.signal);
    if (converted.text.length > MAX_FILE_CHARS) {
      throw new Error(`${file.name} has over ${MAX_FILE_CHARS.toLocaleString("en")} characters. Use \`structgen extract\` for it.`);
    }
    fill("text", converted.text);
    setImages(converted.images);
    textEdited();
    say("file-status", [`Read ${file.name}.`, ...converted.notices].join("\n"));
  } catch (error) {
    if (!mine.signal.aborted) report("file-status", error);
  }
  if (reading === mine) reading = null;
}

async function openSchema(file) {
  fill("schema", await file.text());
  schemaEdited();
}

/** The editor that a dragged file is for. Dragged text is left to the browser. */
function dropTarget(event) {
  if (!event.dataTransfer.types.includes("Files")) return null;
  event.preventDefault();
  return $("schema-editor").contains(event.target) ? $("schema-editor") : $("text-editor");
}

function outline(target) {
  for (const editor of document.querySelectorAll(".editor")) editor.classList.toggle("drop-target", editor === target);
}

function drop(event) {
  const target = dropTarget(event), {files, items} = event.dataTransfer;
  outline(null);
  if (!target) return;
  if (files.length !== 1 || items[0].webkitGetAsEntry()?.isDirectory) {
    return say("file-status", "Drop one file at a time. For many, there is `structgen extract FOLDER`.", true);
  }
  (target === $("schema-editor") ? openSchema : openDocument)(files[0]);
}

// ---- Running

async function mayRun(signal) {
  if (reading) throw new Error("The file is still being read.");
  if (!$("text").value.trim() && !images.length) {
    $("text").focus();
    throw new Error("The text is empty. Type one, or choose a file.");
  }
  if (!await checkSchema(signal)) {
    reveal("schema", ".fault", true);
    throw new Error("Mend the schema first.");
  }
}

async function extract(signal) {
  const body = requestBody();
  await mayRun(signal);
  const began = performance.now();
  [record, recordBody] = [NO_RECORD, body];
  showRecord(record, $("text").value);
  judgeRecord();
  for await (record of stream("extract", body, signal)) $("output").textContent = record.text;
  showRecord(record, body.text);
  say("status", isCurrent(body) ? `Valid. Extracted in ${((performance.now() - began) / 1000).toFixed(1)} s.` : "");
  if (!document.activeElement.matches("textarea")) $("output").scrollIntoView({block: "nearest"});
}

function setRunning(controller) {
  running = controller;
  $("run").ariaDisabled = String(Boolean(running));  // Unlike `disabled`, this leaves the focus on it.
  $("stop").disabled = !running;
}

async function run() {
  if (running) return;
  clearTimeout(checkTimer);
  setRunning(new AbortController());
  say("status", "Running…");
  try {
    await extract(running.signal);
  } catch (error) {
    if (running.signal.aborted) say("status", "Stopped.");
    else report("status", error);
  }
  setRunning(null);
  judgeRecord();
}

// ---- Copying the call

async function copy(render) {
  clearTimeout(copiedTimer);
  try {
    JSON.parse($("schema").value);
  } catch {
    return say("copied", "Mend the schema first.", true);
  }
  Object.assign($("call"), {textContent: render(requestBody(), needsKey || Boolean($("key").value)), hidden: false});
  try {
    await navigator.clipboard.writeText($("call").textContent);
    say("copied", "Copied.");
  } catch {  // Browsers offer the clipboard only to localhost and HTTPS.
    getSelection().selectAllChildren($("call"));
    say("copied", "Selected; copy it with Ctrl+C.");
  }
  copiedTimer = setTimeout(() => say("copied"), COPIED_MS);
}

// ---- Starting

$("text").oninput = textEdited;
$("schema").oninput = schemaEdited;
$("key").oninput = keyEdited;
$("choose").onclick = () => $("file").click();
$("file").onchange = () => {
  if ($("file").files.length) openDocument($("file").files[0]);
  $("file").value = "";  // So that the same file can be chosen again.
};
$("remove-images").onclick = () => {
  setImages([]);
  textEdited();
};
$("run").onclick = run;
$("stop").onclick = () => running?.abort();
$("copy-curl").onclick = () => copy(asCurl);
$("copy-python").onclick = () => copy(asPython);
document.ondragover = (event) => outline(dropTarget(event));
document.ondragleave = () => outline(null);
document.ondrop = drop;
document.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.repeat) run();
};

for (const id of ["text", "schema"]) fill(id, load(id) ?? $(id).value);
setImages(load("images") ?? []);
if (load("schema") !== null) checkSoon();
const kept = load("record");
if (kept) {
  // A record's marks hold only for its own text, which may have been too large to keep.
  const isOld = kept.isOld || load("text") === null;
  [record, recordBody] = [kept.record, isOld ? {text: null} : requestBody()];
  showRecord(record, recordBody.text ?? "");
  judgeRecord();
}
save("text", $("text").value);
