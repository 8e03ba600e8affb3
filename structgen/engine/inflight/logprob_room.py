"""The bound on the logprobs that all requests in flight hold."""

from collections import Counter

from structgen.engine.errors import UnavailableError
from structgen.engine.inflight.request import InflightRequest


class LogprobRoom:
    """Counts alternatives. A prompt's count before it runs, and an output's as they come.

    An output seldom reaches its token limit, so counting that ahead would turn ordinary requests away.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._held: Counter[InflightRequest] = Counter()
        self.total = 0

    def admit(self, inflight: InflightRequest, count: int) -> None:
        """Count those of a request's prompts, or raise UnavailableError."""
        if count and self.total + count > self._most:
            raise self.refusal()
        self.add(inflight, count)

    def add(self, inflight: InflightRequest, count: int) -> InflightRequest | None:
        """Count more. If the bound is passed, gives the unfinished request that holds most, which must end."""
        self._held[inflight] += count
        self.total += count
        if self.total <= self._most:
            return None
        return max((each for each in self._held if each.unfinished), key=self._held.__getitem__)

    def release(self, inflight: InflightRequest) -> None:
        self.total -= self._held.pop(inflight, 0)

    def refusal(self) -> UnavailableError:
        return UnavailableError(f"too many logprobs are in flight (--max-pending-logprobs {self._most})")
