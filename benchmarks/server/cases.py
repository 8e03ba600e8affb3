"""The cases of each table. The limits are the server's defaults."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.server import bodies, events
from benchmarks.server.calls import post
from benchmarks.server.tiny import CONTEXT
from structgen.engine.config import EngineConfig
from structgen.engine.intake.prompts import MAX_TURNS
from structgen.server.bodies.memory import BYTE_COST, NUMBER_COST
from structgen.server.config import ServerConfig

ENGINE, SERVER = EngineConfig(), ServerConfig()
_ENDLESS_S = 4  # How long to watch a request that would run for minutes.


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable  # From the size to the requests.
    size: int
    statuses: tuple = (200,)
    flag: str = ""  # What a refusal must name.
    in_turn: bool = False  # The requests go one after another.
    watch_s: float = 20  # What has not ended by then is dropped.
    fill_s: float = 0  # For the requests that fill a shared limit to be admitted, before the one too many.
    compiles: bool = False  # The neighbour brings a new schema each time.
    event: Callable = events.nothing
    entry: str = ""  # A script to launch in place of the command.

    def requests(self, factor=1):
        return self.make(self.size * factor)


def _times(make, size):
    return lambda count: make(size) * count


def _busy_compiles(count):
    return bodies.samples(64) + bodies.wide_schemas(count)


def _needs_descriptors(count):
    return bodies.wide_schemas(count) + bodies.extract_examples(2) + bodies.web_pages(1)


def _boom(count):
    return [post({"text": "a", "json_schema": {"const": "boom"}})] * count


# Requests that each stalled or swelled 7c64b10, and faults that it answered wrongly.
EXAMPLES = [
    Case("backtracking check", bodies.backtracking, 200),
    Case("look-ahead check", bodies.look_ahead, 40_000),
    Case("forced run of 4,000 items", bodies.forced_run, 4000),
    Case("n of 4,096", bodies.samples, 4096, watch_s=_ENDLESS_S),
    Case("8,192 prompts", bodies.prompts, 8192, watch_s=_ENDLESS_S),
    Case("2,000 scored tokens", bodies.prompt_logprobs, 2000),
    Case("12 MB of empty lists", bodies.empty_lists, 4_000_000, (413,)),
    Case("60 MB of token ids", bodies.input_ids, 15_000_000, (413,)),
    Case("30,000 tokens, n of 4,096", bodies.shared_prompt, 30_000, watch_s=10),
    Case("50 sources", bodies.sources, 50, in_turn=True, watch_s=90),
    Case("wide schema, busy model", _busy_compiles, 1, watch_s=8),
    Case("killed workers", bodies.wide_schemas, 2, (200, 503), event=events.killed_workers),
    Case("fault in the compile pool", _boom, 1, (503,), entry=str(Path(__file__).with_name("faulty_pool.py"))),
    Case("cumulative stream", bodies.stream, 1000),
    Case("no descriptors", _needs_descriptors, 4, (200, 503), event=events.no_descriptors),
]

_SCORED_TOKENS = ENGINE.max_logprob_alternatives // 1000
_BODIES_OF_IDS = SERVER.max_body_memory * 3 // 4 // (SERVER.max_json_numbers * (NUMBER_COST + BYTE_COST * len("300,")))
_SOURCE_BYTES = 204 * ENGINE.max_source_chars  # What `--max-inflight-bytes` counts for a source in ASCII.


# Each has the largest size that its flag allows, its status there, and its status beyond. Where the size counts
# requests, they share the limit.
_LIMITS = [
    ("body bytes", bodies.long_string, SERVER.max_body_bytes, "--max-body-bytes", 200, 413),
    ("body depth", bodies.deep_body, SERVER.max_json_depth, "--max-json-depth", 200, 400),
    ("body values", bodies.empty_lists, SERVER.max_json_values, "--max-json-values", 200, 413),
    ("body numbers", bodies.input_ids, SERVER.max_json_numbers, "--max-json-numbers", 400, 413),
    (
        "body memory",
        _times(bodies.held_numbers, SERVER.max_json_numbers),
        _BODIES_OF_IDS,
        "--max-body-memory",
        200,
        503,
    ),
    ("tokenize", bodies.tokenize, ENGINE.max_prompt_chars, "--max-prompt-chars", 200, 400),
    ("detokenize", bodies.detokenize, SERVER.max_json_numbers, "--max-json-numbers", 200, 413),
    ("source", bodies.source, ENGINE.max_source_chars, "--max-source-chars", 200, 400),
    ("source in Chinese", bodies.chinese_source, ENGINE.max_source_chars, "--max-source-chars", 200, 400),
    (
        "sources in flight",
        partial(bodies.held_sources, num_chars=ENGINE.max_source_chars),
        ENGINE.max_inflight_bytes // _SOURCE_BYTES,
        "--max-inflight-bytes",
        200,
        503,
    ),
    ("scored prompt", bodies.prompt_logprobs, _SCORED_TOKENS, "--max-logprob-alternatives", 200, 400),
    (
        "logprobs in flight",
        _times(bodies.prompt_logprobs, _SCORED_TOKENS),
        ENGINE.max_pending_logprobs // ENGINE.max_logprob_alternatives,
        "--max-pending-logprobs",
        200,
        503,
    ),
    ("batch", bodies.judged_batch, ENGINE.max_batch_size, "--max-batch-size", 200, 400),
    (
        "full queue",
        _times(bodies.prompts, ENGINE.max_batch_size),
        ENGINE.max_queued_requests // ENGINE.max_batch_size,
        "--max-queued-requests",
        200,
        503,
    ),
    ("extract examples", bodies.extract_examples, SERVER.max_extract_examples, "--max-extract-examples", 200, 400),
    ("extract chunks", bodies.extract_chunks, SERVER.max_extract_chunks, "--max-extract-chunks", 200, 400),
    ("files to convert", bodies.web_pages, SERVER.max_pending_files, "--max-pending-files", 200, 503),
]
_WATCH_S = {"body memory": _ENDLESS_S, "full queue": _ENDLESS_S, "logprobs in flight": 10, "scored prompt": 40}

AT_LIMITS = [
    *(Case(name, make, size, (status,), watch_s=_WATCH_S.get(name, 20)) for name, make, size, _, status, _ in _LIMITS),
    Case("messages", bodies.messages, MAX_TURNS, (400,)),
    Case("chat messages", bodies.chat_messages, MAX_TURNS, (400,)),
    Case("body of messages", bodies.chat_messages, SERVER.max_json_values // 5 - 1, (400,)),
    Case("logit bias", bodies.logit_bias, SERVER.max_json_values - 10, (400,)),
    Case("longest prompt", partial(bodies.shared_prompt, n=1), CONTEXT - 16),
    Case("stop pattern", partial(bodies.stop_pattern, width=400), 500, (200, 400), watch_s=_ENDLESS_S),
    Case("endless check", partial(bodies.backtracking, length=40), 200),
    Case("source spans", bodies.spans, 4000),
    Case("longest forced run", partial(bodies.forced_run, num_tokens=20_000), 220, watch_s=_ENDLESS_S),
    Case("ambiguous tag", bodies.ambiguous_tag, 200, (200, 400), watch_s=_ENDLESS_S),
    Case("truncated conversation", bodies.long_conversation, 9000),
    Case("echo", bodies.echo, 8000),
    Case("many grammars", bodies.grammars, 4000, watch_s=_ENDLESS_S, compiles=True),
    Case("slow compiles", bodies.wide_schemas, 16, watch_s=_ENDLESS_S, compiles=True),
    Case("extract check", bodies.extract_backtracking, 200, (200, 400)),
    Case(
        "connections",
        bodies.short_samples,
        1,
        event=partial(events.idle_connections, count=SERVER.max_connections - 10),
    ),
]

_FILL_S = {"body memory": 1.5, "sources in flight": 3, "logprobs in flight": 1.5, "full queue": 1.5}
PAST_LIMITS = [
    Case(name, make, size + 1, (status,), flag, fill_s=_FILL_S.get(name, 0.7 if status == 503 else 0))
    for name, make, size, flag, _, status in _LIMITS
]

# Sizes that users bring. The table of growth sends ten times each too.
USUAL = [
    Case("body bytes", bodies.long_string, 4 << 20),
    Case("body values", bodies.empty_lists, 40_000),
    Case("body numbers", bodies.input_ids, 400_000, (400,)),
    Case("messages", bodies.messages, 1000, (200, 400)),
    Case("logit bias", bodies.logit_bias, 4000),
    Case("tokenize", bodies.tokenize, 200_000),
    Case("detokenize", bodies.detokenize, 200_000),
    Case("source", bodies.source, 100_000),
    Case("scored prompt", bodies.prompt_logprobs, 200),
    Case("echo", bodies.echo, 200),
    Case("batch", bodies.judged_batch, 50),
    Case("samples", bodies.short_samples, 50),
    Case("prompts", bodies.short_prompts, 50),
    Case("stop pattern", bodies.stop_pattern, 10),
    Case("backtracking check", partial(bodies.backtracking, length=16), 12),
    Case("source spans", bodies.spans, 100),
    Case("forced run", bodies.forced_run, 20),
    Case("cumulative stream", bodies.stream, 100),
    Case("incremental stream", partial(bodies.stream, incremental=True), 100),
    Case("many grammars", bodies.grammars, 20),
    Case("wide schema", bodies.wide_schema, 100),
    Case("extract examples", bodies.extract_examples, 200),
    Case("extract chunks", bodies.extract_chunks, 10),
]
