// The forms that a schema allows a value. They only shape the editor: the server decides what is valid.
//
// A form is {type, schema}, or {type: "choice", value} for one listed value. The type "json" stands for any value.

import { same, typeOf } from "./exact.js";

const DEEPEST = 12; // References can go round in a circle.
const TYPED = ["string", "number", "integer", "object", "array"];
export const ANY = { type: "json", schema: {} };

export function formsOf(node, root, depth = 0) {
  if (node === false) return [];
  if (typeOf(node) !== "object" || depth > DEEPEST) return [ANY];
  const { $ref, allOf, anyOf, oneOf, ...rest } = node;
  const within = (inner, outer) => (inner === false ? [] : formsOf(merged(inner, outer), root, depth + 1));
  if (typeof $ref === "string") return within(target($ref, root), { ...node, $ref: undefined });
  if (Array.isArray(allOf)) {
    const parts = allOf.map((part) => (part?.$ref ? merged(target(part.$ref, root), { ...part, $ref: undefined }) : part));
    return within(parts.reduce(merged, {}), { ...node, allOf: undefined });
  }
  if (Array.isArray(anyOf ?? oneOf)) return (anyOf ?? oneOf).flatMap((branch) => within(branch, { ...rest, title: undefined }));
  const choices = (...values) => values.map((value) => ({ type: "choice", value, schema: rest }));
  if ("const" in rest) return choices(rest.const);
  if (Array.isArray(rest.enum)) return choices(...rest.enum);
  const implied = rest.properties ? "object" : rest.items || rest.prefixItems ? "array" : "json";
  return [rest.type ?? implied, rest.nullable === true ? "null" : []].flat().flatMap((type) => {
    if (type === "null") return choices(null);
    if (type === "boolean") return choices(true, false);
    const isShown = TYPED.includes(type) && (type !== "object" || rest.properties);
    return { type: isShown ? type : "json", schema: rest };
  });
}

// The form that shows all of a value, if one does.
export function formFor(value, forms, root) {
  const type = typeOf(value);
  const fits = (form) => {
    if (form.type !== "object") return form.type === type || (form.type === "integer" && type === "number");
    return type === "object" && Object.keys(value).every((key) => Object.hasOwn(form.schema.properties, key));
  };
  // Objects of a union differ in a listed value, such as {"kind": "card"}, or in the keys that they require.
  const isMeant = ({ type, schema }) =>
    type !== "object" ||
    Object.entries(schema.properties).every(([key, node]) =>
      Object.hasOwn(value, key) ? allows(formsOf(node, root), value[key]) : !requires(schema, key),
    );
  const fitting = forms.filter(fits);
  return choiceOf(forms, value) ?? fitting.find(isMeant) ?? fitting[0] ?? forms.find((form) => form.type === "json");
}

export const requires = (schema, key) => Array.isArray(schema.required) && schema.required.includes(key);

export const choiceOf = (forms, value) => forms.find((form) => form.type === "choice" && same(form.value, value));

export function itemSchema(schema, index) {
  const isTuple = Array.isArray(schema.items);
  return (isTuple ? schema.items : schema.prefixItems)?.[index] ?? (isTuple ? schema.additionalItems : schema.items);
}

const allows = (forms, value) => choiceOf(forms, value) || forms.some((form) => form.type !== "choice");

function target(reference, root) {
  const [base, ...steps] = decodeURIComponent(reference).split("/");
  return base === "#" ? steps.reduce((node, step) => node?.[step.replaceAll("~1", "/").replaceAll("~0", "~")], root) : {};
}

// The outer schema's keywords win, but both say which properties there are.
function merged(inner, outer) {
  const both = { ...inner, ...Object.fromEntries(Object.entries(outer ?? {}).filter(([, value]) => value !== undefined)) };
  if (inner?.properties && outer?.properties) both.properties = { ...inner.properties, ...outer.properties };
  if (inner?.required && outer?.required) both.required = [inner.required, outer.required].flat();
  return both;
}
