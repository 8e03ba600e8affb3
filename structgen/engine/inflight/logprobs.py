"""Logprobs as the protocol spells them: [logprob, token id, text or null] triples."""

from collections.abc import Callable, Sequence
from typing import Any

from structgen.engine.ipc.messages import LogprobOptions, TokenLogprobs

Spell = Callable[[int], str | bytes | None]


def logprob_lists(side: str, entries: Sequence[TokenLogprobs], options: LogprobOptions, spell: Spell) -> dict[str, Any]:
    """The `meta_info` keys of one side, "input" or "output". A position without a logprob has no alternatives."""

    def triples(entry: TokenLogprobs, pairs: list[tuple[float, int]]) -> list[list[Any]] | None:
        return None if entry.logprob is None else [[value, token_id, spell(token_id)] for value, token_id in pairs]

    lists: dict[str, Any] = {f"{side}_token_logprobs": [[e.logprob, e.token_id, spell(e.token_id)] for e in entries]}
    if options.top:
        lists[f"{side}_top_logprobs"] = [triples(entry, entry.top) for entry in entries]
    if options.token_ids:
        lists[f"{side}_token_ids_logprobs"] = [triples(entry, entry.chosen) for entry in entries]
    return lists
