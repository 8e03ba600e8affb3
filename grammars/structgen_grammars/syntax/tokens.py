"""Finds the tokens that a constraint names in a vocabulary."""

from weakref import WeakKeyDictionary

from cachetools import cached

from structgen_grammars.errors import GrammarError, UnsupportedSchemaError
from structgen_grammars.syntax.nodes import Token
from structgen_grammars.vocabulary import Vocabulary


def listed_tokens(node: Token, vocabulary: Vocabulary) -> list[int]:
    """The ids that the node lists, whether it is negated or not. Refuses one that cannot stand in an output."""
    found = {_find(token, node, vocabulary): token for token in node.tokens}
    for token, name in found.items():
        if not node.negated and (token in vocabulary.eos_token_ids or not vocabulary.token_bytes(token)):
            cause = f"the token {name!r} {'ends the output' if token in vocabulary.eos_token_ids else 'is unused'}"
            raise UnsupportedSchemaError(f"{cause}, so it cannot be a part of one", node.pointer, hint="Leave it out.")
    return sorted(found)


@cached(WeakKeyDictionary(), key=lambda vocabulary: vocabulary)
def tokens_by_spelling(vocabulary: Vocabulary) -> dict[bytes, int]:
    """Of two tokens that are spelt alike the later is kept, since SentencePiece lists its fallback bytes first."""
    return {spelling: token for token in range(vocabulary.size) if (spelling := vocabulary.token_bytes(token))}


def _find(token: int | str, node: Token, vocabulary: Vocabulary) -> int:
    if isinstance(token, int):
        if not 0 <= token < vocabulary.size:
            raise GrammarError(f"there is no token {token} among the vocabulary's {vocabulary.size}", node.pointer)
        return token
    found = vocabulary.markers.get(token)
    if found is None:
        found = tokens_by_spelling(vocabulary).get(token.encode(errors="surrogatepass"))
    if found is None:
        raise GrammarError(f"{token!r} is not one token of this vocabulary", node.pointer, hint="Match it as text.")
    return found
