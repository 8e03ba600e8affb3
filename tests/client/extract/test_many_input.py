"""What `extract_many` takes as its documents."""

import pytest

from structgen import InputError
from tests.client.fake_server import SCHEMA


class DataFrame(list):
    """Like that of pandas, it has `columns` and iterates over their names."""

    columns = property(list)


@pytest.mark.parametrize("documents", [DataFrame(["id", "text"]), {"text": ["a", "b"]}, "one text"])
def test_a_table_or_a_lone_text_is_refused_with_advice(connect, server, documents):
    with pytest.raises(InputError, match=r"pass .*a column"):
        connect(server).extract_many(documents, SCHEMA)


def test_a_column_of_a_dict_is_taken(connect, server):
    results = connect(server).extract_many({1: "a", 2: "b"}.values(), SCHEMA)
    assert [result.value["echo"] for result in results] == ["a", "b"]
