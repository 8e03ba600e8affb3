"""How much the requests in flight may hold: samples, and the memory of their prompts, sources and grammars."""

from collections import Counter
from collections.abc import Hashable

from structgen.engine.config import EngineConfig
from structgen.engine.errors import RequestError, UnavailableError
from structgen.engine.intake.prepare import TOKEN_BYTES, PreparedPrompt
from structgen_grammars.backends.select import loaded_bytes


class Allowance:
    """A capacity, and beyond it a reserve of an eighth for small holders, so that large ones cannot shut them out."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.total = 0
        self._reserve = capacity // 8
        self._most_small = max(1, self._reserve // 16)
        self._small_total = 0
        self._held: dict[Hashable, int] = {}

    def has_room(self, amount: int) -> bool:
        is_reserved = amount <= self._most_small and self._small_total + amount <= self._reserve
        return is_reserved or self.total + amount <= self.capacity

    def take(self, holder: Hashable, amount: int) -> None:
        """Set what the holder has."""
        self.give_back(holder)
        if amount:
            self._held[holder] = amount
            self._count(amount, 1)

    def give_back(self, holder: Hashable) -> None:
        self._count(self._held.pop(holder, 0), -1)

    def _count(self, amount: int, sign: int) -> None:
        self.total += sign * amount
        if amount <= self._most_small:
            self._small_total += sign * amount


class MemoryRoom:
    """Counts each request against `--max-inflight-bytes`. A grammar that is a request's only one is counted once."""

    def __init__(self, config: EngineConfig) -> None:
        self.allowance = Allowance(config.max_inflight_bytes)
        self._most_loaded = config.max_loaded_bytes
        self._grammar_of: dict[Hashable, str] = {}
        self._num_users: Counter[str] = Counter()

    def admit(self, request: Hashable, prompts: list[PreparedPrompt]) -> None:
        """Count a request, or refuse it."""
        grammars = {(each.lowered.key, each.source): each.lowered for each in prompts if each.lowered}
        loaded = [loaded_bytes(lowered, source) for (_, source), lowered in grammars.items()]
        # The core loads no more of a request's grammars while it holds so much of them.
        grammar_bytes = min(sum(loaded), self._most_loaded + max(loaded, default=0))
        grammar_bytes += sum({key: lowered.size_bytes for (key, _), lowered in grammars.items()}.values())
        source_bytes = sum(4 * len(source or "") for _, source in grammars)
        source_bytes += sum(4 * len(text or "") for text in {each.prediction for each in prompts})
        size = TOKEN_BYTES * sum(len(each.prompt_ids) for each in prompts) + source_bytes + grammar_bytes
        shared = next((key for key, source in grammars if source is None and len(grammars) == 1), None)
        self._check(size, size - grammar_bytes if shared in self._num_users else size)
        if shared is not None:
            self._grammar_of[request] = shared
            self._num_users[shared] += 1
            self.allowance.take(shared, grammar_bytes)
            size -= grammar_bytes
        self.allowance.take(request, size)

    def release(self, request: Hashable) -> None:
        self.allowance.give_back(request)
        if shared := self._grammar_of.pop(request, None):
            self._num_users[shared] -= 1
            if not self._num_users[shared]:
                del self._num_users[shared]
                self.allowance.give_back(shared)

    def _check(self, size: int, added: int) -> None:
        most = self.allowance.capacity
        if size > most:
            cause = f"the request's prompts, sources and grammars would hold about {size} bytes"
            raise RequestError(f"{cause}; --max-inflight-bytes allows {most}. Send fewer at a time")
        if not self.allowance.has_room(added):
            raise UnavailableError(f"the requests in flight hold too much memory (--max-inflight-bytes {most})")
