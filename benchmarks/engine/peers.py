"""structgen and a peer, with the same prompts in the same run: the restaurant job, greedy, and prompts alone."""

import json
import time
from importlib.util import find_spec

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.engine.servers import Endpoint, joined
from benchmarks.engine.workloads import RECORD_TOKENS, count_valid, endless, field_accuracy, require_valid

_PROMPT_LENGTHS = (512, 4000)
_PROMPTS_AT_ONCE = 8


def against_transformers(launcher, workloads, args):
    server, peer = launcher.server(), _Transformers(workloads, args)
    for clients in args.clients:
        _compare(server, "transformers + xgrammar", peer.run, workloads, clients, args)


def prompts_against_transformers(launcher, workloads, args):
    """Each prompt is read, and answered with one token. They are of one length, so that transformers pads none."""
    server, model = launcher.server(), _load(args)
    helpers = [name for name in ("fla", "causal_conv1d") if find_spec(name)]
    print(f"transformers' packages for recurrent layers: {', '.join(helpers) or 'none'}")
    for length in _PROMPT_LENGTHS:
        runs, peer_seconds = [], []
        for count in [1] + [args.rounds] * args.turns:
            prompts = workloads.random_prompts(count * _PROMPTS_AT_ONCE, length)
            runs.append(server.run([endless(prompt, 1) for prompt in prompts], _PROMPTS_AT_ONCE))
            assert runs[-1].total("prompt_tokens") - runs[-1].total("cached_tokens") == length * len(prompts)
            peer_seconds.append(_seconds_to_read(model, prompts))
        del runs[0], peer_seconds[0]  # The warm-up
        ours, seconds = joined(runs), sum(peer_seconds)
        tokens = ours.total("prompt_tokens")
        by_turn = " ".join(f"{other / run.seconds:.2f}" for run, other in zip(runs, peer_seconds, strict=True))
        rates = f"{tokens / ours.seconds:.0f} tokens/s, transformers {tokens / seconds:.0f}"
        print(f"prompts of {length}: {rates}, {seconds / ours.seconds:.2f}x (by turn {by_turn})", flush=True)


def against_llama_server(launcher, workloads, args):
    peer = Endpoint(args.llama_server)

    def run(prompts, clients):
        settings = {"json_schema": workloads.schema, "temperature": 0, "n_predict": RECORD_TOKENS, "cache_prompt": True}
        done = peer.run([{"prompt": prompt, **settings} for prompt in prompts], clients, "/completion")
        tokens = sum(reply["tokens_predicted"] for reply in done.replies)
        return [reply["content"] for reply in done.replies], tokens, done.seconds

    for clients in args.clients:
        _compare(launcher.server(), "llama-server", run, workloads, clients, args)


def _compare(server, peer_name, run_peer, workloads, clients, args):
    rows, runs, theirs = [], [], []
    for count in [clients] + [clients * args.rounds] * args.turns:
        rows += (fresh := workloads.rows(count))
        bodies = workloads.restaurants(fresh, temperature=0)
        runs.append(server.run(bodies, clients))
        theirs.append(run_peer([body["text"] for body in bodies], clients))
    del rows[:clients], runs[0], theirs[0]  # The warm-up
    ours = joined(runs)
    require_valid(workloads.schema, ours)
    peer_texts, peer_tokens, peer_seconds = zip(*theirs, strict=True)
    texts, tokens, seconds = [text for turn in peer_texts for text in turn], sum(peer_tokens), sum(peer_seconds)

    def report(name, texts, tokens, seconds):
        accuracy = "" if args.dummy else f", {field_accuracy(rows, texts):.1%} of fields right"
        valid = f"{count_valid(workloads.schema, texts)}/{len(rows)} valid"
        print(f"  {name}: {len(rows) / seconds:.2f} records/s, {tokens / seconds:.0f} tokens/s, {valid}{accuracy}")

    print(f"{clients} at a time; {ours.forced_share:.0%} of our tokens forced; {ours.steps}")
    report("structgen", [reply["text"] for reply in ours.replies], ours.total("completion_tokens"), ours.seconds)
    report(peer_name, texts, tokens, seconds)
    ratios = f"{seconds / ours.seconds:.2f}x in records, {ours.tokens_per_second * seconds / tokens:.2f}x in tokens"
    by_turn = " ".join(f"{other / run.seconds:.2f}" for run, other in zip(runs, peer_seconds, strict=True))
    print(f"  ratio: {ratios}; in records by turn {by_turn}", flush=True)


def _load(args):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.device(device):
        if args.dummy:
            return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model)).eval()
        return AutoModelForCausalLM.from_pretrained(args.model, dtype="auto" if device == "cuda" else torch.float32)


@torch.inference_mode()
def _seconds_to_read(model, prompts):
    """A forward pass for each batch, which keeps its cache and gives the last position's logits."""
    batches = torch.tensor(prompts, device=model.device).split(_PROMPTS_AT_ONCE)
    started = time.perf_counter()
    logits = torch.cat([model(ids, use_cache=True, logits_to_keep=1).logits for ids in batches])
    assert logits.isfinite().all()  # This waits for the GPU.
    return time.perf_counter() - started


class _Transformers:
    """`generate` on left-padded batches, with xgrammar held to the same whitespace as ours."""

    def __init__(self, workloads, args):
        import xgrammar  # No other measure needs it.
        from xgrammar.contrib.hf import LogitsProcessor

        self._model = _load(args)
        self._tokenizer = tokenizer = workloads.tokenizer
        tokenizer.pad_token = tokenizer.eos_token
        info = xgrammar.TokenizerInfo.from_huggingface(
            tokenizer, vocab_size=self._model.config.vocab_size, stop_token_ids=[tokenizer.eos_token_id]
        )
        compiler = xgrammar.GrammarCompiler(info)
        grammar = compiler.compile_json_schema(json.dumps(workloads.schema), any_whitespace=False)
        self._new_processor = lambda: LogitsProcessor(grammar)

    def run(self, prompts, clients):
        started, outputs, eos = time.perf_counter(), [], self._tokenizer.eos_token_id
        for start in range(0, len(prompts), clients):
            batch = self._tokenizer(
                prompts[start : start + clients], padding=True, padding_side="left", return_tensors="pt"
            ).to(self._model.device)
            generated = self._model.generate(
                batch.input_ids,
                attention_mask=batch.attention_mask,
                do_sample=False,
                max_new_tokens=RECORD_TOKENS,
                pad_token_id=eos,
                logits_processor=[self._new_processor()],
            )
            outputs += [
                [token for token in row if token != eos] for row in generated[:, batch.input_ids.shape[1] :].tolist()
            ]
        texts = self._tokenizer.batch_decode(outputs)
        return texts, sum(len(output) + 1 for output in outputs), time.perf_counter() - started
