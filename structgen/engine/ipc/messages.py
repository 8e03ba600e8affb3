"""What passes between the engine's front end (text) and its core (tokens).

Everything here is plain data, so the two can sit in one process or in two.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from structgen.engine.thinking.markers import Thinking
    from structgen.models.images import PromptImage
    from structgen_grammars import Lowered, Vocabulary


DRAWN, GUESSED, FORCED = range(3)  # A guessed token was drawn too, as a draft had expected. A forced one was not.


@dataclass(frozen=True, slots=True)
class Sampling:
    """Validated parameters of one sample. A temperature below 1e-6 is greedy."""

    max_new_tokens: int
    seed: int = 0  # Signed 64-bit, already derived for this sample.
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_new_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    logit_bias: dict[int, float] = field(default_factory=dict)
    processor: str | None = None
    custom_params: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class LogprobOptions:
    """Which logprobs to report beside each token's own."""

    top: int = 0
    token_ids: tuple[int, ...] = ()
    prompt_start: int = -1  # -1 reports none for the prompt.


@dataclass(frozen=True, slots=True)
class ThoughtSpec:
    """A thought that the core has a part in. It is closed after `budget` tokens, or at `last_place` in the output."""

    thinking: Thinking
    budget: int | None
    last_place: int
    grammar: Lowered | None = None  # Holds the thought, if the sample's own constraint begins after it.


@dataclass(frozen=True, slots=True)
class SampleSpec:
    """One sample of one prompt. The prompt plus `max_new_tokens` fits `CoreInfo.context_length`."""

    id: str  # Never reused, unlike a caller's rid.
    prompt_ids: list[int]
    sampling: Sampling
    constraint: Lowered | None = None
    source: str | None = None  # What verbatim strings are taken from.
    prediction: str | None = None  # What the output is expected to be like. Drafts guess from it.
    finish_within_budget: bool = False
    logprobs: LogprobOptions | None = None
    confidence: bool = False  # Report a TokenConfidence for each token.
    cache_salt: str = ""
    adapter: str | None = None
    images: tuple[PromptImage, ...] = ()
    embed: bool = False  # Return the prompt's embedding and generate nothing.
    each_step: bool = True  # False lets one update hold the tokens of several quick steps.
    request: str = ""  # The id of its request's first sample, if that is another. A request gets one fair share.
    thought: ThoughtSpec | None = None

    @property
    def needs_binding(self) -> bool:
        return self.constraint is not None or self.thought is not None


@dataclass(frozen=True, slots=True)
class Submit:
    """Queue samples. Those of one request are admitted in this order."""

    specs: list[SampleSpec]


@dataclass(frozen=True, slots=True)
class Abort:
    """End samples, each with a last update of kind "abort". Unknown ids are passed over."""

    ids: list[str]


@dataclass(frozen=True, slots=True)
class Call:
    """Run an action between two steps. A CallResult with the same id answers it.

    "stats" gives CoreStats. "flush_cache" gives False while samples are active, else True.
    "apply_model" gives `function(model)` of each worker, in a list.
    """

    id: str
    action: Literal["stats", "flush_cache", "apply_model"]
    function: Callable[[Any], Any] | None = None


@dataclass(frozen=True, slots=True)
class Shutdown:
    """Abort all samples and leave the loop."""


Command = Submit | Abort | Call | Shutdown

TokenLogprobs = bytes  # Natural logs at one position, as `packed_logprobs.py` lays them out.


@dataclass(slots=True)
class TokenConfidence:
    """How sure the model was of one token, from its raw logits. A forced token has 1, 1."""

    probability: float  # Among the tokens that the grammar allowed.
    allowed_mass: float  # The share of probability that the mask left.


@dataclass(frozen=True, slots=True)
class Finish:
    """Why a sample ended.

    "token": the last id is an EOS or stop token, and no part of the text.
    "grammar": the constraint admits nothing further; the last id is part of the text.
    "error": this sample alone failed; `status` is 400 where the request is to blame, else 500.
    """

    kind: Literal["token", "grammar", "length", "abort", "error"]
    message: str = ""
    status: int = 200
    param: str | None = None
    is_complete: bool = False  # The grammar could have ended where one of the request's own stop tokens came.


@dataclass(slots=True)
class Update:
    """A sample's progress since its last update. Lists run parallel to `token_ids`."""

    id: str
    token_ids: list[int]
    origins: bytes = b""  # DRAWN, GUESSED or FORCED
    logprobs: list[TokenLogprobs] | None = None
    confidence: list[TokenConfidence] | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None  # All come before the first token, or with it.
    cached_tokens: int = 0
    finish: Finish | None = None
    steered: bool = False
    num_preemptions: int = 0
    embedding: array[float] | None = None


@dataclass(frozen=True, slots=True)
class CallResult:
    """The answer to a Call: its value, or the exception that it raised."""

    id: str
    value: Any = None
    error: BaseException | None = None


Event = Update | CallResult
Emit = Callable[[list[Event]], None]  # Hands events to the front end, and never blocks.


@dataclass(frozen=True, slots=True)
class CoreInfo:
    """What the core found when it started."""

    vocab_size: int  # Ids below this exist in both the tokenizer and the logits.
    eos_token_ids: tuple[int, ...]
    context_length: int  # Also no more than the KV pool holds.
    max_running_requests: int
    max_total_tokens: int
    chunked_prefill_size: int
    page_size: int
    device: str
    dtype: str
    model_type: str
    architectures: tuple[str, ...]
    cuda_graphs: int  # How many were captured.
    takes_images: bool = False
    vocabulary: Vocabulary | None = None  # If the model generates. A core on a thread shares its own.


@dataclass(slots=True)
class CoreStats:
    """Gauges, then totals since the start."""

    running: int = 0
    waiting: int = 0
    free_slots: int = 0
    total_pages: int = 0
    used_pages: int = 0  # Held by running samples.
    cached_pages: int = 0  # Held by the prefix cache alone, so free to take.
    steps: int = 0
    graph_steps: int = 0
    step_seconds: float = 0.0
    model_tokens: int = 0
    guesses: int = 0
    preemptions: int = 0
    masks: int = 0
    mask_seconds: float = 0.0
