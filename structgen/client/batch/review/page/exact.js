// JSON whose numbers keep every digit. A number is held as JSON.rawJSON, which JSON.stringify writes as it was read.

export const parse = (text) =>
  JSON.parse(text, (key, value, context) => (typeof value === "number" ? JSON.rawJSON(context.source) : value));

// The name that a schema has for a value's type, where integers are numbers. It is "undefined" for no value.
export function typeOf(value) {
  if (value === null) return "null";
  if (JSON.isRawJSON(value)) return "number";
  return Array.isArray(value) ? "array" : typeof value;
}

export const same = (one, other) => JSON.stringify(one) === JSON.stringify(other);

export const pointerOf = (path) => path.map((key) => `/${String(key).replaceAll("~", "~0").replaceAll("/", "~1")}`).join("");
