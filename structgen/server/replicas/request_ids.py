"""The ids in flight on all replicas. Each engine knows only its own."""

import contextlib
from collections.abc import Iterator

from structgen.engine.errors import RequestError
from structgen.engine.inflight.registry import sample_ids
from structgen.engine.intake.split import Batch
from structgen.engine.wire.requests import GenerateRequest, PromptRequest
from structgen.engine.wire.validation import quote


class RequestIds:
    """Lives on the event loop."""

    def __init__(self, max_batch_size: int) -> None:
        self._max_batch_size = max_batch_size
        self._claims: dict[str, object] = {}

    @contextlib.contextmanager
    def claim(self, request: PromptRequest) -> Iterator[None]:
        """Hold a request's ids, and those of its samples. Raises RequestError if one is taken."""
        names = self._names(request)
        for name in names:
            if name in self._claims:
                raise RequestError(f"{quote(name)} is still in flight", "rid")
        self._claims.update(dict.fromkeys(names, object()))
        try:
            yield
        finally:
            for name in names:
                del self._claims[name]

    def snapshot(self, rid: str | None) -> dict[str, object]:
        """The present claim on an id. With None, those on every id."""
        if rid is None:
            return dict(self._claims)
        return {rid: self._claims[rid]} if rid in self._claims else {}

    def holds(self, rid: str, claim: object) -> bool:
        """Whether that request is still in flight. A later one with the same id does not count."""
        return self._claims.get(rid) is claim

    def _names(self, request: PromptRequest) -> list[str]:
        batch = Batch(request)
        n = batch.pick("sampling_params", 0).n if isinstance(request, GenerateRequest) else 1
        batch.pick("rid", 0)
        if len(batch.prompts) * n > self._max_batch_size:
            return []  # The engine refuses it.
        parents, children = sample_ids(request.rid, len(batch.prompts), n, batch.is_batch)
        return list(dict.fromkeys(parents + children))
