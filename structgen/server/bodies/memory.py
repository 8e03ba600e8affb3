"""The memory that the bodies of the requests in flight may take."""

from structgen.engine.errors import UnavailableError

# What a request holds for each of these, with the copies that validating and splitting make.
BYTE_COST, VALUE_COST, NUMBER_COST = 3, 400, 56
_SMALL_COST = 1 << 18


class BodyMemory:
    """One server's. A quarter is kept for small bodies, and a body that is alone gets in whatever it takes."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.used = 0

    def charge(self, held: int, wanted: int) -> None:
        """Let a request that holds some bytes hold so many instead, or raise an UnavailableError."""
        others = self.used - held
        room = self._most if wanted <= _SMALL_COST else self._most * 3 // 4
        if wanted > held and others and others + wanted > room:
            raise UnavailableError(f"the bodies in flight take too much memory (--max-body-memory {self._most})")
        self.used = others + wanted
