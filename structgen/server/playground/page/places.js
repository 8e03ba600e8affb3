// Where things stand in a JSON text. JSON.parse names no place for most faults, and none for a pointer.

// Beside JSON's own tokens, what people write by mistake is one token too, so that all of it is marked.
const TOKEN = /"(?:[^"\\\n]|\\.)*"?|'[^'\n]*'|[“”‘’][^“”‘’\n]*[“”‘’]|\/\/.*|[{}[\],:]|[^ \t\r\n{}[\],:"]+/g;
const SPELLINGS = new Map([["True", "true"], ["False", "false"], ["None", "null"]]);

export class JsonFault extends Error {
  constructor(message, span) {
    super(message);
    this.span = span;
  }
}

/** A map from each pointer to the span of its key, or else of its value's first token. Throws a JsonFault. */
export function placesOf(text) {
  const tokens = Array.from(text.matchAll(TOKEN), ({0: word, index}) => ({word, start: index, end: index + word.length}));
  const places = new Map();
  let at = 0;

  const skip = (word) => tokens[at]?.word === word && ++at;

  function refuse(wanted) {
    if (at === tokens.length) throw new JsonFault(`the text ends where ${wanted} should follow`, tokens.at(-1));
    throw new JsonFault(mistakeIn(tokens[at].word) ?? `expected ${wanted}`, tokens[at]);
  }

  function members(closer, readMember) {
    if (skip(closer)) return;
    for (let index = 0; ; index++) {
      readMember(index);
      if (skip(closer)) return;
      if (!skip(",")) refuse(`a comma or ${closer}`);
      if (tokens[at]?.word === closer) throw new JsonFault(`no comma may stand before ${closer}`, tokens[at - 1]);
    }
  }

  function property(pointer) {
    const token = tokens[at], key = scalarOf(token?.word);
    if (typeof key !== "string") refuse("a key in double quotes");
    at++;
    if (!skip(":")) refuse("a colon");
    value(`${pointer}/${key.replaceAll("~", "~0").replaceAll("/", "~1")}`, token);
  }

  function value(pointer, place = tokens[at]) {
    places.set(pointer, place);
    if (skip("{")) members("}", () => property(pointer));
    else if (skip("[")) members("]", (index) => value(`${pointer}/${index}`));
    else if (scalarOf(tokens[at]?.word) === undefined) refuse("a value, such as a string in double quotes");
    else at++;
  }

  value("#");
  if (at < tokens.length) refuse("nothing after the schema's end");
  return places;
}

/** Where a pointer leads, or as much of it as exists. */
export function locate(places, pointer) {
  while (pointer.includes("/") && !places.has(pointer)) pointer = pointer.slice(0, pointer.lastIndexOf("/"));
  return places.get(pointer);
}

function scalarOf(word) {
  try {
    return JSON.parse(word);
  } catch {
    return undefined;
  }
}

function mistakeIn(word) {
  if (SPELLINGS.has(word)) return `write ${SPELLINGS.get(word)} for ${word}`;
  if (/^['“”‘’]/.test(word)) return 'use straight double quotes (")';
  if (/^(\/[/*]|#)/.test(word)) return "JSON has no comments";
  if (/^[\s\p{C}]/u.test(word)) return `remove the invisible character U+${word.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
  if (word[0] === '"' && scalarOf(word) === undefined) return "a string must close on its line, with a backslash written \\\\ and a tab \\t";
}
