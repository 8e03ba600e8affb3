"""The main program of each rank but 0. It ends when rank 0 does."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
import torch
from transformers.utils import logging as transformers_logging

from structgen.models.batch import ForwardBatch
from structgen.models.checkpoint import Checkpoint
from structgen.models.decoder import DecoderModel
from structgen.models.devices import use_device
from structgen.models.errors import ModelError
from structgen.models.options import ModelOptions
from structgen.models.parallel.group import RankGroup
from structgen.models.registry import Converter, register_converter
from structgen.models.trials import start_decoder
from structgen.models.weights import load_weights
from structgen_kernels.layouts import AttentionBatch, StateBatch


@dataclass(frozen=True)
class Start:
    """The first message to a rank."""

    options: ModelOptions
    rank: int
    store_file: str
    threads: int
    model_type: str
    converter: Converter | None  # It may have been registered in rank 0's process alone.


def pack_batch(batch: ForwardBatch) -> dict[str, np.ndarray]:
    """Copy a batch to the host, with only the rows of the page table that it uses."""
    attention = batch.attention
    tensors = vars(batch) | (vars(batch.states) if batch.states else {})
    tensors |= {
        "query_start": attention.query_start,
        "seq_lens": attention.seq_lens,
        "page_table": attention.page_table[attention.slots],
        "sees_until": attention.sees_until,
    }
    given = {name: value.cpu() for name, value in tensors.items() if torch.is_tensor(value)}
    return {name: (value.float() if value.is_floating_point() else value).numpy() for name, value in given.items()}


def _unpack_batch(arrays: dict[str, np.ndarray], device: torch.device) -> ForwardBatch:
    tensors = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
    query_start, seq_lens, page_table = map(tensors.pop, ("query_start", "seq_lens", "page_table"))
    slots = torch.arange(len(seq_lens), dtype=torch.int32, device=device)
    rows = [tensors.pop(name) for name in ("sources", "targets", "kept") if name in tensors]
    states = StateBatch(query_start, *rows) if rows else None  # type: ignore[arg-type]
    attention = AttentionBatch(query_start, seq_lens, slots, page_table, sees_until=tensors.pop("sees_until", None))
    return ForwardBatch(**tensors, attention=attention, states=states)


class _Worker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._start: Start = self._receive()
        options = self._start.options
        self._group = RankGroup(self._start.rank, options.tp_size, in_order=options.deterministic)

    def run(self) -> None:
        """A failure in a collective call ends the process, since the ranks could not agree again."""
        self._answer(self._load)
        self._receive()  # All ranks have their weights.
        self._group.connect(self._start.store_file, self._device)
        model = start_decoder(self._weights, self._start.options)
        while True:
            match self._receive():
                case ("forward", arrays):
                    with torch.inference_mode():
                        model.forward(_unpack_batch(arrays, self._device))
                case ("allocate_kv", num_pages, page_size):
                    self._answer(partial(model.allocate_kv, num_pages, page_size))
                case ("allocate_states", num_rows):
                    self._answer(partial(model.allocate_states, num_rows))
                case ("apply", pickled):
                    self._answer(partial(_apply, model, pickled))

    def _load(self) -> None:
        start = self._start
        torch.set_num_threads(start.threads)
        if start.converter:
            register_converter(start.model_type, start.converter)
        self._device = use_device(start.options.device)
        self._weights = load_weights(Checkpoint(start.options, self._device), start.options, self._group)

    def _receive(self) -> Any:
        return cloudpickle.loads(self._connection.recv_bytes())

    def _answer(self, work: Callable[[], Any]) -> None:
        try:
            answer = cloudpickle.dumps((work(), None))
        except Exception as error:
            answer = cloudpickle.dumps((None, ModelError(f"On rank {self._start.rank}: {error!r}")))
        self._connection.send_bytes(answer)


def _apply(model: DecoderModel, pickled: bytes) -> list[Any]:
    return model.apply(cloudpickle.loads(pickled))


if __name__ == "__main__":
    transformers_logging.disable_progress_bar()
    with suppress(EOFError, ConnectionError), torch.no_grad():
        _Worker(Connection(int(sys.argv[1]))).run()
