// Calling the server. A failure is an Error whose message can be shown as it is.

import {$} from "./elements.js";

export class KeyError extends Error {}

/** The browser says no more than "network error", whatever happened. */
const explained = (message) => (error) => {
  throw error.name === "AbortError" ? error : new Error(message);
};
const unreachable = explained("The server cannot be reached. Check that it is running, and try again.");
const BROKEN = "The connection broke before the reply was complete. Check that the server is running, and try again.";

function authorization() {
  const key = $("key").value.trim();
  if (/[^ -~]/.test(key)) throw new KeyError("The API key has a character that cannot be sent. Correct it in the box at the top.");
  return key ? {Authorization: `Bearer ${key}`} : {};
}

async function post(path, body, signal) {
  const isFile = body instanceof Blob;
  const headers = {"Content-Type": isFile ? "application/octet-stream" : "application/json", ...authorization()};
  const request = {method: "POST", headers, body: isFile ? body : JSON.stringify(body), signal};
  const response = await fetch(path, request).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyError(`${headers.Authorization ? "The API key is wrong" : "This server needs an API key"}. Enter it in the box at the top.`);
  }
  const reply = await response.json().catch(() => ({}));
  throw new Error(reply.error?.message ?? `The server answered with status ${response.status}.`);
}

/** The reply to a JSON body or a file. */
export const call = async (path, body, signal) => (await post(path, body, signal)).json().catch(explained(BROKEN));

/** The events of a streamed reply. */
export async function* stream(path, body, signal) {
  const response = await post(path, {...body, stream: true}, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = ""; ;) {
    const {value, done} = await reader.read().catch(explained(BROKEN));
    if (done) throw new Error(BROKEN);
    const lines = (buffer + value).split("\n");
    buffer = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
