import pytest

from structgen.client.extract.schemas import Schema
from structgen.engine.config import EngineConfig, configure
from structgen.engine.startup import load_encoder
from structgen.training.lessons import Teacher
from structgen_grammars import GrammarCompiler


@pytest.fixture(scope="session")
def teacher_of(tiny_model_dir):
    encoder = load_encoder(configure(EngineConfig, {"model_path": tiny_model_dir}))
    compiler = GrammarCompiler(encoder.tokenizer)
    return lambda schema, locale=None: Teacher(Schema(schema), locale, encoder, compiler)
