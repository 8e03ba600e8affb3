"""What a step needs for the images among its tokens: their embeddings, their positions and what they may see."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from structgen.engine.core.run.transfer import upload
from structgen.engine.core.sample import CoreSample
from structgen.engine.core.schedule.plan import Plan
from structgen.models.batch import ForwardBatch
from structgen.models.paged import PagedModel


class ImageError(Exception):
    """One sample's image could not be encoded, so nothing of the plan was run."""

    def __init__(self, sample: CoreSample, cause: Exception) -> None:
        super().__init__(f"the model could not encode the image: {type(cause).__name__}: {cause}")
        self.sample = sample


class StepImages:
    def __init__(self, model: PagedModel) -> None:
        self._model = model
        # Features of the images that a chunk boundary cuts, for the step that goes on with them.
        self._open: dict[str, Tensor] = {}

    def matter_to(self, plan: Plan) -> bool:
        """Whether a chunk holds part of an image, or comes before one that shifts positions. No graph can run that."""
        if self._model.takes_images:
            for sample, start, end in plan.chunks:
                for image in sample.spec.images:
                    if start <= image.positions[-1] and (end > image.positions[0] or sample.rope_shift):
                        return True
        return False

    def add_to(self, batch: ForwardBatch, plan: Plan) -> ForwardBatch:
        images, device = [image for sample, _, _ in plan.chunks for image in sample.spec.images], self._model.device
        if any(image.rope_offsets is not None for image in images):
            positions = np.concatenate([_rope_positions(*chunk) for chunk in plan.chunks], axis=1)
            batch = replace(batch, rope_positions=upload(positions, np.int32, device))
        if any(image.both_ways for image in images):
            sees_until = upload(np.concatenate([_sees_until(*chunk) for chunk in plan.chunks]), np.int32, device)
            batch = replace(batch, attention=replace(batch.attention, sees_until=sees_until))
        rows, features = self._features(plan)
        if not rows:
            return batch
        joined = torch.cat(features, dim=1)
        batch = replace(batch, image_rows=upload(rows, np.int64, device), image_embeddings=joined[0])
        return replace(batch, image_layers=joined[1:]) if len(joined) > 1 else batch

    def _features(self, plan: Plan) -> tuple[list[int], list[Tensor]]:
        """The rows of this step that stand for images, and the features of each image's part."""
        known, self._open = self._open, {}
        rows: list[int] = []
        features: list[Tensor] = []
        for (sample, start, end), row in zip(plan.chunks, plan.first_rows, strict=False):
            for image in sample.spec.images:
                first, last = bisect_left(image.positions, start), bisect_left(image.positions, end)
                if first < last:
                    if image.digest not in known:
                        try:
                            known[image.digest] = self._model.image_embeddings(image)
                        except Exception as error:
                            raise ImageError(sample, error) from error
                    rows += [row + position - start for position in image.positions[first:last]]
                    features.append(known[image.digest][:, first:last])
                if 0 < last < len(image.positions) and image.digest in known:
                    self._open[image.digest] = known[image.digest]
        return rows, features


def _rope_positions(sample: CoreSample, start: int, end: int) -> np.ndarray:
    """[3, end - start]: time, height and width, which are the same for text."""
    places = np.arange(start, end)
    positions, shift = np.tile(places + sample.position_offset, (3, 1)), 0
    for image in sample.spec.images:
        if image.rope_offsets is not None:
            own = np.array(image.positions)
            inside = (own >= start) & (own < end)
            origin = own[0] + shift + sample.position_offset
            positions[:, own[inside] - start] = origin + image.rope_offsets[:, inside]
            positions[:, places > own[-1]] += image.rope_shift
            shift += image.rope_shift
    return positions


def _sees_until(sample: CoreSample, start: int, end: int) -> np.ndarray:
    """[end - start]: each token's own position, or the last of the run of placeholders that it is in."""
    until = np.arange(start, end)
    for image in sample.spec.images:
        if image.both_ways:
            for run in np.split(image.positions, np.flatnonzero(np.diff(image.positions) > 1) + 1):
                until[max(0, run[0] - start) : max(0, run[-1] + 1 - start)] = run[-1]
    return until
