"""Drives matchers the way an engine does."""

import numpy as np


def allowed(matcher):
    row = np.full(matcher.num_words, -1, dtype=np.int32)
    matcher.fill_mask(row)
    return set(np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist())


def tokens_of(vocabulary, *parts):
    """Each part is a marker's name, for its token, or text to encode."""
    markers = vocabulary.markers
    return [t for part in parts for t in ([markers[part]] if part in markers else vocabulary.encode(part.encode()))]


def after(grammar, *parts):
    matcher = grammar.matcher()
    assert all(map(matcher.accept, tokens_of(grammar.vocabulary, *parts)))
    return matcher


def admits(grammar, *parts):
    """Whether every token, and then the end, is in its mask."""
    matcher = grammar.matcher()
    for token in [*tokens_of(grammar.vocabulary, *parts), grammar.vocabulary.eos_token_ids[0]]:
        if token not in allowed(matcher):
            return False
        assert matcher.accept(token)
    return True


def random_text(grammar, rng, max_tokens=200):
    """What a model that picks any allowed token writes, or None if it does not end in time."""
    matcher, vocabulary, text = grammar.matcher(), grammar.vocabulary, b""
    for _ in range(max_tokens):
        options = sorted(allowed(matcher))
        assert options, f"dead end after {text!r}"
        token = rng.choice(options)
        if token in vocabulary.eos_token_ids or (matcher.is_complete() and rng.random() < 0.2):
            return text.decode()
        assert matcher.accept(token)
        text += vocabulary.token_bytes(token)
    return None
