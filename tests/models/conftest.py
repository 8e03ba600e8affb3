import functools

import pytest

from tests.models import tiny


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """family -> (folder, transformers' own model), each made once. Tests must change neither."""

    @functools.cache
    def save(family, with_tokenizer=False):
        folder = tmp_path_factory.mktemp(family)
        if with_tokenizer:
            tiny.save_tokenizer(folder)
        return folder, tiny.save(family, folder)

    return save
