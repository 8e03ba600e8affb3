"""Recognising a text that a model has seen, without keeping the text."""

import hashlib
import unicodedata


def seen_digest(text: str) -> str:
    """The SHA-256 of a text in NFC, with each run of whitespace as one space. Adapters store these, so it is fixed."""
    plain = " ".join(unicodedata.normalize("NFC", text).split())
    return hashlib.sha256(plain.encode(errors="surrogatepass")).hexdigest()
