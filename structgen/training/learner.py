"""The model with its adapter and optimizer, and the loss under the masks."""

from __future__ import annotations

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from safetensors import SafetensorError
from torch import Tensor

from structgen.models.checkpoint import Checkpoint
from structgen.models.devices import free_bytes, require_memory
from structgen.models.lora_files import adaptable_layers, weight_sample
from structgen.training.course import Course
from structgen.training.lessons import Lesson
from structgen.tuning import ADAPTER_FILES, MARK, digest_of_weights

_RANK, _ALPHA = 16, 32
_RATE, _RATE_WIDTH = 1e-3, 576  # The peak learning rate at this hidden size. A wider model gets a lower one.
_WARM_UP = 0.05
_PASS_TOKENS = 2048  # Short lessons go through the model together, up to this many tokens.
_BYTES_PER_TRAINED = 16  # A weight, its gradient and Adam's two moments.
_LOGIT_COPIES = 4
_ACTIVATION_COPIES = 3  # For each output of a linear layer, about so many numbers are kept for the backward pass.


def check_memory(checkpoint: Checkpoint, course: Course) -> bool:
    """Raise ModelError if training cannot fit. Returns whether it fits only by computing each layer twice."""
    skeleton, config = checkpoint.skeleton, checkpoint.config.get_text_config()
    shapes = [layer.weight.shape for layer in adaptable_layers(skeleton).values()]
    fixed = sum(weight.nbytes for weight in skeleton.parameters()) + _BYTES_PER_TRAINED * _RANK * sum(map(sum, shapes))
    tokens = max(course.longest, _PASS_TOKENS)
    logits = 4 * _LOGIT_COPIES * config.vocab_size * min(tokens, course.most_choices * tokens // course.longest)
    activations = 4 * _ACTIVATION_COPIES * tokens * sum(shape[0] for shape in shapes)
    if fixed + logits + activations <= free_bytes(checkpoint.device):
        return False
    layers = config.num_hidden_layers
    least = fixed + logits + 2 * activations // layers + 4 * tokens * config.hidden_size * layers
    require_memory(
        f"tuning {config.name_or_path!r}", least, checkpoint.device, "Use a smaller model or --chunk-tokens."
    )
    return True


class Learner:
    """Takes the steps of a course. Its state, with the step's number, is all that a later process needs."""

    def __init__(self, checkpoint: Checkpoint, steps: int, seed: int, *, recomputes: bool) -> None:
        self._device = checkpoint.device
        self._steps = steps
        self._base = checkpoint.load()
        layers = list(adaptable_layers(self._base))
        self.base_sample = {layers[-1]: weight_sample(self._base, layers[-1])}
        if recomputes:
            self._base.gradient_checkpointing_enable({"use_reentrant": False})
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed % 2**64)
            config = LoraConfig(r=_RANK, lora_alpha=_ALPHA, target_modules=layers, task_type="CAUSAL_LM")
            config.auto_mapping = dict(MARK)
            config.fan_in_fan_out = not isinstance(self._base.get_submodule(layers[0]), torch.nn.Linear)  # GPT-2's.
            self._model = get_peft_model(self._base, config).to(self._device)
        for module in self._base.modules():  # Only these are in training mode, so that no dropout draws.
            module.training = bool(getattr(module, "gradient_checkpointing", False))
        self._weights = {name: weight for name, weight in self._model.named_parameters() if weight.requires_grad}
        self._peak_rate = _RATE * min(1.0, math.sqrt(_RATE_WIDTH / self._base.config.get_text_config().hidden_size))
        self._optimizer = torch.optim.AdamW(self._weights.values(), weight_decay=0.0, fused=True)

    def learn(self, step: int, lessons: list[Lesson]) -> float:
        """Take a step, and return its mean loss at a choice."""
        choices, total = sum(len(lesson.choices) for lesson in lessons), 0.0
        for batch in _batches(lessons):
            with _repeatably() if self._device.type == "cuda" else nullcontext():
                loss = self.loss(batch) / choices
                loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(self._weights.values(), 1.0, foreach=True)
        rising, falling = (step + 1) / math.ceil(_WARM_UP * self._steps), (1 - step / self._steps) / (1 - _WARM_UP)
        self._optimizer.param_groups[0]["lr"] = self._peak_rate * min(rising, falling, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return total

    def loss(self, lessons: list[Lesson]) -> Tensor:
        """The sum over the choices of the cross entropy among the tokens that each one's mask allows."""
        tokens = [torch.tensor(lesson.tokens) for lesson in lessons]
        # Padding on the right is behind every token that counts, and so needs no attention mask.
        ids = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True).to(self._device)
        places = [(row, place) for row, lesson in enumerate(lessons) for place in lesson.choices]
        rows, columns = torch.tensor(places, device=self._device).T
        head = self._base.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0][rows, columns - 1][None]):
            logits = self._model(input_ids=ids[:, :-1], use_cache=False).logits[0].float()
        masks = np.stack([mask for lesson in lessons for mask in lesson.masks]).view(np.uint8)
        allowed = torch.from_numpy(np.unpackbits(masks, axis=1, count=logits.shape[1], bitorder="little"))
        logits = logits.masked_fill(allowed.to(self._device) == 0, -math.inf)
        return torch.nn.functional.cross_entropy(logits, ids[rows, columns], reduction="sum")

    def state(self) -> dict[str, Tensor]:
        """The adapter's weights and the optimizer's moments."""
        return {
            f"{name}:{part}": tensor.detach().cpu()
            for name, weight in self._weights.items()
            for part, tensor in {"weight": weight, **self._optimizer.state[weight]}.items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        for key, tensor in state.items():
            name, part = key.split(":")
            if part == "weight":
                self._weights[name].data.copy_(tensor)
            else:
                self._optimizer.state[self._weights[name]][part] = tensor.to(self._device, copy=True)

    def save(self, folder: Path) -> str:
        """Write the adapter in PEFT's format, and return a digest of its weights."""
        try:
            self._model.save_pretrained(str(folder), save_embedding_layers=False)
        except SafetensorError as error:
            raise OSError(str(error)) from None
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card.
        shutil.copymode(*(folder / name for name in ADAPTER_FILES))  # safetensors lets only the owner read its file.
        return digest_of_weights(folder)


@contextmanager
def _repeatably() -> Iterator[None]:
    """A GPU's quickest attention sums its gradients in no fixed order."""
    was_on, warned = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    deterministic: Any = torch.utils.deterministic
    fills = deterministic.fill_uninitialized_memory  # It would add a kernel to each allocation.
    torch.use_deterministic_algorithms(True)
    deterministic.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned)
        deterministic.fill_uninitialized_memory = fills


def _batches(lessons: list[Lesson]) -> Iterator[list[Lesson]]:
    size = max(1, _PASS_TOKENS // max(len(lesson.tokens) for lesson in lessons))
    return (lessons[start : start + size] for start in range(0, len(lessons), size))
