"""Loading a model's tokenizer."""

from functools import partial
from typing import Any

from structgen.models.errors import ModelError
from structgen.models.hub import described_in, explained, read_json


def load_tokenizer(path: str, *, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """Return the transformers tokenizer in a folder or Hub repository."""
    from transformers import AutoTokenizer

    with explained("the tokenizer", path):
        folder = described_in(path, revision)
        load = partial(AutoTokenizer.from_pretrained, folder, revision=revision, trust_remote_code=trust_remote_code)
        # Either value also rules out mistral-common's tokenizer, from which no masks can be made.
        tokenizer = load(fix_mistral_regex=False)
        if _is_tekken(tokenizer):  # transformers would "fix" any large vocabulary of a Mistral model.
            tokenizer = load(fix_mistral_regex=True)
            if tokenizer.eos_token is None:  # A tekken.json alone does not say.
                tokenizer.bos_token, tokenizer.eos_token, tokenizer.add_bos_token = "<s>", "</s>", True
        if not tokenizer.chat_template:
            tokenizer.chat_template = (read_json(path, "chat_template.json", revision) or {}).get("chat_template")
    # Given only a config, transformers builds the family's tokenizer with an empty vocabulary.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise ModelError(f"{path!r} has no tokenizer files. Name a model that has them with --tokenizer-path.")
    return tokenizer


def _is_tekken(tokenizer: Any) -> bool:
    """Mistral's byte-level one, which many checkpoints ship with a wrong pattern for splitting words."""
    from tokenizers.decoders import ByteLevel

    is_byte_level = tokenizer.is_fast and isinstance(tokenizer.backend_tokenizer.decoder, ByteLevel)
    return is_byte_level and "[INST]" in tokenizer.get_added_vocab()
