import copy
import random

import pytest
from tokenizers import AddedToken

from structgen_grammars import GrammarCompiler, Vocabulary
from tests.grammars.matching.budget.drawing import RandomModel


@pytest.fixture(scope="package")
def compiler(tokenizer):
    """Over SmolLM2's vocabulary, with a markup token and a control token that tags may name."""
    marked = copy.deepcopy(tokenizer)
    marked.add_tokens([AddedToken("</think>", special=False), AddedToken("[CALL]", special=True)])
    return GrammarCompiler(marked)


@pytest.fixture(scope="package")
def byte_compiler():
    """A token for each byte, so that an output passes through every state that there is."""
    return GrammarCompiler(Vocabulary.of_bytes())


@pytest.fixture(scope="package")
def model(compiler):
    return RandomModel(compiler.vocabulary, random.Random(0))


@pytest.fixture(scope="package")
def byte_model(byte_compiler):
    return RandomModel(byte_compiler.vocabulary, random.Random(0))
