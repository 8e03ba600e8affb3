"""Finds the pages that already hold the start of a sequence."""

import hashlib
import json
from array import array
from bisect import bisect_left

from structgen.engine.core.sample import Sequence
from structgen.engine.core.schedule.pages import PagePool


class PrefixCache:
    """Keys each full page by a digest of all that its keys and values depend on."""

    def __init__(self, pool: PagePool, page_size: int) -> None:
        self._pool = pool
        self._page_size = page_size

    def find(self, sequence: Sequence) -> list[int]:
        num_pages = sequence.max_cached // self._page_size
        self.extend_keys(sequence, num_pages)
        return self._pool.find(sequence.page_keys[:num_pages])

    def publish(self, sequence: Sequence) -> None:
        """Offer the pages that are full once the planned step has run.

        They can be shared within that very step, since each layer stores before it attends. That is how
        requests that arrive together compute their common prefix once.
        """
        num_pages = sequence.num_computed // self._page_size
        if num_pages > sequence.num_published:
            self.extend_keys(sequence, num_pages)
            for index in range(sequence.num_published, num_pages):
                self._pool.publish(sequence.pages[index], sequence.page_keys[index])
            sequence.num_published = num_pages

    def extend_keys(self, sequence: Sequence, num_pages: int) -> None:
        keys, job = sequence.page_keys, sequence.job
        for index in range(len(keys), num_pages):
            start, end = index * self._page_size, (index + 1) * self._page_size
            parent = keys[-1] if keys else _root_key(sequence)
            digest = hashlib.sha256(parent + array("i", sequence.tokens[start:end]).tobytes())
            for image in job.images:
                if bisect_left(image.positions, start) < bisect_left(image.positions, end):
                    digest.update(image.digest.encode())
            keys.append(digest.digest())


def _root_key(sequence: Sequence) -> bytes:
    job = sequence.job
    return hashlib.sha256(json.dumps([job.cache_salt, job.adapter, sequence.position_offset]).encode()).digest()
