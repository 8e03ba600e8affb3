"""Sends requests to a replica that has compiled their schema, by giving Ray Serve the schema as a model id."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Iterator

from structgen.engine.errors import RequestError
from structgen.engine.intake.split import constraint_text
from structgen.engine.wire.requests import GenerateOptions, GenerateRequest
from structgen.engine.wire.sampling_params import CONSTRAINT_FIELDS

# Serve tells the whole cluster of each new id and remembers it, so schemas share a fixed number of them.
NUM_GROUPS = 256
MOST_PINNED = 8


def group_of(request: GenerateRequest, options: GenerateOptions) -> str:
    """A name that requests with the same constraint share; empty without one. A batch goes by its first prompt's."""
    params = request.sampling_params if isinstance(request.sampling_params, list) else [request.sampling_params]
    constraints = [options.constraint and options.constraint.text, request.json_schema, request.structural_tag]
    constraints += [getattr(first, kind) for first in params[:1] for kind in CONSTRAINT_FIELDS]
    constraint = next((one for one in constraints if one not in (None, "")), None)
    if constraint is not None:
        with contextlib.suppress(RequestError):  # The replica says what is wrong with it, and where.
            return str(zlib.crc32(constraint_text(constraint, "").encode(errors="replace")) % NUM_GROUPS)
    return ""


class Affinity:
    """Pins only a few requests at a time to their group's replica, or a job with one schema would all go to one."""

    def __init__(self, num_replicas: int) -> None:
        self._most_in_all = MOST_PINNED * num_replicas
        self._pinned: Counter[str] = Counter()

    @contextlib.contextmanager
    def pin(self, group: str) -> Iterator[str]:
        """The model id to give Serve for one request. An empty one leaves Serve to choose by load."""
        if not group or self._pinned[group] >= MOST_PINNED or self._pinned.total() >= self._most_in_all:
            yield ""
            return
        self._pinned[group] += 1
        try:
            yield group
        finally:
            self._pinned[group] -= 1
