"""Starts the servers under test, and sends them requests from a fixed number of clients."""

import http.client
import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil
from transformers import AutoTokenizer, LlamaConfig

_LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
SHAPES = {
    "llama-1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "llama-8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
_START_TIMEOUT_S = 600


def write_shape(name, tokenizer_path, folder):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_path)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = LlamaConfig(**_LLAMA_3, **SHAPES[name], **ids, dtype="bfloat16", architectures=["LlamaForCausalLM"])
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@dataclass
class Run:
    """The replies of one timed run."""

    replies: list
    seconds: float
    num_steps: int = 0
    steps: str = ""  # What the engine did meanwhile.

    def total(self, key):
        return sum(reply["meta_info"].get(key, 0) for reply in self.replies)

    @property
    def tokens_per_second(self):
        return self.total("completion_tokens") / self.seconds

    @property
    def forced_share(self):
        return self.total("forced_tokens") / self.total("completion_tokens")


def joined(runs):
    """The runs as one, with the engine's account of the last."""
    replies = [reply for run in runs for reply in run.replies]
    return Run(replies, sum(run.seconds for run in runs), sum(run.num_steps for run in runs), runs[-1].steps)


class Endpoint:
    """A JSON server. Each thread keeps one connection to it."""

    def __init__(self, url):
        self._address = urlsplit(url).netloc
        self._local = threading.local()

    def call(self, path, body=None):
        """The decoded reply, an error's too."""
        if time.monotonic() > getattr(self._local, "idle_until", 0):  # The server closes an idle connection.
            self._local.connection = http.client.HTTPConnection(self._address, timeout=600)
        method, payload = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        self._local.connection.request(method, path, payload, {"Content-Type": "application/json"})
        response = self._local.connection.getresponse()
        content = response.read()
        self._local.idle_until = time.monotonic() + 2
        return json.loads(content) if "json" in response.getheader("Content-Type", "") else response.status

    def run(self, bodies, clients, path="/generate"):
        """Each client sends its next request as soon as it has a reply."""
        with ThreadPoolExecutor(clients) as pool:
            started = time.perf_counter()
            replies = list(pool.map(lambda body: self.call(path, body), bodies))
            return Run(replies, time.perf_counter() - started)


class Server(Endpoint):
    """A `structgen serve` process, of this checkout or of the one in another folder."""

    def __init__(self, model, flags, checkout=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        super().__init__(f"http://127.0.0.1:{port}")
        command = [sys.executable, "-m", "structgen.cli.main", "serve", "--model", model, "--port", str(port)]
        paths = [checkout, checkout / "grammars", checkout / "kernels"] if checkout else []
        env = os.environ | {"PYTHONPATH": os.pathsep.join([*map(str, paths), *sys.path])}
        self.process = subprocess.Popen([*command, "--log-level", "warning", *flags], cwd=checkout, env=env)

    def wait_ready(self):
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if self.call("/ready") == 200:
                    return self
            except OSError:
                self._local.idle_until = 0
            time.sleep(0.2)
        raise SystemExit("the server did not start")

    def run(self, bodies, clients):
        before = self.state()
        run = super().run(bodies, clients)
        spent = {key: value - before[key] for key, value in self.state().items()}
        run.num_steps = count = spent["steps"]
        run.steps = (
            f"{count} steps, {spent['graph_steps']} by CUDA graph, each {spent['model_tokens'] / count:.0f} tokens in "
            f"{spent['step_seconds'] / count * 1e3:.1f} ms, with {spent['mask_seconds'] / count * 1e3:.1f} ms of masks"
        )
        return run

    def state(self):
        return self.call("/server_info")["internal_states"][0]

    def flush(self):
        assert self.call("/flush_cache?timeout=30") == 200

    def resident_bytes(self):
        parent = psutil.Process(self.process.pid)
        return sum(process.memory_info().rss for process in [parent, *parent.children(recursive=True)])


class Launcher:
    """Starts a server when a measure first asks for it, and keeps it for the next."""

    def __init__(self, model, flags):
        self._model, self._flags = model, flags
        self._servers = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self._servers.values():
            server.process.terminate()
        for server in self._servers.values():
            server.process.wait()

    def start(self, *flags, checkout=None):
        if (flags, checkout) not in self._servers:
            self._servers[flags, checkout] = Server(self._model, [*self._flags, *flags], checkout)

    def server(self, *flags, checkout=None):
        """Returns once every server has started, so that none is timed beside another's start."""
        self.start(*flags, checkout=checkout)
        for server in self._servers.values():
            server.wait_ready()
        return self._servers[flags, checkout]
