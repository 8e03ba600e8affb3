// Showing what is wrong with the schema.

import {mark, reveal} from "./editor.js";
import {$, element} from "./elements.js";
import {JsonFault, locate, placesOf} from "./places.js";
import {call} from "./server.js";

async function problemsOf(text, signal) {
  let places;
  try {
    places = placesOf(text);
  } catch (error) {
    if (!(error instanceof JsonFault)) throw error;
    return [{message: text.trim() ? `not JSON: ${error.message}` : "The schema is empty.", span: error.span, isError: true}];
  }
  const report = await call("check", {json_schema: text}, signal);
  const problem = (isError) => ({message, pointer}) => ({message, span: pointer && locate(places, pointer), isError});
  return [...report.errors.map(problem(true)), ...report.warnings.map(problem(false))];
}

export function clearProblems() {
  $("problems").replaceChildren();
  mark("schema");
}

/** Show the schema's problems, unless it is edited in the meantime, and return whether it can be used. */
export async function checkSchema(signal) {
  const text = $("schema").value;
  const problems = await problemsOf(text, signal);
  const errors = problems.filter(({isError}) => isError);
  if ($("schema").value === text) {
    $("problems").replaceChildren(...problems.map(({message, span, isError}) => {
      const line = span ? `Line ${text.slice(0, span.start).split("\n").length}: ` : "";
      const onclick = () => reveal("schema", ".fault", true);
      return element("li", {className: isError ? "error" : "faint", onclick}, line + message);
    }));
    mark("schema", errors.filter(({span}) => span).map(({span}) => ({...span, kind: "fault"})));
  }
  return !errors.length;
}
