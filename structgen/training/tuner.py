"""A run of `tune`, from top to bottom."""

from __future__ import annotations

import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from structgen.client.batch.journal import text_digest
from structgen.client.errors import InputError
from structgen.client.extract.convert.locales import checked_locale
from structgen.client.extract.schemas import Schema
from structgen.client.seen import seen_digest
from structgen.engine.config import EngineConfig, configure
from structgen.engine.startup import load_encoder
from structgen.models.checkpoint import Checkpoint
from structgen.models.devices import use_device
from structgen.models.options import ModelOptions
from structgen.training.course import Course
from structgen.training.exam import examine, free_memory
from structgen.training.folder import Folder, Progress
from structgen.training.labels import held_out, labels_of, usable
from structgen.training.learner import Learner, check_memory
from structgen.training.lessons import Teacher
from structgen.training.passages import Passage, in_chunks
from structgen.tuning import DEFAULT_BASE, Label, Tuning
from structgen_grammars import GrammarCompiler, GrammarError

_CHUNK_TOKENS = 2048
_CHECKPOINT_S = 30.0


def tune(
    labels: Iterable[tuple[str, Any] | Label],
    schema: Any,
    output: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] = DEFAULT_BASE,
    locale: str | None = None,
    chunk_tokens: int | None = None,
    epochs: int | None = None,
    hold_out: float = 0.1,
    seed: int = 0,
    device: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    notify: Callable[[str], None] = warnings.warn,
) -> dict[str, Any]:
    """Train an adapter on pairs of a text and its record, and write it to the folder `output`.

    Returns the scores on the held-out rows: their number as "rows", and the F1 by field as "before" and "after".
    `notify` is told of each faulty label. Called again after a kill, it goes on from its checkpoint.
    """
    for name, value in (("chunk_tokens", chunk_tokens), ("epochs", epochs)):
        if value is not None and value < 1:
            raise InputError(f"{name} must be 1 or more, got {value}")
    if not 0 <= hold_out < 1:
        raise InputError(f"hold_out must be at least 0 and below 1, got {hold_out}")
    rows, described, locale = labels_of(labels), Schema(schema), checked_locale(locale)
    if not rows:
        raise InputError("there are no labels to tune on")
    folder = Folder(Path(output), overwrite=overwrite)
    base = str(Path(model).resolve()) if Path(model).exists() else os.fspath(model)
    flags: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code, "device": device}
    checkpoint, teacher = _open_base(base, flags, described, locale)
    chunk_tokens = _chunk_tokens(chunk_tokens, checkpoint, teacher)

    used = usable(rows, described, teacher, notify)
    apart = held_out((seen_digest(row.text) for row, _ in used), hold_out, seed)
    tests = [row for row, _ in used if seen_digest(row.text) in apart]
    wholes = [whole for row, whole in used if seen_digest(row.text) not in apart]
    course = Course(_passages(wholes, teacher, chunk_tokens), teacher, epochs, seed, _context(checkpoint))
    if not len(course):
        raise InputError("nothing can be learnt: no label has a usable value for the model to choose")
    if course.cut_short:
        notify(
            f"The model's context is too short for {course.cut_short} of the records, whose ends are not taught. "
            "A lower --chunk-tokens gives each chunk a shorter record."
        )
    recomputes = check_memory(checkpoint, course)

    given = [[row.text, row.record] for row, _ in used]
    chosen = [described.marked(), base, revision, locale, chunk_tokens, hold_out, seed]
    settings = text_digest(json.dumps([given, chosen, course.tokens_before]))
    # An untuned model may never end a list, and a record far longer than any label is wrong anyway.
    limit = {"max_new_tokens": min(2 * course.longest_answer + 64, _context(checkpoint) // 3)}
    options = {"locale": locale, "chunk_tokens": chunk_tokens, "sampling_params": limit}
    if (progress := folder.progress(settings)) is None:
        folder.unfinished.mkdir(parents=True, exist_ok=True)  # A folder that cannot be written shows now.
        progress = Progress(0, _scores("Scoring the untuned model", tests, schema, base, flags, options), {})
        folder.keep(settings, progress)

    learner = Learner(checkpoint, len(course), seed, recomputes=recomputes)
    _train(learner, course, progress, lambda reached: folder.keep(settings, reached))
    tuning = Tuning(
        base_model=base,
        base_revision=revision,
        base_sample=learner.base_sample,
        schema=described.marked(),
        prompt=teacher.opening,
        locale=locale,
        chunk_tokens=chunk_tokens,
        scores={"rows": len(tests), "before": progress.before},
        trained_on=sorted({seen_digest(whole.text) for whole in wholes}),
        weights_digest=learner.save(folder.unfinished),
    )
    tuning.write(folder.unfinished)
    del learner, progress
    after = _scores("Scoring the tuned model", tests, schema, str(folder.unfinished), flags, options)
    tuning = replace(tuning, scores=tuning.scores | {"after": after})
    tuning.write(folder.unfinished)
    folder.finish()
    return tuning.scores


def _open_base(base: str, flags: dict[str, Any], schema: Schema, locale: str | None) -> tuple[Checkpoint, Teacher]:
    """No weight is read yet."""
    if Path(base, "adapter_config.json").exists():
        raise InputError(f"{base} is an adapter; name its base model, and give the old labels with the new")
    device = use_device(flags["device"])
    dtype = "bfloat16" if device.type == "cuda" else "float32"  # Gradients would vanish in float16.
    checkpoint = Checkpoint(ModelOptions(base, dtype=dtype, **flags), device)
    encoder = load_encoder(configure(EngineConfig, {"model_path": base, **flags}))
    if not encoder.template_text:
        raise InputError(f"{base} has no chat template, which extraction needs; use the model's instruct version")
    size = min(checkpoint.config.get_text_config().vocab_size, len(encoder.tokenizer))
    try:
        return checkpoint, Teacher(schema, locale, encoder, GrammarCompiler(encoder.tokenizer, vocab_size=size))
    except GrammarError as error:
        raise InputError(f"the schema cannot be enforced: {error}") from None


def _context(checkpoint: Checkpoint) -> int:
    return getattr(checkpoint.config.get_text_config(), "max_position_embeddings", None) or 2 * _CHUNK_TOKENS


def _chunk_tokens(wanted: int | None, checkpoint: Checkpoint, teacher: Teacher) -> int:
    """Half of the context is left for the record, so that extraction need not cut smaller chunks."""
    most = (_context(checkpoint) - teacher.prompt_tokens) // 2
    if wanted and wanted > most:
        raise InputError(f"chunks of {wanted} tokens leave no room for a record; this model allows {most}")
    return wanted or min(_CHUNK_TOKENS, most)


def _passages(wholes: list[Passage], teacher: Teacher, chunk_tokens: int) -> list[Passage]:
    return [
        passage
        for whole in wholes
        for passage in in_chunks(whole, teacher.chunks(whole.text, chunk_tokens), teacher.spelling)
    ]


def _train(learner: Learner, course: Course, progress: Progress, keep: Callable[[Progress], None]) -> None:
    learner.restore(progress.state)
    done, kept_at = course.tokens_before, time.monotonic()
    with _bar("Tuning", total=done[-1], initial=done[progress.step], unit="token", unit_scale=True) as bar:
        for step in range(progress.step, len(course)):
            bar.set_postfix(loss=f"{learner.learn(step, course.lessons(step)):.3f}", refresh=False)
            bar.update(done[step + 1] - done[step])
            if time.monotonic() - kept_at >= _CHECKPOINT_S or step + 1 == len(course):
                keep(Progress(step + 1, progress.before, learner.state()))
                kept_at = time.monotonic()


def _scores(
    title: str, tests: list[Label], schema: Any, model: str, flags: dict[str, Any], options: dict[str, Any]
) -> dict[str, float | None]:
    if not tests:
        return {}
    free_memory()
    with _bar(title, total=len(tests), unit="doc") as bar:
        scores = examine(tests, schema, {"model_path": model, **flags}, options, bar)
    free_memory()
    return scores


def _bar(title: str, **arguments: Any) -> tqdm:
    interval_s = 0.1 if sys.stderr.isatty() else 30  # A log file gets a line now and then.
    return tqdm(desc=title, mininterval=interval_s, maxinterval=60, smoothing=0.02, **arguments)
