"""An extraction as a stage of Ray Data. It needs the `ray` extra."""

import json
import os
from collections.abc import Mapping
from typing import Any, Unpack

from structgen.client.errors import InputError
from structgen.client.extract.extraction import ExtractOptions
from structgen.client.extract.result import Result
from structgen.client.sync_client import Client
from structgen.engine.config import EngineConfig, configure
from structgen.ray_cluster import gpus_for, ray_cluster, require_ray

__all__ = ["extract_dataset", "ray_cluster"]

_ADDED = {"record": "string", "confidence": "float64", "fields": "string", "steered": "bool", "error": "string"}


def extract_dataset(
    dataset: Any,
    schema: Any,
    *,
    model: str | os.PathLike[str],
    column: str = "text",
    workers: int = 1,
    cpus_per_worker: int = 1,
    batch_size: int = 512,
    engine_flags: Mapping[str, Any] | None = None,
    **options: Unpack[ExtractOptions],
) -> Any:
    """A lazy data set with each row of `dataset`, and its `record`, `confidence`, `fields`, `steered` and `error`.

    `column` holds the documents. Each of the `workers` loads an `Engine(model, **engine_flags)`. `options` are those
    of `Client.extract`. A document that fails has an `error`; the rows of a worker that dies are run again.
    """
    require_ray("extract_dataset")
    for name, count in (("workers", workers), ("cpus_per_worker", cpus_per_worker), ("batch_size", batch_size)):
        if count < 1:
            raise InputError(f"{name} must be 1 or more, got {count}")
    flags = {**(engine_flags or {}), "model_path": os.fspath(model)}
    config = configure(EngineConfig, flags)
    if "examples" in options:
        options["examples"] = list(options["examples"])  # Every batch reads them.
    with Client() as client:
        client.extract_many([], schema, **options)  # Refuses a faulty schema or option here, and sends nothing.
    gpus = gpus_for(config.device, config.tp_size)
    import ray.data

    return dataset.map_batches(
        _Extractor,
        fn_constructor_args=(flags, schema, column, options),
        compute=ray.data.ActorPoolStrategy(size=workers),
        batch_size=batch_size,
        batch_format="pyarrow",
        num_cpus=cpus_per_worker,
        num_gpus=gpus,
    )


class _Extractor:
    def __init__(self, flags: dict[str, Any], schema: Any, column: str, options: ExtractOptions) -> None:
        from structgen.engine.engine import Engine

        self._engine = Engine(**flags)
        self._client = Client(self._engine)
        self._concurrency = self._engine.server_info()["max_running_requests"]
        self._schema = schema
        self._column = column
        self._options = options

    def __call__(self, table: Any) -> Any:
        import pyarrow

        _check_columns(table.column_names, self._column)
        documents = table[self._column].to_pylist()
        results = self._client.extract_many(documents, self._schema, concurrency=self._concurrency, **self._options)
        rows = [_cells(result) for result in results]
        self._engine.model_info()  # Raises if the engine has died, which is no fault of these documents.
        for name, kind in _ADDED.items():
            table = table.append_column(name, pyarrow.array([row.get(name) for row in rows], kind))
        return table


def _check_columns(names: list[str], column: str) -> None:
    if column not in names:
        raise InputError(f"the data set has no column {column!r}; it has {names}")
    if taken := [name for name in _ADDED if name in names]:
        raise InputError(f"the data set already has the columns {taken}; rename them with `rename_columns`")


def _cells(result: Result) -> dict[str, Any]:
    """Records are JSON text, because a column has one type and a schema's values need not."""
    if result.error is not None:
        return {"error": f"{type(result.error).__name__}: {result.error}"}
    fields = json.dumps(result.fields)
    return {"record": result.text, "confidence": result.confidence, "fields": fields, "steered": result.steered}
