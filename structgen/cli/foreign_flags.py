"""SGLang's launch flags that structgen has no setting for. One that would change results stops the launch."""

# ruff: noqa: SIM905 (long lists of names read better as words)

import argparse
from collections.abc import Iterator

from structgen.engine.errors import ConfigError

# They tune how SGLang works, and not what it answers.
_TUNING = """attention_backend cuda_graph_bs decode_attention_backend decode_log_interval disable_cuda_graph_padding
    disable_custom_all_reduce disable_overlap_schedule enable_mixed_chunk enable_p2p_check enable_torch_compile
    log_level_http max_prefill_tokens num_continuous_decode_steps prefill_attention_backend sampling_backend
    schedule_conservativeness schedule_policy skip_server_warmup tokenizer_worker_num torch_compile_max_bs""".split()

# They switch on what is always on here.
_IMPLIED = "enable_cache_report enable_custom_logit_processor enable_lora enable_metrics enable_multimodal".split()

# Refused, unless given the value beside them, which turns the feature off.
_UNSUPPORTED = {
    **dict.fromkeys(["ep_size", "nnodes", "pipeline_parallel_size", "pp_size"], "1"),
    **dict.fromkeys(["base_gpu_id", "cpu_offload_gb", "node_rank"], "0"),
    **dict.fromkeys(
        """disaggregation_mode dist_init_addr enable_dp_attention enable_hierarchical_cache json_model_override_args
        skip_tokenizer_init speculative_algorithm speculative_draft_model_path speculative_eagle_topk
        speculative_num_draft_tokens speculative_num_steps torchao_config""".split()
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags, hidden from --help."""
    for name in (*_TUNING, *_IMPLIED, *_UNSUPPORTED):
        is_switch = name.startswith(("enable_", "disable_", "skip_"))
        how = {"action": "store_const", "const": []} if is_switch else {"nargs": "+"}
        parser.add_argument(f"--{name.replace('_', '-')}", help=argparse.SUPPRESS, **how)  # type: ignore[arg-type]


def review(args: argparse.Namespace) -> Iterator[str]:
    """A notice for each flag that is ignored. Raises ConfigError for one that must not be."""
    for name, neutral in _UNSUPPORTED.items():
        if getattr(args, name) not in (None, [neutral]):
            raise ConfigError(f"{name}: is not supported, and ignoring it would change results or the hardware used")
    for name in _TUNING:
        if getattr(args, name) is not None:
            yield f"--{name.replace('_', '-')} tunes SGLang's internals and has no effect here."
    if args.enable_lora is not None and not args.lora_paths:
        yield "--enable-lora has no effect without --lora-paths: adapters are loaded at start only."
    if args.enable_custom_logit_processor is not None and not args.logit_processors:
        yield "Requests can only name logit processors that --logit-processors NAME=module:function registers."
