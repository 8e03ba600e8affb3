"""A transformers language model, run over a paged KV pool."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from structgen.models.attention import AttentionHook, PagedStep, Step, SurveyStep
from structgen.models.batch import ForwardBatch
from structgen.models.devices import choose_kv_dtype
from structgen.models.edits import Inventory, intercepts_calls
from structgen.models.fused import FusedDecoder, can_fuse
from structgen.models.head import Head, OuterHead
from structgen.models.images import IMAGE_FAMILIES, PromptImage
from structgen.models.invariant import InvariantMode
from structgen.models.kv_pool import KVPool
from structgen.models.lora import Adapters
from structgen.models.module_inputs import text_inputs, with_images
from structgen.models.options import ModelOptions
from structgen.models.paged import PagedModel
from structgen.models.positions import alibi_slopes, find_switched_rope, trained_length, uses_alibi
from structgen.models.recurrent import RecurrentHook
from structgen.models.state_pool import StatePool
from structgen.models.support import refusal
from structgen.models.vision import image_features
from structgen.models.weights import Weights


class DecoderModel(PagedModel):
    """A generating model, or one rank's share. It runs as a FusedDecoder if it can, else by transformers' modules."""

    def __init__(self, weights: Weights, options: ModelOptions) -> None:
        self.module = module = weights.module
        self.config, self.device, self.dtype = module.config, module.device, weights.projections.dtype
        self.vocab_size = len(module.get_output_embeddings().weight)
        self.eos_token_ids = _eos_token_ids(module)
        self.adapter_names = tuple(options.lora_paths)
        self.takes_images = self.config.model_type in IMAGE_FAMILIES
        self._projections = weights.projections
        self._shard = weights.shard
        self._adapters = Adapters(module, weights.adapters, options.deterministic)
        self._invariant = options.deterministic
        self._decoder = module.get_decoder()
        rope = find_switched_rope(self._decoder)
        self.rope_switch = rope.switch if rope else None
        self.context_length = rope.context_length if rope else trained_length(self._decoder.config)
        if uses_alibi(self._decoder.config):
            self._decoder.rotary_emb.inv_freq.zero_()  # Turns RoPE off; ALiBi takes its place.

        self._attention = AttentionHook(self._decoder, rope)
        self._recurrent = RecurrentHook(self._decoder)
        self._install_hooks()
        self.states = StatePool(self._recurrent.shapes(self.dtype), self.device)
        self.state_bytes = self.states.bytes_per_row
        self._survey = self._run_survey()
        kv_dtype = choose_kv_dtype(
            options.kv_cache_dtype, torch.float16 if options.quantization == "int8" else self.dtype
        )
        self.pool = KVPool(self._survey.shapes, self._survey.borrowed, kv_dtype, self.device)
        self.kv_bytes_per_token = self.pool.bytes_per_token
        self._kernel_options = {"invariant": self._invariant, "reuse_plan": True, "alibi_slopes": self._alibi_slopes()}

        self._pristine_decoder = Inventory(self._decoder)
        self._pristine_head = Inventory(module.get_output_embeddings())
        self.capturable = weights.shard is None  # The other ranks would not replay a graph.
        self._bind()

    @property
    def is_fused(self) -> bool:
        return self._fused is not None

    @property
    def graph_safe(self) -> bool:  # type: ignore[override]
        # Replaying a CUDA graph would skip the Python hooks that a user has added.
        return self.capturable and not (self._decoder_edited or self._head_edited)

    def allocate_kv(self, num_pages: int, page_size: int) -> None:
        with torch.inference_mode(False):
            self.pool.allocate(num_pages, page_size)

    def allocate_states(self, num_rows: int) -> None:
        with torch.inference_mode(False):
            self.states.allocate(num_rows)

    def forward(self, batch: ForwardBatch) -> Tensor:
        ids = batch.input_ids
        if batch.image_rows is not None:  # As in transformers, where a placeholder's id may have no embedding.
            ids = ids.index_fill(0, batch.image_rows, self._decoder.config.pad_token_id or 0)
        embeddings = self._embedding(ids[None])[0]
        if batch.image_rows is not None and batch.image_embeddings is not None:
            embeddings.index_copy_(0, batch.image_rows, batch.image_embeddings.to(embeddings.dtype))
        step = PagedStep(batch, self.pool, self.states, self._kernel_options)
        if self._fused is not None:
            return self._fused(embeddings, step)
        with self._adapters.applied(batch.adapters), self._mode:
            inputs = text_inputs(self._decoder, ids, embeddings, batch.positions)
            return self._run_modules(with_images(self._decoder, inputs, embeddings, batch), step)

    def logits(self, hidden: Tensor, token_ids: Tensor | None = None) -> Tensor:
        with self._mode if self._head_edited else nullcontext():
            return self._head(hidden, token_ids)

    def image_embeddings(self, image: PromptImage) -> Tensor:
        if not self.takes_images:
            return super().image_embeddings(image)
        return image_features(self.module, image, self.dtype)

    def apply(self, func: Callable[[Any], Any]) -> list[Any]:
        with torch.inference_mode(False), torch.no_grad():
            self._projections.give_back()
            try:
                with self.unpaged():
                    return [func(self.module)]
            finally:
                self._bind()

    @contextmanager
    def unpaged(self) -> Iterator[None]:
        """Meanwhile the module can be called as any other of transformers."""
        self._attention.remove()
        self._recurrent.switch(paged=False)
        try:
            yield
        finally:
            self._install_hooks()

    def _install_hooks(self) -> None:
        self._attention.install()
        self._recurrent.switch(paged=True)

    def _bind(self) -> None:
        """Rebuild what is derived from the modules (packed weights, fused layers), since `apply` may edit them."""
        self.module.requires_grad_(False)
        self._mode: Any = InvariantMode(self.module) if self._invariant else nullcontext()
        self._bind_decoder()
        self._bind_head()

    def _bind_decoder(self) -> None:
        decoder, shard = self._decoder, self._shard
        self._decoder_edited = self._pristine_decoder.changed()
        self._embedding = decoder.get_input_embeddings()
        self._adapters.rebind()
        self._fused: FusedDecoder | None = None  # Frees the old packed weights before new ones are made.
        self._projections.quantize_again()
        fusable = not self._decoder_edited and (shard is None or shard.keeps_activations_local)
        if fusable and can_fuse(decoder):
            positions = self.context_length + (self.rope_switch or 0)
            self._fused = FusedDecoder(
                decoder, self._survey.settings, positions, self._projections, self._adapters, self._invariant, shard
            )
        self._projections.pack_the_rest()

    def _bind_head(self) -> None:
        linear = self.module.get_output_embeddings()
        outer = [module for module in (self.module, self.module.base_model) if module is not self._decoder]
        self._head_edited = (
            linear is not self._pristine_head.root or self._pristine_head.changed() or any(map(intercepts_calls, outer))
        )
        self._head: Head | OuterHead
        if self._head_edited:
            self._head = OuterHead(self.module, self._decoder_output)
        else:
            self._head = Head(linear, self._decoder.config, self._projections, invariant=self._invariant)

    def _run_modules(self, inputs: dict[str, Any], step: Step) -> Tensor:
        self._recurrent.step = step if isinstance(step, PagedStep) else None
        output = self._decoder(**inputs, use_cache=False, paged_step=step)
        self._decoder_output = type(output)
        return output[0][0]

    def _run_survey(self) -> SurveyStep:
        survey = SurveyStep()
        ids = positions = torch.arange(2, device=self.device)
        try:
            embeddings = self._decoder.get_input_embeddings()(ids)
            self._run_modules(text_inputs(self._decoder, ids, embeddings, positions), survey)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise refusal(self.config, str(error)) from error
        if not survey.shapes:
            raise refusal(self.config, "its attention does not go through transformers' AttentionInterface")
        return survey

    def _alibi_slopes(self) -> Tensor | None:
        config, shard = self._decoder.config, self._shard
        if not uses_alibi(config):
            return None
        slopes = alibi_slopes(config.num_attention_heads).to(self.device)
        return slopes.split(self._survey.query_heads)[shard.group.rank].clone() if shard else slopes


def _eos_token_ids(module: Any) -> tuple[int, ...]:
    found: list[int] = []
    for source in (module.generation_config, module.config, module.config.get_text_config()):
        ids = getattr(source, "eos_token_id", None)
        found += [ids] if isinstance(ids, int) else ids or []
    return tuple(dict.fromkeys(found))
