"""Where JSON values stand in an expression, which matters to llguidance's lexer and to a guard."""

import itertools
import math
from dataclasses import dataclass

from structgen_grammars.errors import GrammarLimitError, UnsupportedSchemaError
from structgen_grammars.regex.tree import Chars, Choice, Node, Repeat, Sequence, Text, choice, sequence
from structgen_grammars.syntax.nodes import FreeText, Json

MAX_BRANCHES = 32


@dataclass(frozen=True, slots=True)
class Lead:
    """What is sure to come just before a point."""

    text: str = ""
    open_texts: frozenset[Chars | FreeText] = frozenset()  # Runs of unbounded length that `text` has not ended.


def find_spans(root: Node) -> list[tuple[Json, Lead]]:
    """Each JSON value with the fixed text that opens it. Refuses one whose start could not be told from free text."""
    spans: list[tuple[Json, Lead]] = []
    _follow(root, Lead(), spans)
    return list(dict.fromkeys(spans))


def _follow(node: Node, lead: Lead, spans: list[tuple[Json, Lead]]) -> Lead:
    match node:
        case Text(value):
            text = lead.text + value
            return Lead(text, frozenset(run for run in lead.open_texts if _goes_on(run, text)))
        case Sequence(items):
            for item in items:
                lead = _follow(item, lead, spans)
            return lead
        case Choice(items):
            leads = [_follow(item, lead, spans) for item in items]
            ending = leads[0].text
            while not all(other.text.endswith(ending) for other in leads):
                ending = ending[1:]
            return Lead(ending, frozenset().union(*(other.open_texts for other in leads)))
        case (FreeText() as run) | Repeat(Chars() as run, most=None):
            return Lead("", lead.open_texts | {run})
        case Repeat(item, most=most):
            after = _follow(item, lead if most == 1 else Lead("", lead.open_texts), spans)
            return Lead("", after.open_texts | (lead.open_texts if node.least == 0 else frozenset()))
        case Json(pointer=pointer):
            if any(_goes_on(run, lead.text + '{"') for run in lead.open_texts):
                cause = "free text runs into this JSON value, so nothing tells where the value begins"
                raise UnsupportedSchemaError(cause, pointer, hint='Put a const_string between them, or exclude "{".')
            spans.append((node, lead))
    return Lead()


def _goes_on(run: Chars | FreeText, text: str) -> bool:
    if isinstance(run, FreeText):
        return not any(excluded in text for excluded in run.excludes)
    return all(char in run for char in text)


def split_branches(node: Node) -> list[Node]:
    """Alternatives that add up to the node, to be matched side by side.

    A schema's rules cut `{"name": ` into lexemes in their own way. Beside an alternative that begins with the same
    characters, the greedy lexer would follow the longer lexeme and lose the other alternative.
    """
    match node:
        case Sequence(items):
            parts = [split_branches(item) for item in items]
            count = math.prod(map(len, parts))
            _check_count(count)
            return [node] if count == 1 else [sequence(*picked) for picked in itertools.product(*parts)]
        case Choice(items):
            branches = [branch for item in items for branch in split_branches(item)]
            if len(branches) == len(items):
                others = [item for item in items if not _opens_with_json(item)]
                branches = [item for item in items if _opens_with_json(item)] + ([choice(*others)] if others else [])
            _check_count(len(branches))
            return branches
    return [node]


def _opens_with_json(node: Node) -> bool:
    match node:
        case Sequence(items):
            return _opens_with_json(next((i for i in items if not isinstance(i, Text) or i.value), items[0]))
        case Choice(items):
            return any(map(_opens_with_json, items))
        case Repeat(item):
            return _opens_with_json(item)
    return isinstance(node, Json)


def _check_count(count: int) -> None:
    if count > MAX_BRANCHES:
        cause = f"the tag has {count} alternatives that open with a JSON value, over the limit of {MAX_BRANCHES}"
        raise GrammarLimitError(cause, hint="Put the schemas in one anyOf.")
