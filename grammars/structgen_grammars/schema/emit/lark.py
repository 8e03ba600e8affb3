"""Collects the rules and terminals of a Lark grammar."""

import math
import re
from json.encoder import encode_basestring_ascii

from structgen_grammars.schema import limits

_PARAMETER = "::_"


def literal(text: str) -> str:
    return encode_basestring_ascii(text)


def times(low: int, high: float) -> str:
    """The suffix of a repeat, the same in Lark and in a regex."""
    if high == math.inf:
        return "*" if low == 0 else f"{{{low},}}"
    return f"{{{low},{int(high)}}}"


class Lark:
    """Equal bodies share one name. Every name starts with `prefix`, in upper case for a terminal."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._bodies: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._count = 0
        self._num_chars = 0

    def reserve(self) -> str:
        """A name for a rule that is defined later."""
        self._count += 1
        return f"{self._prefix}_{self._count}"

    def define(self, name: str, body: str, *, parametric: bool = False) -> None:
        self._num_chars += len(body) + 16
        if self._num_chars > limits.MAX_GRAMMAR_CHARS:
            raise limits.exceeded("the schema's grammar is too large", "MAX_GRAMMAR_CHARS", "#")
        self._bodies[name + _PARAMETER * parametric] = body

    def rule(self, body: str) -> str:
        if body not in self._names:
            self._names[body] = self.reserve()
            self.define(self._names[body], body)
        return self._names[body]

    def terminal(self, body: str) -> str:
        key = f":{body}"
        if key not in self._names:
            self._names[key] = self.reserve().upper()
            self.define(self._names[key], body)
        return self._names[key]

    def text(self, start: str) -> str:
        """The grammar, with a rule called just `prefix` whose body is `start`."""
        self.define(self._prefix, start)
        if len(self._bodies) > limits.MAX_RULE_DEPTH:
            self._check_depth()
        return "".join(f"{name}: {body}\n" for name, body in self._bodies.items())

    def _check_depth(self) -> None:
        """Visit the rules as llguidance does when it loads them."""
        mention = re.compile(rf'"(?:[^"\\]|\\.)*"|\b({self._prefix}_\d+)', re.IGNORECASE)
        bodies = {name.removesuffix(_PARAMETER): body for name, body in self._bodies.items()}
        path = [iter([self._prefix])]
        while path:
            name = next(path[-1], None)
            if name is None:
                path.pop()
            elif name in bodies:
                path.append(iter(mention.findall(bodies.pop(name))))
                if len(path) > limits.MAX_RULE_DEPTH:
                    raise limits.exceeded("the schema's parts lead on too far", "MAX_RULE_DEPTH", "#")
