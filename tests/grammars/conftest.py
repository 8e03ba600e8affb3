import copy
from functools import cache

import pytest
from tokenizers import AddedToken

from structgen_grammars import GrammarCompiler, Vocabulary


@pytest.fixture(scope="session")
def marked_vocabulary(tokenizer):
    """SmolLM2's, with the control and markup tokens of other model families, a second EOS and padding."""
    marked = copy.deepcopy(tokenizer)
    marked.add_tokens(
        [AddedToken(name, special=False) for name in ("<think>", "</think>", "<tool_call>", "</tool_call>")]
    )
    marked.add_tokens([AddedToken(name, special=True) for name in ("[TOOL_CALLS]", "<|python_tag|>", "[/THINK]")])
    return Vocabulary.from_tokenizer(marked, len(marked) + 50, [marked.eos_token_id, 0])


@pytest.fixture(scope="session")
def compiler_for(marked_vocabulary):
    return cache(lambda backend: GrammarCompiler(marked_vocabulary, backend=backend))


@pytest.fixture(scope="session")
def compiler(compiler_for):
    return compiler_for("auto")


@pytest.fixture(scope="session")
def byte_vocabulary():
    return Vocabulary.of_bytes()


@pytest.fixture(params=["llguidance", "xgrammar", "outlines"])
def backend(request):
    return request.param
