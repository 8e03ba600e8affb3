"""Loading a model's tokenizer."""

from typing import Any

from structgen.models.errors import ModelError
from structgen.models.hub import described_in, explained


def load_tokenizer(path: str, *, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """Return the transformers tokenizer in a folder or Hub repository."""
    from transformers import AutoTokenizer

    with explained("the tokenizer", path):
        folder = described_in(path, revision)
        tokenizer = AutoTokenizer.from_pretrained(folder, revision=revision, trust_remote_code=trust_remote_code)
    # Given only a config, transformers builds the family's tokenizer with an empty vocabulary.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise ModelError(f"{path!r} has no tokenizer files. Name a model that has them with --tokenizer-path.")
    return tokenizer
