import pytest

from structgen_grammars import GrammarCompiler, Vocabulary


@pytest.fixture(scope="session")
def by_byte():
    """A compiler whose tokens are single bytes, which makes masks cheap."""
    return GrammarCompiler(Vocabulary.of_bytes())


@pytest.fixture(scope="session")
def by_token(tokenizer):
    return GrammarCompiler(tokenizer)
