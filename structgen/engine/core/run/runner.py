"""Runs a plan through the model, by CUDA graph where there is one."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from structgen.engine.core.run.images import StepImages
from structgen.engine.core.run.inputs import StepInputs
from structgen.engine.core.run.pass_clock import PassClock
from structgen.engine.core.run.transfer import upload
from structgen.engine.core.schedule.plan import Plan
from structgen.engine.core.sizing import Sizes
from structgen.models.batch import ForwardBatch
from structgen.models.graphs import StepGraphs
from structgen.models.paged import PagedModel

logger = logging.getLogger(__name__)


class Runner:
    """Owns the step's input tensors and the graphs that read them."""

    def __init__(self, model: PagedModel, sizes: Sizes) -> None:
        self._model = model
        self._sizes = sizes
        self._inputs = StepInputs(
            # A step may run over, to finish an image whose tokens all see each other.
            max_tokens=sizes.max_step_tokens + (sizes.context_length if model.takes_images else 0),
            num_slots=sizes.num_slots,
            context_length=sizes.context_length,
            page_size=sizes.page_size,
            adapter_names=model.adapter_names,
            has_states=bool(model.state_bytes),
            device=model.device,
        )
        self._graphs: StepGraphs | None = None
        self._images = StepImages(model)
        self.clock = PassClock(model.device)
        self.num_graph_steps = 0
        self.num_tokens = 0

    @property
    def num_graphs(self) -> int:
        return len(self._graphs.sizes) if self._graphs else 0

    def capture_graphs(self) -> None:
        """Capture the model as it is now, in place of any earlier graphs."""
        self._graphs, self._images = None, StepImages(self._model)
        if not self._sizes.graph_tokens:
            return
        if not self._model.graph_safe:
            logger.warning("This model cannot be captured in a CUDA graph, so it runs eagerly, which is slower.")
            return
        try:
            self._graphs = StepGraphs(self._run, self._padding_batch, self._sizes.graph_tokens)
        except RuntimeError as error:
            logger.warning("Capturing CUDA graphs failed, so the model runs eagerly, which is slower: %s", error)

    def stage(self, plan: Plan) -> Callable[[], Tensor]:
        """Send a plan's inputs, behind any pass that is under way. Gives what starts its own, once that is drawn from.

        The plan's tokens lead the hidden states that this returns, in its order. Only the rows that end a chunk or
        precede a draft or a checkpoint mean anything, unless a prompt is scored.
        """
        num_tokens = plan.first_rows[-1]
        self.num_tokens += num_tokens
        has_images = self._images.matter_to(plan)
        if not has_images and self._graphs and (size := self._graphs.bucket(num_tokens)):
            self._inputs.write(plan, size, min(size, self._sizes.num_slots))
            self.num_graph_steps += 1
            return partial(self._launch, partial(self._graphs.replay, size), size)
        self._inputs.write(plan, num_tokens, len(plan.chunks))
        batch = self._inputs.batch(num_tokens, len(plan.chunks))
        if has_images:
            batch = self._images.add_to(batch, plan)
        if num_tokens > len(plan.chunks) and not any(sample.prompt_logprobs for sample, _, _ in plan.chunks):
            wanted = {row - 1 for row in plan.first_rows[1:]}
            wanted.update(plan.rows_before_drafts.values(), *plan.checked_rows().values())
            batch = replace(batch, wanted_rows=upload(sorted(wanted), np.int64, self._model.device))
        return partial(self._launch, partial(self._run, batch), 0)

    def wait(self) -> None:
        """Block until the device is idle."""
        if self.clock.stream:
            self.clock.stream.synchronize()

    def _launch(self, forward: Callable[[], Tensor], graph_size: int) -> Tensor:
        self.clock.start()
        hidden = forward()
        self.clock.stop(graph_size)
        return hidden

    def _run(self, batch: ForwardBatch) -> Tensor:
        self._inputs.update_page_table()
        return self._model.forward(batch)

    def _padding_batch(self, size: int) -> ForwardBatch:
        num_sequences = min(size, self._sizes.num_slots)
        self.wait()
        self._inputs.write(Plan(), size, num_sequences)
        return self._inputs.batch(size, num_sequences)
