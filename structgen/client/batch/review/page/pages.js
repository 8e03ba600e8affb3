// A PDF's or a scan's pages, one at a time, with a box around each value that was quoted from it.

import { element } from "./elements.js";

const percent = (share) => `${100 * share}%`;

export class PagesPane {
  // `fetchImage(index)` gives a Blob, and `onPick(key)` hears of a click on a box.
  // `parts` are the elements: this pane's `box`, the `text` pane that it takes turns with, and the controls.
  constructor(parts, { fetchImage, onPick }) {
    Object.assign(this, parts, { fetchImage, onPick, prefersText: false });
    this.toggle.onclick = () => this.reveal(!(this.prefersText = !this.box.hidden));
    this.menu.onchange = () => {
      this.menu.blur(); // So that the keys work again.
      this.turnTo(this.menu.selectedIndex);
      this.reveal(true);
    };
    this.show([]);
  }

  // Each page is {number, attachment}.
  show(pages, hasText) {
    Object.assign(this, { pages, index: 0, drawn: undefined, sources: [], chosen: undefined });
    const names = pages.map(({ number, attachment }) => `Page ${number}${attachment ? ` of ${attachment}` : ""}`);
    this.menu.replaceChildren(...names.map((name) => element("option", {}, name)));
    this.menu.hidden = pages.length < 2 && !pages[0]?.attachment;
    this.toggle.hidden = !pages.length || !hasText;
    this.reveal(pages.length > 0 && !(hasText && (this.prefersText || pages[0].attachment)));
  }

  // Each source is {key, report}. A value that was changed has no report.
  mark(sources) {
    this.sources = sources.filter(({ report }) => report?.page);
    this.drawBoxes();
  }

  // Turn to a source's page, or to the text if only that shows where the value is.
  choose(key, isInText) {
    this.chosen = key;
    const report = this.sources.find((source) => source.key === key)?.report;
    if (report) {
      this.turnTo(this.pages.findIndex((page) => isOn(page, report, report.page)));
      this.reveal(!this.prefersText || !report.boxes);
    } else if (isInText) this.reveal(false);
    this.drawBoxes();
  }

  turnTo(index) {
    this.menu.selectedIndex = this.index = Math.max(index, 0);
  }

  reveal(isShown) {
    this.box.hidden = !isShown;
    this.text.hidden = isShown;
    this.toggle.textContent = isShown ? "Show the text" : "Show the page";
    if (isShown && this.drawn?.index !== this.index) this.drawPage();
  }

  async drawPage() {
    const drawn = (this.drawn = { index: this.index });
    this.box.replaceChildren("Drawing the page …");
    try {
      const src = URL.createObjectURL(await this.fetchImage(drawn.index));
      const image = element("img", { src, alt: this.menu.value });
      await image.decode().finally(() => URL.revokeObjectURL(src));
      if (drawn !== this.drawn) return;
      drawn.sheet = element("div", { className: "sheet" }, image);
      this.box.replaceChildren(drawn.sheet);
      this.drawBoxes();
    } catch (error) {
      if (drawn === this.drawn) this.box.replaceChildren(`The page cannot be shown: ${error.message}.`);
    }
  }

  drawBoxes() {
    const { sheet, index } = this.drawn ?? {};
    if (!sheet) return;
    sheet.replaceChildren(sheet.firstChild);
    for (const { key, report } of this.sources) {
      for (const { left, top, right, bottom } of report.boxes?.filter((box) => isOn(this.pages[index], report, box.page)) ?? []) {
        const node = element("div", { className: key === this.chosen ? "box chosen" : "box", onclick: () => this.onPick(key) });
        Object.assign(node.style, { left: percent(left), top: percent(top), width: percent(right - left), height: percent(bottom - top) });
        sheet.append(node);
      }
    }
    const first = sheet.querySelector(".chosen");
    const { scrollTop, clientHeight } = this.box;
    if (first && (first.offsetTop < scrollTop || first.offsetTop + first.offsetHeight > scrollTop + clientHeight)) {
      this.box.scrollTop = first.offsetTop - clientHeight / 3;
    }
  }
}

const isOn = (page, report, number) => page.number === number && page.attachment === (report.attachment ?? null);
