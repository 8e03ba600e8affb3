"""Starts the servers under test, and sends them requests from a fixed number of clients."""

import http.client
import json
import os
import shlex
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from transformers import AutoConfig, AutoTokenizer

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
_TIED = {"tie_word_embeddings": True}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_DELTA_RULE = {
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# Each has its family, its _SIZES, its _HEADS and its other settings. The last has half of the real model's layers.
SHAPES = {
    "llama-1b": ("llama", (128256, 2048, 8192, 16), (32, 8, 64), _TIED),
    "llama-8b": ("llama", (128256, 4096, 14336, 32), (32, 8, 128), {}),
    "gemma3-4b": ("gemma3_text", (262208, 2560, 10240, 34), (8, 4, 256), {"sliding_window": 1024}),
    "qwen3.5-4b": ("qwen3_5_text", (248320, 2560, 9216, 32), (16, 4, 256), _DELTA_RULE | _TIED),
    "qwen3-30b-a3b": ("qwen3_moe", (151936, 2048, 6144, 24), (32, 4, 128), _EXPERTS),
}
_CHAT_TEMPLATE = "{% for turn in messages %}{{ turn.role }}:\n{{ turn.content }}\n\n{% endfor %}assistant:\n"
_START_TIMEOUT_S = 600


def write_shape(name, tokenizer_path, folder):
    """Make the folder a model with no weights, and give the flags that serve it."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_path)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    family, sizes, heads, settings = SHAPES[name]
    settings = settings | dict(zip(_SIZES + _HEADS, sizes + heads, strict=True))
    config = AutoConfig.for_model(family, **settings, **ids, max_position_embeddings=8192, dtype="bfloat16")
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    Path(folder, "turns.jinja").write_text(_CHAT_TEMPLATE, encoding="utf-8")
    return ["--load-format", "dummy", "--chat-template", str(Path(folder, "turns.jinja"))]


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
        self.url, self._address = url, urlsplit(url).netloc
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
        self._place = {"cwd": checkout, "env": env}
        self.process = subprocess.Popen([*command, "--log-level", "warning", *flags], **self._place)

    def python(self, script, stdin):
        """What a script prints when it imports this server's checkout."""
        return subprocess.check_output([sys.executable, "-P", script], input=stdin, text=True, **self._place)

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

    def sides(self, variants, checkout):
        """This checkout's server for each string of further flags, and the other checkout's, by name."""
        own = {variant or "here": self.server(*shlex.split(variant)) for variant in variants}
        return own | {"beside": self.server(checkout=checkout)}

    def server(self, *flags, checkout=None):
        """Returns once every server has started, so that none is timed beside another's start."""
        self.start(*flags, checkout=checkout)
        for server in self._servers.values():
            server.wait_ready()
        return self._servers[flags, checkout]
