// What a user, a file or the model wrote reaches the page only as text nodes.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Put a message in one of the page's status lines. */
export function say(id, message = "", isError = false) {
  Object.assign($(id), {textContent: message, className: isError ? "error" : "faint"});
}
