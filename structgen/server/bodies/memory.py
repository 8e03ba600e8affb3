"""The memory that the bodies of the requests in flight may take."""

from structgen.engine.errors import UnavailableError

# What a request holds for each of these, with the copies that validating and splitting make.
BYTE_COST, VALUE_COST, NUMBER_COST = 3, 400, 56
_SMALL_COST = 1 << 18


class BodyMemory:
    """One server's. A quarter is kept for small bodies, and a body that is alone gets in whatever it takes."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._used = {True: 0, False: 0}  # By small bodies, and by the others.

    @property
    def used(self) -> int:
        return sum(self._used.values())

    def charge(self, held: int, wanted: int) -> None:
        """Let a request that holds some bytes hold so many instead, or raise an UnavailableError."""
        was_small, is_small = held <= _SMALL_COST, wanted <= _SMALL_COST
        others = self._used[is_small] - (held if was_small == is_small else 0)
        kept, large = self._most // 4, self._used[False]
        room = max(kept, self._most - large) if is_small else self._most - max(kept, self._used[True])
        if wanted > held and others and others + wanted > room:
            raise UnavailableError(f"the bodies in flight take too much memory (--max-body-memory {self._most})")
        self._used[was_small] -= held
        self._used[is_small] += wanted
