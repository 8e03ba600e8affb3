"""Lists in a reply whose items are made only as they are written out.

`AsyncEngine`'s replies hold a `LazyList` for each list of logprobs, and an `array` for an embedding.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class LazyList:
    """The list of `make(row)` for each row. An item is plain data, and about `item_weight` JSON values.

    `make_all` is a quicker way to all the items, for writing them: it may give tuples in place of lists.
    """

    rows: Sequence[Any]
    make: Callable[[Any], Any]
    item_weight: int
    make_all: Callable[[Sequence[Any]], list[Any]] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        return map(self.make, self.rows)

    def __getitem__(self, index: int | slice) -> Any:
        return list(map(self.make, self.rows[index])) if isinstance(index, slice) else self.make(self.rows[index])


def packed_bytes(reply: dict[str, Any]) -> int:
    """The memory of a reply's logprobs or embedding. A logprob's weight is also its size."""
    lists = (value for value in reply["meta_info"].values() if isinstance(value, LazyList))
    return 4 * len(reply.get("embedding", ())) + sum(len(each) * each.item_weight for each in lists)


def plain(replies: Any) -> Any:
    """A reply or a list of them, changed in place to hold only ordinary lists."""
    for reply in replies if isinstance(replies, list) else [replies]:
        for part in (reply, reply["meta_info"]):
            part.update({key: list(value) for key, value in part.items() if isinstance(value, LazyList | array)})
    return replies
