"""A stand-in for the server, with scripted answers in place of a model. Use it as a transport or on a socket."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import jsonschema_rs

from structgen.client.extract.guessing import EMPTY_TEXT, TEST_TEXT
from structgen.engine.inflight.fields import OutputToken, field_reports
from structgen.engine.ipc.messages import TokenConfidence

SCHEMA = {"type": "object", "properties": {"echo": {"type": "string"}}, "required": ["echo"]}


def reply(value, confidence=1.0, finish="stop", source_spans=None, allowed_mass=1.0):
    """A finished reply of /generate that holds a value, or a text."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    token = OutputToken(len(text), TokenConfidence(confidence, allowed_mass), forced=False)
    fields = field_reports(text, [token], source_spans=source_spans)
    meta = {"finish_reason": {"type": finish, "length": 8}, "valid": finish == "stop", "fields": fields}
    return {"text": text, "meta_info": meta}


def failure(status, message="no", param=None, **details):
    return httpx.Response(status, json={"error": {"message": message, "param": param, "code": status, **details}})


def sse(*events):
    lines = (event if isinstance(event, str) else json.dumps(event, ensure_ascii=False) for event in events)
    return "".join(f"data: {line}\n\n" for line in lines).encode()


def document_of(body):
    questions = [message["content"] for message in body["messages"] if "Text: " in message["content"]]
    return questions[-1].partition("Text: ")[2]


def is_probe(body):
    """Whether this is the client's test of the model, or its question of what the model says of an empty text."""
    return any(text in str(body.get("messages", [""])[-1]) for text in (TEST_TEXT, EMPTY_TEXT))


def count_tokens(messages):
    return sum(len(message["content"].encode()) // 4 + 4 for message in messages)


def echo(body):
    return reply({"echo": document_of(body)})


def writing(text, **more):
    """A model that writes this JSON, which the schema of the request must allow."""
    text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)

    def answer(body):
        jsonschema_rs.validate(body["sampling_params"]["json_schema"], json.loads(text), validate_formats=True)
        return reply(text, **more)

    return answer


def allows(body, value):
    return jsonschema_rs.is_valid(body["sampling_params"]["json_schema"], value, validate_formats=True)


def in_turn(*answers):
    """Give these answers, one a request. An exception is raised."""
    waiting = list(answers)

    def answer(body):
        if isinstance(waiting[0], Exception):
            raise waiting.pop(0)
        return waiting.pop(0)

    return answer


class FakeServer:
    def __init__(self, answer=echo, context=100_000, model="fake", keep_requests=True, guesses=False, leaning=None):
        self.answer, self.context, self.model = answer, context, model
        self.guesses, self.leaning = guesses, leaning
        self.health, self.info = lambda: httpx.Response(200, text="ok"), {}
        self.bodies, self.headers, self.probes = [], [], []
        self._keep_requests = keep_requests
        self._this_thread, self._hung_up = threading.local(), []
        self.transport = httpx.MockTransport(self.handle)

    @property
    def documents(self):
        return [document_of(body) for body in self.bodies]

    @property
    def hang_ups(self):
        return len(self._hung_up)

    def stall(self):
        """In an answer on a socket: give none, and wait for the client to hang up."""
        with suppress(OSError):
            self._this_thread.connection.recv(1)
        self._hung_up.append(True)
        raise ConnectionError

    def handle(self, request):
        if request.url.path.endswith("/health"):
            return self.health()
        if request.url.path.endswith("/model_info"):
            return httpx.Response(200, json={"model_path": self.model, "max_model_len": self.context, **self.info})
        body = json.loads(request.content)
        if request.url.path.endswith("/tokenize"):
            return httpx.Response(200, json={"count": count_tokens(body["messages"])})
        if is_probe(body):
            self.probes.append(body)
            return httpx.Response(200, json=self._probed(body))
        if self._keep_requests:
            self.bodies.append(body)
            self.headers.append(request.headers)
        if count_tokens(body.get("messages", [])) > self.context:
            return failure(400, "longer than the context", "messages")
        answer = self.answer(body)
        if isinstance(answer, httpx.Response):
            return answer
        if not body.get("stream"):
            return httpx.Response(200, json=answer)
        early = ({"text": answer["text"][:n], "meta_info": {}} for n in range(1, len(answer["text"]), 3))
        return httpx.Response(200, content=sse(*early, answer, "[DONE]"))

    def _probed(self, body):
        if EMPTY_TEXT in body["messages"][-1]["content"]:
            return self.leaning or reply({})
        return reply({"size": "large" if self.guesses else None, "sender": None, "insured": None})

    @contextmanager
    def serving(self):
        """Listen on a free loopback port, and give the URL."""
        with _QuietServer(("127.0.0.1", 0), _Handler) as server:
            server.fake = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()


class _QuietServer(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Clients are killed on purpose, and an answer that raises stands for a dropped connection."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = httpx.Request(self.command, f"http://fake{self.path}", headers=self.headers.items(), content=content)
        self.server.fake._this_thread.connection = self.connection
        response = self.server.fake.handle(request)
        self.send_response(response.status_code)
        for name, value in response.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.content)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass
