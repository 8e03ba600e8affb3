"""A live server whose model a test speaks for, and the official client pointed at it."""

import contextlib
import warnings

import openai
from transformers import AutoTokenizer

from tests.server.live import live_server
from tests.server.scripted import script

QUESTION = [{"role": "user", "content": "Hello"}]


def function(name, /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


ADD = function("add", a={"type": "integer"}, b={"type": "integer"})
NOTE = function("note", text={"type": "string"})
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
CITY_FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]


def thought_of(choice):
    return getattr(choice.message, "reasoning_content", None)


def client_of(server):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, http_client=http)


class Voice:
    """A logit processor that prefers to go on with `pieces`, however forced text was spelt, and then to end.

    No token crosses from one piece to the next. Once a grammar has overruled the script, the voice ends the output as
    soon as it may.
    """

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        vocabulary = tokenizer.get_vocab()
        self._endings = [vocabulary[text] for text in '"}]>']
        self._openers = [vocabulary[text] for text in ("<", "[", "<think>", "[THINK]") if text in vocabulary]

    def __call__(self, logits, output_ids, params):
        said = self._tokenizer.decode(output_ids)
        for piece in params["pieces"]:
            if piece.startswith(said) and piece != said:
                logits[self._tokenizer.encode(piece[len(said) :], add_special_tokens=False)[0]] += 1e4
            if not said.startswith(piece):
                break
            said = said[len(piece) :]
        logits[self._tokenizer.eos_token_id] += 1e3
        logits[self._endings] += 1e2
        logits[self._openers] -= 1e2
        return logits


class Puppet:
    """`client` is the official client, and `server` a LiveServer."""

    def __init__(self, server):
        self.server = server
        self.client = client_of(server)

    def saying(self, *pieces, **fields):
        """Arguments for the client that make the model say this. `fields` go into the body as they are."""
        scripted = {"custom_logit_processor": "voice", "custom_params": {"pieces": list(pieces)}}
        return {"model": "m", "temperature": 0, "extra_body": {**scripted, **fields}}

    def chat(self, *pieces, messages=QUESTION, **fields):
        """The one choice of the reply, after checking that the client makes the same of a stream."""
        arguments = {"messages": messages, **self.saying(*pieces, **{"max_tokens": 200, **fields})}
        [whole] = self.client.chat.completions.create(**arguments).choices
        with self.client.chat.completions.stream(**arguments) as stream:
            [streamed] = stream.until_done().current_completion_snapshot.choices
        assert (streamed.message.content, streamed.finish_reason) == (whole.message.content or "", whole.finish_reason)
        assert (calls_of(streamed), thought_of(streamed)) == (calls_of(whole), thought_of(whole))
        return whole

    def complete(self, **arguments):
        """The client's call of /v1/completions, without its warning that OpenAI is retiring that route."""
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self.client.completions.create(**arguments)

    def refusal(self, route="chat/completions", **body):
        """The error of a request that must get a 400."""
        prompt = {"chat/completions": {"messages": QUESTION}, "completions": {"prompt": "Hello"}}.get(route, {})
        response = self.server.http.post(f"/v1/{route}", json={**prompt, **body})
        assert response.status_code == 400, response.text
        return response.json()["error"]


@contextlib.contextmanager
def puppet_of(model_dir, **flags):
    processors = {"voice": Voice(AutoTokenizer.from_pretrained(model_dir)), "script": script}
    with live_server(model_dir, logit_processors=processors, **flags) as server:
        puppet = Puppet(server)
        with puppet.client:
            yield puppet
