"""Rank 0, which makes all ranks look like one model."""

import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from structgen.models.batch import ForwardBatch
from structgen.models.checkpoint import Checkpoint
from structgen.models.decoder import DecoderModel
from structgen.models.errors import ModelError
from structgen.models.images import PromptImage
from structgen.models.options import ModelOptions
from structgen.models.paged import PagedModel
from structgen.models.parallel.group import RankGroup
from structgen.models.parallel.process import RankProcess
from structgen.models.parallel.sharding import Shard
from structgen.models.parallel.worker import Start, pack_batch
from structgen.models.trials import start_decoder
from structgen.models.weights import load_weights

_DEATH_NOTICE_S = 1.0  # How long a dying rank may take to exit after its connections have closed.


class ParallelModel(PagedModel):
    """Sends each call to the other ranks, then makes it on its own shard."""

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions) -> None:
        self._group = RankGroup(0, options.tp_size, in_order=options.deterministic)
        Shard(checkpoint.skeleton, self._group)  # Refuses what cannot be split before a process is started.
        self._folder = tempfile.TemporaryDirectory(prefix="structgen-ranks-")
        self._died = threading.Event()
        self._ranks: list[RankProcess] = []
        self._threads = torch.get_num_threads()
        try:
            self._local = self._start(checkpoint, options)
        except BaseException:
            self._stop()
            raise
        for name in PagedModel.__annotations__:
            setattr(self, name, getattr(self._local, name))

    def allocate_kv(self, num_pages: int, page_size: int) -> None:
        self._everywhere(lambda: self._local.allocate_kv(num_pages, page_size), "allocate_kv", num_pages, page_size)

    def allocate_states(self, num_rows: int) -> None:
        self._everywhere(lambda: self._local.allocate_states(num_rows), "allocate_states", num_rows)

    def forward(self, batch: ForwardBatch) -> Tensor:
        self._send("forward", pack_batch(batch))
        return self._collectively(lambda: self._local.forward(batch))

    def logits(self, hidden: Tensor, token_ids: Tensor | None = None) -> Tensor:
        return self._local.logits(hidden, token_ids)

    def image_embeddings(self, image: PromptImage) -> Tensor:
        return self._local.image_embeddings(image)

    def apply(self, func: Callable[[Any], Any]) -> list[Any]:
        # `func` is pickled on its own, so that a rank which cannot unpickle it reports that and lives on.
        results = self._everywhere(lambda: self._local.apply(func), "apply", cloudpickle.dumps(func))
        return [value for (value,) in results]

    def check_alive(self) -> None:
        for rank in self._ranks:
            rank.check_alive()

    def close(self) -> None:
        if hasattr(self, "_local"):
            self._stop()
            super().close()

    def _start(self, checkpoint: Checkpoint, options: ModelOptions) -> DecoderModel:
        device, store_file = checkpoint.device, str(Path(self._folder.name, "store"))
        threads = max(1, self._threads // options.tp_size)  # The ranks share the processor.
        torch.set_num_threads(threads)
        for rank in range(1, options.tp_size):
            own = replace(options, device=f"cuda:{device.index + rank}" if device.type == "cuda" else "cpu")
            self._ranks.append(RankProcess(rank, self._on_death))
            self._ranks[-1].send(Start(own, rank, store_file, threads, checkpoint.model_type, checkpoint.converter))
        weights = load_weights(checkpoint, options, self._group)
        for process in self._ranks:
            process.receive()  # Connecting to a rank that failed to load would only time out.

        def connect() -> DecoderModel:
            self._group.connect(store_file, device)
            return start_decoder(weights, options)

        self._send("connect")
        return self._collectively(connect)

    def _send(self, *call: Any) -> None:
        self.check_alive()
        for rank in self._ranks:
            rank.send(call)

    def _everywhere(self, local: Callable[[], Any], *call: Any) -> list[Any]:
        """Return each rank's result. Every answer is read even after a failure, so the ranks stay in step."""
        self._send(*call)
        results, errors = [], []
        for outcome in (local, *(rank.receive for rank in self._ranks)):
            try:
                results.append(outcome())
            except Exception as error:
                errors.append(error)
        if errors:
            self.check_alive()
            raise errors[0]
        return results

    def _collectively(self, work: Callable[[], Any]) -> Any:
        """Do work that needs all ranks. If one has died, name it in place of the broken connection."""
        try:
            return work()
        except ModelError:
            raise
        except RuntimeError:
            self._died.wait(_DEATH_NOTICE_S)
            self.check_alive()
            raise

    def _on_death(self) -> None:
        if not self._died.is_set():
            self._died.set()
            self._group.abort()

    def _stop(self) -> None:
        for rank in self._ranks:
            rank.stop()
        self._folder.cleanup()
        torch.set_num_threads(self._threads)
