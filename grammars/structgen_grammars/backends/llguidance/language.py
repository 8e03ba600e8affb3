"""Prints an expression with intersection and complement as a terminal, whose automaton llguidance builds as needed."""

from collections.abc import Callable
from functools import cache

from structgen_grammars.backends.notation import char_class
from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.expressions import Op, Regex
from structgen_grammars.regex.tree import Chars
from structgen_grammars.schema.emit.lark import times
from structgen_grammars.schema.emit.string_lexemes import ANY_BYTES


def print_language(regex: Regex, define: Callable[[str], str]) -> str:
    """The terminal's name. `define` gives a name to a body."""

    @cache
    def name(part: Regex, ends_test: bool = False) -> str:
        """`ends_test` says that the part ends a further condition on text that is known to be well formed.

        There "anything" is any bytes at all. So llguidance sees at once that the condition is settled, where it would
        otherwise search all the states of the other conjuncts to prove it.
        """
        if ends_test and part is rx.ANYTHING:
            return define(ANY_BYTES)
        match part.op:
            case Op.CHARS:
                return define(f"/{char_class(Chars(part.chars))}/")
            case Op.REPEAT:
                return define(name(part.parts[0]) + times(part.low, part.high))
            case Op.SEQUENCE if part.parts:
                return define(" ".join([*map(name, part.parts[:-1]), name(part.parts[-1], ends_test)]))
            case Op.SEQUENCE:
                return '""'
            case Op.EITHER:
                return define(" | ".join(name(option, ends_test) for option in part.parts))
            case Op.NOT if ends_test:
                return define("~" + name(part.parts[0], True))
        tests = list(part.parts) if part.op is Op.BOTH else [part]
        text = next((test for test in tests if test.op is not Op.NOT), rx.ANYTHING)
        return define(" & ".join([name(text, ends_test), *(name(test, True) for test in tests if test is not text)]))

    return name(regex)
