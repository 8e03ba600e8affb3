// The editor of one value, which holds those of its members or items. `undefined` stands for no value at all.

import { element } from "./elements.js";
import { parse, same, typeOf } from "./exact.js";
import { ANY, choiceOf, formFor, formsOf, itemSchema, requires } from "./forms.js";

const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/;
const TYPED_IN = ["string", "number", "integer", "json"];
const NAMES = { string: "text", integer: "whole number", array: "list", json: "JSON" };
const SAMPLES = { date: "YYYY-MM-DD", time: "HH:MM:SS", "date-time": "YYYY-MM-DDTHH:MM:SS", duration: "P1DT2H" };
const DEEPEST_BLANK = 8; // A schema may require itself.

const percent = (share) => `${Math.floor(share * 100)}%`;
const shown = (value) => (typeof value === "string" && !["", "null", "true", "false"].includes(value) ? value : JSON.stringify(value));

export class Field {
  // `root` is the whole schema and `node` this value's. Every change sends an "edit" event up from `element`.
  constructor(root, node, value, { name = "record", isOptional = false, depth = 0 } = {}) {
    Object.assign(this, { root, name, depth, first: value, report: undefined, quoted: undefined });
    // Branches of a union may list the same value.
    const keyed = formsOf(node, root).map((form) => [form.type === "choice" ? JSON.stringify(form.value) : form, form]);
    this.forms = [...new Map(keyed).values()];
    if (isOptional) this.forms.push({ type: "choice", value: undefined, schema: {} });
    // What an empty box means.
    this.blank = choiceOf(this.forms, value === undefined ? undefined : null) ?? choiceOf(this.forms, null) ?? choiceOf(this.forms, undefined);

    this.label = element("span", { className: "name" }, name);
    this.head = element("div", { className: "head", hidden: depth === 0 }, this.label);
    this.confidence = element("span", { className: "confidence" });
    this.head.append(this.confidence);
    this.control = element("div", { className: "control" });
    this.notes = element("div", { className: "notes" });
    this.problem = element("p", { className: "problem error", role: "alert" });
    const about = node?.description ?? this.forms.find((form) => form.schema.description)?.schema.description;
    const description = element("p", { className: "description faint" }, typeof about === "string" ? about : "");
    this.element = element("div", { className: "field" }, this.head, description, this.control, this.notes, this.problem);
    this.show(value);
  }

  // Throws a SyntaxError if a box for JSON holds none.
  read() {
    const { type, value } = this.form ?? { type: "choice" };
    if (type === "choice") return value;
    if (type === "array") return this.inner.map((item) => item.read() ?? null);
    if (type === "object") return Object.fromEntries(this.inner.map((member) => [member.name, member.read()]));
    if (type === "json") return parse(this.text);
    // What is no number goes on as text, for the server to say so.
    return type !== "string" && NUMBER.test(this.text.trim()) ? JSON.rawJSON(this.text.trim()) : this.text;
  }

  // This field and those in it, each with its path.
  *walk(path = []) {
    yield [this, path];
    for (const [index, field] of this.inner.entries()) {
      yield* field.walk([...path, this.form.type === "array" ? index : field.name]);
    }
  }

  // The value of a field that holds no others, if it has one.
  get leaf() {
    try {
      return this.inner.length ? undefined : this.read();
    } catch {
      return undefined;
    }
  }

  get isChanged() {
    return !this.inner.length && !same(this.leaf, this.first);
  }

  // Put in one of the alternatives, or a value from a span of the document. A box takes a misfit as if it were typed.
  fill(value, span) {
    this.quoted = span && { value, span };
    if (this.box && !formFor(value, this.forms, this.root)) this.type((this.box.value = shown(value)));
    else this.show(value);
    this.edited();
  }

  // What the model reported of the value. It is shown only as long as the value stays.
  attach(report) {
    this.report = report;
    const meter = element("meter", { low: 0.6, high: 0.9, optimum: 1, value: report.confidence });
    this.confidence.replaceChildren(...(report.forced ? ["forced"] : [meter, percent(report.confidence)]));
    this.head.hidden = false;
    if (report.doubtful) this.notes.append(element("span", { className: "error" }, `Doubtful: ${report.doubtful}`));
    for (const { value, probability } of report.alternatives ?? []) {
      const onclick = () => this.fill(parse(JSON.stringify(value)));
      this.notes.append(element("button", { className: "small", onclick }, `or ${shown(value)} (${percent(probability)})`));
    }
  }

  complain(message) {
    this.problem.textContent = message;
    this.input?.setAttribute("aria-invalid", Boolean(message));
  }

  get input() {
    return this.box ?? this.menu;
  }

  show(value) {
    let form = formFor(value, this.forms, this.root);
    if (value === undefined) {
      const isOnly = this.forms.length === 1 && !TYPED_IN.includes(this.forms[0].type) && this.depth < DEEPEST_BLANK;
      form = this.blank ?? (isOnly ? this.forms[0] : undefined);
    } else if (!form) {
      this.forms.push((form = ANY));
    }
    this.take(form, value);
  }

  // Build the controls of a form. Without a form, the field is still to be filled in.
  take(form, value) {
    this.form = form;
    this.inner = [];
    this.box = undefined;
    // Beside null, an empty box stays ready for typing.
    this.typed = form && form.type !== "choice" ? form : this.forms.find(({ type }) => TYPED_IN.includes(type));
    const type = this.typed?.type;
    const body = type === "object" ? this.members(value) : type === "array" ? this.items(value) : type && this.textBox(value);
    this.menu = this.forms.length > 1 || !body ? this.formMenu() : undefined;
    this.control.replaceChildren(...(this.box ? [body, this.menu] : [this.menu, body]).filter(Boolean));
  }

  formMenu() {
    const nameOf = ({ type, value, schema }) => {
      if (type === "choice") return value === undefined ? "left out" : shown(value);
      return type === "object" ? (schema.title ?? "object") : (schema.format ?? NAMES[type] ?? type);
    };
    const menu = element("select", { ariaLabel: this.box ? `kind of ${this.name}` : this.name });
    for (const form of this.forms) menu.append(element("option", {}, nameOf(form)));
    menu.selectedIndex = this.forms.indexOf(this.form);
    menu.onchange = () => {
      const form = this.forms[menu.selectedIndex];
      this.take(form, formFor(this.first, this.forms, this.root) === form ? this.first : undefined);
      this.menu.focus();
      this.edited();
    };
    return menu;
  }

  textBox(value) {
    const { type, schema } = this.typed;
    const hasText = this.form === this.typed && value !== undefined;
    // The text is kept apart from the box, which would change its line ends.
    this.text = !hasText ? "" : type === "string" ? value : JSON.stringify(value, null, 2);
    const placeholder = SAMPLES[schema.format] ?? "";
    this.box = element("textarea", { rows: 1, value: this.text, placeholder, spellcheck: false, ariaLabel: this.name });
    this.box.oninput = () => {
      this.type(this.box.value);
      this.edited();
    };
    this.box.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || type === "json") return;
      event.preventDefault();
      this.box.blur();
    };
    return this.box;
  }

  type(text) {
    this.text = text;
    this.form = text === "" && this.blank ? this.blank : this.typed;
    if (this.menu) this.menu.selectedIndex = this.forms.indexOf(this.form);
  }

  members(value = {}) {
    const { schema } = this.form;
    this.inner = Object.entries(schema.properties).map(([name, node]) => {
      const options = { name, isOptional: !requires(schema, name), depth: this.depth + 1 };
      return new Field(this.root, node, Object.hasOwn(value, name) ? value[name] : undefined, options);
    });
    return element("div", {}, ...this.inner.map((member) => member.element));
  }

  items(values = []) {
    const add = element("button", { className: "small add", ariaLabel: `Add to ${this.name}` }, "Add");
    const list = element("div", {}, add);
    const append = (value) => {
      const options = { name: `${this.name} ${this.inner.length + 1}`, depth: this.depth + 1 };
      const item = new Field(this.root, itemSchema(this.form.schema, this.inner.length), value, options);
      const onclick = () => {
        this.inner = this.inner.filter((other) => other !== item);
        item.element.remove();
        this.inner.forEach((other, index) => (other.label.textContent = `${this.name} ${index + 1}`));
        this.edited();
      };
      item.head.append(element("button", { className: "small remove", onclick }, "Remove"));
      this.inner.push(item);
      add.before(item.element);
      return item;
    };
    for (const value of values) append(value);
    add.onclick = () => {
      const item = append(undefined);
      this.edited();
      item.element.querySelector("textarea, select")?.focus();
    };
    return list;
  }

  edited() {
    const { isChanged } = this;
    this.element.classList.toggle("changed", isChanged);
    this.confidence.hidden = this.notes.hidden = isChanged || this.inner.length > 0;
    this.complain("");
    this.element.dispatchEvent(new Event("edit", { bubbles: true }));
  }

  // Where the value is in the document, as the document pane takes it.
  get source() {
    const { leaf, quoted } = this;
    const span = quoted && same(quoted.value, leaf) ? quoted.span : this.isChanged ? undefined : this.report?.source_span;
    const text = typeOf(leaf) === "number" ? leaf.rawJSON : typeof leaf === "string" ? leaf : "";
    return { key: this, span, text, report: this.isChanged ? undefined : this.report };
  }
}
