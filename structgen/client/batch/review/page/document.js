// The document beside a record: its text with each value's source marked, or its image.
//
// Spans count characters, as Python does. A JavaScript string counts UTF-16 units, of which an emoji has two.

import { element } from "./elements.js";

const LONGEST_SOUGHT = 1000;
// The 50 of 1.50 is no word of its own.
const WORD_BEFORE = /([\p{L}\p{N}]|\d[.,])$/u;
const WORD_AFTER = /^([\p{L}\p{N}]|[.,]\d)/u;

export class DocumentPane {
  // `onSelect(quote, span)` hears of text that the person selects, and `onPick(key)` of a click on a mark.
  constructor(box, { onSelect, onPick }) {
    this.box = box;
    this.show("");
    const released = (event) => {
      const selected = this.selection();
      if (selected) onSelect(...selected);
      else if (event.target.tagName === "MARK") onPick(this.marks.find(({ node }) => node === event.target).keys[0]);
    };
    // A drag may end outside the pane.
    box.addEventListener("mousedown", () => addEventListener("mouseup", released, { once: true }));
  }

  // `image` is a Blob, if the document is one.
  show(text, image) {
    URL.revokeObjectURL(this.imageUrl);
    this.text = text;
    this.marks = [];
    this.guesses = new Map(); // Marks are made anew at each key press, and a search of a long text is slow.
    // Where each character of two units stands, counted in characters.
    this.wide = Array.from(text.matchAll(/[\u{10000}-\u{10ffff}]/gu), (found, earlier) => found.index - earlier);
    this.imageUrl = image && URL.createObjectURL(image);
    const alt = "The document is an image that this browser cannot show.";
    this.box.replaceChildren(image ? element("img", { src: this.imageUrl, alt }) : text);
    this.box.scrollTop = 0;
  }

  // Each source is {key, span, text}. Without a span, the first place with that text is marked as a guess.
  mark(sources) {
    if (!this.text) return;
    const places = sources.flatMap((source) => this.place(source) ?? []);
    const edges = [...new Set([0, this.text.length, ...places.flatMap(({ start, end }) => [start, end])])].sort((a, b) => a - b);
    const pieces = document.createDocumentFragment();
    this.marks = [];
    for (let n = 1; n < edges.length; n++) {
      const piece = this.text.slice(edges[n - 1], edges[n]);
      const over = places.filter(({ start, end }) => start <= edges[n - 1] && edges[n] <= end);
      const node = over.length ? element("mark", { className: over.every((place) => place.isGuess) ? "guessed" : "" }, piece) : piece;
      if (over.length) this.marks.push({ node, keys: over.map(({ key }) => key) });
      pieces.append(node);
    }
    this.box.replaceChildren(pieces);
  }

  // Set one source's marks off from the others, and bring them into view.
  choose(key) {
    for (const { node, keys } of this.marks) node.classList.toggle("chosen", keys.includes(key));
    const first = this.box.querySelector(".chosen");
    const { scrollTop, clientHeight } = this.box;
    if (first && (first.offsetTop < scrollTop || first.offsetTop + first.offsetHeight > scrollTop + clientHeight)) {
      this.box.scrollTop = first.offsetTop - clientHeight / 3;
    }
  }

  place({ key, span, text }) {
    if (span) return { key, start: this.units(span[0]), end: this.units(span[1]) };
    if (!this.guesses.has(text)) this.guesses.set(text, this.search(text));
    const found = this.guesses.get(text);
    return found && { key, start: found.index, end: found.index + found[0].length, isGuess: true };
  }

  // The first match of a value as whole words, whatever the letter case and the punctuation between them.
  search(text) {
    if (!/[^\s_]/.test(text) || text.length > LONGEST_SOUGHT) return undefined;
    const words = text.trim().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/,?[\s_]+/g, "[\\s_,.;:]+");
    const matches = Array.from(this.text.matchAll(new RegExp(words, "giu")));
    const isWhole = ({ index, 0: { length } }) =>
      !WORD_BEFORE.test(this.text.slice(Math.max(0, index - 2), index)) &&
      !WORD_AFTER.test(this.text.slice(index + length, index + length + 2));
    // Some scripts put no space between words.
    return matches.find(isWhole) ?? (/[^\0-\u0dff]/.test(text) ? matches[0] : undefined);
  }

  units(characters) {
    return Math.min(characters + 1 + this.wide.findLastIndex((place) => place < characters), this.text.length);
  }

  // The selected text of the document, without white space at its ends, and its span.
  selection() {
    const selection = getSelection();
    if (selection.isCollapsed || !this.box.contains(selection.anchorNode)) return undefined;
    const offset = (node, within) => {
      const before = new Range();
      before.setStart(this.box, 0);
      before.setEnd(node, within); // An end before the start moves the start too, which leaves the range empty.
      return Math.min(before.toString().length, this.text.length);
    };
    const range = selection.getRangeAt(0);
    const [from, to] = [offset(range.startContainer, range.startOffset), offset(range.endContainer, range.endOffset)];
    const quote = this.text.slice(from, to).trim();
    const start = [...this.text.slice(0, this.text.indexOf(quote, from))].length;
    return quote ? [quote, [start, start + [...quote].length]] : undefined;
  }
}
