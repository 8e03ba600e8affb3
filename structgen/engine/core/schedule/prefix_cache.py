"""Finds the pages that already hold the start of a sample."""

import hashlib
import json
from array import array
from bisect import bisect_left

from structgen.engine.core.sample import CoreSample
from structgen.engine.core.schedule.pages import PagePool


class PrefixCache:
    """Keys each full page by a digest of all that its keys and values depend on."""

    def __init__(self, pool: PagePool, page_size: int) -> None:
        self._pool = pool
        self._page_size = page_size

    def find(self, sample: CoreSample) -> list[int]:
        num_pages = sample.max_cached // self._page_size
        self.extend_keys(sample, num_pages)
        return self._pool.find(sample.page_keys[:num_pages])

    def publish(self, sample: CoreSample) -> None:
        """Offer the pages that are full once the planned step has run.

        They can be shared within that very step, since each layer stores before it attends. That is how
        requests that arrive together compute their common prefix once.
        """
        num_pages = sample.num_computed // self._page_size
        self.extend_keys(sample, num_pages)
        for index in range(sample.num_published, num_pages):
            self._pool.publish(sample.pages[index], sample.page_keys[index])
        sample.num_published = num_pages

    def extend_keys(self, sample: CoreSample, num_pages: int) -> None:
        keys, spec = sample.page_keys, sample.spec
        for index in range(len(keys), num_pages):
            start, end = index * self._page_size, (index + 1) * self._page_size
            parent = keys[-1] if keys else _root_key(sample)
            digest = hashlib.sha256(parent + array("i", sample.tokens[start:end]).tobytes())
            for image in spec.images:
                if bisect_left(image.positions, start) < bisect_left(image.positions, end):
                    digest.update(image.digest.encode())
            keys.append(digest.digest())


def _root_key(sample: CoreSample) -> bytes:
    spec = sample.spec
    return hashlib.sha256(json.dumps([spec.cache_salt, spec.adapter, sample.position_offset]).encode()).digest()
