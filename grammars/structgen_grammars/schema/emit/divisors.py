"""Terminals for the multiples of a number. Digits are bounded, so divisibility is a finite graph of terminals."""

import math
from collections.abc import Callable, Iterator

from structgen_grammars.schema import limits
from structgen_grammars.schema.emit.lark import Lark
from structgen_grammars.schema.ir import numbers
from structgen_grammars.schema.ir.shapes import Exact

_MAX_TRIAL_DIVISOR = 2_000


def multiples_of(step: Exact, width: int, lark: Lark, pointer: str) -> str:
    """A terminal for all multiples with up to `width` digits before the point. It also matches ill-formed numbers."""
    places = numbers.places(step)
    divisor = int(step * 10**places)
    if divisor == 10 ** (zeros := len(str(divisor)) - 1):
        whole = f"(0|[0-9]+0{{{zeros}}})" if zeros else "[0-9]+"
        return lark.terminal(rf"/-?{whole}(\.[0-9]{{0,{places}}}0*)?/")
    graphs = (_Graph(factor, places, lark, pointer).start(width) for factor in _coprime_factors(divisor))
    return lark.terminal(" & ".join(graphs))


def _coprime_factors(number: int) -> Iterator[int]:
    """Several small graphs side by side stand for one as large as their product."""
    for base in (10, *range(3, _MAX_TRIAL_DIVISOR, 2)):
        factor = 1
        for prime in (2, 5) if base == 10 else (base,):
            while number % prime == 0:
                number, factor = number // prime, factor * prime
        if factor > 1:
            yield factor
    if number > 1:
        yield number


class _Graph:
    """A state is how many digits are still to come, and what they must leave as a remainder."""

    def __init__(self, divisor: int, places: int, lark: Lark, pointer: str) -> None:
        self._divisor = divisor
        self._places = places
        self._lark = lark
        self._pointer = pointer
        self._states: dict[tuple[object, int, int], str] = {}

    def start(self, width: int) -> str:
        if math.gcd(self._divisor, 10) == 1:
            return self._lark.terminal(f'"-"? {self._open_state(width, 0)}')
        starts = [self._state(self._places + digits, 0) for digits in range(1, width + 1)]
        return self._lark.terminal(f'"-"? ({" | ".join(filter(None, starts))})')

    def _state(self, left: int, wanted: int) -> str:
        """The terminal for the rest of the number, or "" if there is no way to finish it."""
        return "" if wanted >= 10**left else self._remember(self._body, left, wanted)

    def _open_state(self, room: int, remainder: int) -> str:
        """The same while the length is open. This is quicker to match, but large for powers of two or five."""
        return self._remember(self._open_body, room, remainder)

    def _remember(self, body_of: Callable[[int, int], str], digits: int, remainder: int) -> str:
        key = (body_of, digits, remainder)
        if key not in self._states:
            if len(self._states) > limits.MAX_DIVISOR_STATES:
                hint = "Add a minimum and maximum, or use a multipleOf with smaller prime factors."
                raise limits.exceeded("multipleOf has too large a factor", "MAX_DIVISOR_STATES", self._pointer, hint)
            body = body_of(digits, remainder)
            self._states[key] = body and self._lark.terminal(body)
        return self._states[key]

    def _open_body(self, room: int, remainder: int) -> str:
        ending = self._state(self._places, -remainder * 10**self._places % self._divisor)
        digits = range(10) if room > 0 else ()
        targets = (self._open_state(room - 1, (10 * remainder + digit) % self._divisor) for digit in digits)
        return " | ".join(filter(None, [ending, _by_digit(targets)]))

    def _body(self, left: int, wanted: int) -> str:
        if left == 0:
            return "/0*/" if self._places else r"/(\.0+)?/"
        targets = (self._state(left - 1, (wanted - digit * 10 ** (left - 1)) % self._divisor) for digit in range(10))
        body = _by_digit(targets)
        if left == self._places:
            body = f'"." ({body})'
        return f"({body})?" if left <= self._places and wanted == 0 else body


def _by_digit(targets: Iterator[str]) -> str:
    return " | ".join(f'"{digit}" {target}' for digit, target in enumerate(targets) if target)
