import functools

import pytest

from tests.models import tiny


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """family -> (folder, transformers' own model), each made once. Tests must change neither."""

    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, tiny.save(family, folder)

    return save
