// The marks in the two editors, "text" and "schema".

import {$, element} from "./elements.js";

/** Mark spans, given in UTF-16 units, behind an editor's text. Of two that overlap, the earlier in the list shows. */
export function mark(id, spans = []) {
  const text = $(id).value;
  const cuts = [...new Set([0, ...spans.flatMap(({start, end}) => [start, end]), text.length])].sort((a, b) => a - b);
  const pieces = cuts.slice(1).map((end, index) => {
    const piece = text.slice(cuts[index], end);
    const span = spans.find((span) => span.start < end && end <= span.end);
    return span ? element("mark", {className: span.kind ?? ""}, piece) : piece;
  });
  $(`${id}-marks`).replaceChildren(...pieces, "\n");
}

/** Scroll an editor to its first such mark, if that is out of view. With `inWindow`, the page scrolls too. */
export function reveal(id, selector, inWindow = false) {
  const box = $(`${id}-editor`), found = box.querySelector(selector);
  if (!found) return;
  const top = found.offsetTop - box.scrollTop;
  if (top < 0 || top + found.offsetHeight > box.clientHeight) box.scrollTop = found.offsetTop - box.clientHeight / 3;
  if (inWindow) box.scrollIntoView({block: "nearest"});
}

export function fill(id, text) {
  $(id).value = text;
  mark(id);
  $(`${id}-editor`).scrollTop = 0;
}
