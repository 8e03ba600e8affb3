// Showing a record: its JSON, its fields, and where they stand in the text.

import {mark, reveal} from "./editor.js";
import {$, element} from "./elements.js";

/** Turns the server's spans, which count characters, into JavaScript's, in which an emoji counts as two. */
function spansIn(text) {
  const wide = Array.from(text.matchAll(/[\u{10000}-\u{10ffff}]/gu), ({index}, before) => index - before);
  const units = (count) => count + wide.filter((place) => place < count).length;
  return ([start, end]) => ({start: units(start), end: units(end)});
}

function cellsOf(report, value) {
  const meter = element("meter", {value: report.confidence, low: 0.5, high: 0.8, optimum: 1});
  return [
    [report.pointer || "(value)"],
    [value || "(left out)", ...(report.doubtful ? [element("div", {className: "error"}, report.doubtful)] : [])],
    report.forced ? ["forced"] : [meter, `${Math.round(100 * report.confidence)}%`],
    [report.source_span?.join("–") ?? ""],
  ].map((content) => element("td", {}, ...content));
}

/** Show a reply of /extract. Its values are marked for as long as the text is the `source` that it was made from. */
export function showRecord({text, fields}, source) {
  const [inOutput, inSource] = [spansIn(text), spansIn(source)];
  const spans = fields.map((report) => report.source_span && inSource(report.source_span));

  function highlight(chosen, inWindow) {
    if (!source || $("text").value !== source) return;
    mark("text", [chosen && {...chosen, kind: "chosen"}, ...spans].filter(Boolean));
    reveal("text", ".chosen", inWindow);
  }

  $("output").textContent = text;
  $("fields").replaceChildren(...fields.map((report, index) => {
    const {start, end} = inOutput(report.span);
    const [choose, leave] = [() => highlight(spans[index]), () => highlight()];
    const row = element("tr", {
      tabIndex: 0,
      title: `The schema left at least ${Math.round(100 * report.allowed_mass)}% of the model's probability`,
      onmouseenter: choose,
      onfocus: choose,
      onblur: leave,
      onmouseleave: () => row === document.activeElement || leave(),
      onclick: () => highlight(spans[index], getSelection().isCollapsed),
    }, ...cellsOf(report, text.slice(start, end)));
    return row;
  }));
  highlight();
  reveal("text", "mark");
}
