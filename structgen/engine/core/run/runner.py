"""Runs a plan through the model, by CUDA graph where there is one."""

import logging
from bisect import bisect_left
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from structgen.engine.core.run.inputs import StepInputs
from structgen.engine.core.run.pass_clock import PassClock
from structgen.engine.core.run.transfer import upload
from structgen.engine.core.sample import CoreSample
from structgen.engine.core.schedule.scheduler import Plan
from structgen.engine.core.sizing import Sizes
from structgen.models.batch import ForwardBatch
from structgen.models.graphs import StepGraphs
from structgen.models.paged import PagedModel

logger = logging.getLogger(__name__)


class ImageError(Exception):
    """One sample's image could not be encoded, so nothing of the plan was run."""

    def __init__(self, sample: CoreSample, cause: Exception) -> None:
        super().__init__(f"the model could not encode the image: {type(cause).__name__}: {cause}")
        self.sample = sample


class Runner:
    """Owns the step's input tensors and the graphs that read them."""

    def __init__(self, model: PagedModel, sizes: Sizes) -> None:
        self._model = model
        self._sizes = sizes
        self._inputs = StepInputs(
            max_tokens=sizes.max_step_tokens,
            num_slots=sizes.num_slots,
            context_length=sizes.context_length,
            page_size=sizes.page_size,
            adapter_names=model.adapter_names,
            has_states=bool(model.state_bytes),
            device=model.device,
        )
        self._graphs: StepGraphs | None = None
        # Embeddings of the images that a chunk boundary cuts, for the step that goes on with them.
        self._open_images: dict[str, Tensor] = {}
        self.clock = PassClock(model.device)
        self.num_graph_steps = 0
        self.num_tokens = 0

    @property
    def num_graphs(self) -> int:
        return len(self._graphs.sizes) if self._graphs else 0

    def capture_graphs(self) -> None:
        """Capture the model as it is now, in place of any earlier graphs."""
        self._graphs, self._open_images = None, {}
        if not self._sizes.graph_tokens:
            return
        if not self._model.graph_safe:
            logger.warning("This model cannot be captured in a CUDA graph, so it runs eagerly, which is slower.")
            return
        try:
            self._graphs = StepGraphs(self._run, self._padding_batch, self._sizes.graph_tokens)
        except RuntimeError as error:
            logger.warning("Capturing CUDA graphs failed, so the model runs eagerly, which is slower: %s", error)

    def forward(self, plan: Plan) -> Tensor:
        """Start the forward pass. The plan's tokens lead the returned hidden states, in its order.

        Only each chunk's last row and those at checkpoints mean anything, unless the plan has a prompt to score.
        """
        hidden, size = self._launch(plan)
        self.clock.stop(size)
        return hidden

    def wait(self) -> None:
        """Block until the device is idle."""
        if self._model.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def _launch(self, plan: Plan) -> tuple[Tensor, int | None]:
        """The hidden states, and the size of the graph that gives them, if one does."""
        num_tokens = plan.first_rows[-1]
        self.num_tokens += num_tokens
        images = self._image_inputs(plan) if self._model.takes_images else None
        if images is None and self._graphs and (size := self._graphs.bucket(num_tokens)):
            self._inputs.write(plan, size, min(size, self._sizes.num_slots))
            self.num_graph_steps += 1
            self.clock.start()
            return self._graphs.replay(size), size
        self._inputs.write(plan, num_tokens, len(plan.chunks))
        batch = self._inputs.batch(num_tokens, len(plan.chunks))
        if images is not None:
            batch = replace(batch, image_rows=images[0], image_embeddings=images[1])
        if num_tokens > len(plan.chunks) and not any(sample.prompt_logprobs for sample, _, _ in plan.chunks):
            wanted = {row - 1 for row in plan.first_rows[1:]}.union(*plan.checked_rows().values())
            batch = replace(batch, wanted_rows=upload(sorted(wanted), np.int64, self._model.device))
        self.clock.start()
        return self._run(batch), None

    def _run(self, batch: ForwardBatch) -> Tensor:
        self._inputs.update_page_table()
        return self._model.forward(batch)

    def _padding_batch(self, size: int) -> ForwardBatch:
        num_sequences = min(size, self._sizes.num_slots)
        self.wait()
        self._inputs.write(Plan(), size, num_sequences)
        return self._inputs.batch(size, num_sequences)

    def _image_inputs(self, plan: Plan) -> tuple[Tensor, Tensor] | None:
        """The rows of this step that stand for images, and their embeddings."""
        known, self._open_images = self._open_images, {}
        rows: list[int] = []
        embeddings: list[Tensor] = []
        for (sample, start, end), row in zip(plan.chunks, plan.first_rows, strict=False):
            for positions, values in self._images_in(sample, start, end, known):
                rows += [row + position - start for position in positions]
                embeddings.append(values)
        return (upload(rows, np.int64, self._model.device), torch.cat(embeddings)) if rows else None

    def _images_in(
        self, sample: CoreSample, start: int, end: int, known: dict[str, Tensor]
    ) -> list[tuple[list[int], Tensor]]:
        found = []
        for image in sample.spec.images:
            first, last = bisect_left(image.positions, start), bisect_left(image.positions, end)
            if first < last:
                if image.digest not in known:
                    try:
                        known[image.digest] = self._model.image_embeddings(image)
                    except Exception as error:
                        raise ImageError(sample, error) from error
                found.append((image.positions[first:last], known[image.digest][first:last]))
            if 0 < last < len(image.positions) and image.digest in known:
                self._open_images[image.digest] = known[image.digest]
        return found
