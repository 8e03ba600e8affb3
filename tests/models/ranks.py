"""Runs both ranks of a sharded model on threads of this process."""

from concurrent.futures import ThreadPoolExecutor

import torch

from structgen.models.checkpoint import Checkpoint
from structgen.models.parallel.group import RankGroup
from structgen.models.trials import start_decoder
from structgen.models.weights import load_weights
from tests.models.driver import SEQUENCES, Driver


def run_on_two_ranks(options, folder):
    """Each rank's logits for SEQUENCES[2:]."""

    def run(weights):
        weights.shard.group.connect(str(folder / "store"), cpu)
        return Driver(start_decoder(weights, options), SEQUENCES[2:]).run([(11,), (1,)])

    cpu = torch.device("cpu")
    shards = [load_weights(Checkpoint(options, cpu), options, RankGroup(rank, 2)) for rank in range(2)]
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(run, shards))
