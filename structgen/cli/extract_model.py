"""The model of `structgen extract`: a server's, or one that is loaded here."""

from __future__ import annotations

import argparse
import os
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from structgen.cli.messages import say
from structgen.client.errors import InputError, UnreachableError
from structgen.client.extract.tuned import served_tuning
from structgen.client.http.protocol import DEFAULT_URL, Json
from structgen.client.sync_client import Client
from structgen.tuning import Tuning

_DIGEST_SHOWN = 12


class Model:
    """No server is asked and nothing is loaded before it is needed."""

    def __init__(self, args: argparse.Namespace, resources: ExitStack) -> None:
        self._args = args
        self._resources = resources
        self._url = args.url or DEFAULT_URL

    @cached_property
    def tuning(self) -> Tuning | None:
        """What the model was tuned for, if `structgen tune` made it."""
        if not self._args.model:
            return served_tuning(self._info, self._args.lora_path)
        folder = self._args.lora_path or self._args.model
        try:
            return Tuning.read(folder)
        except ValueError as error:
            raise InputError(f"{folder}: {error}") from None

    @property
    def name(self) -> str:
        """What a job knows it by. A tuned one goes by its weights, wherever they lie or are served."""
        if self.tuning:
            return f"{self.tuning.base_model}, tuned to {self.tuning.weights_digest[:_DIGEST_SHOWN]}"
        if path := self._args.model:
            return str(Path(path).resolve()) if Path(path).exists() else path
        return str(self._info.get("model_path", "unnamed"))

    @cached_property
    def target(self) -> Any:
        """What a client takes: the server's URL, or an engine."""
        args = self._args
        if not args.model:
            return self._url
        from structgen.engine.engine import Engine
        from structgen.host.torch_defaults import TORCH_DEFAULTS
        from structgen.models.errors import ModelError

        os.environ.update(TORCH_DEFAULTS | dict(os.environ))
        say(f"Loading {args.model} ...")
        adapters = {"lora_paths": {args.lora_path: args.lora_path}} if args.lora_path else {}
        try:
            return self._resources.enter_context(Engine(args.model, max_running_requests=args.concurrency, **adapters))
        except ModelError as error:
            raise InputError(str(error)) from None

    @cached_property
    def _info(self) -> Json:
        try:
            with Client(self._url, api_key=self._args.api_key) as client:
                info = client.model_info()
        except UnreachableError as error:
            raise UnreachableError(f"{error}. Start one with `structgen serve`, or pass --model to use none.") from None
        adapters = info.get("lora_adapters", [])
        if self._args.lora_path and self._args.lora_path not in adapters:
            served = ", ".join(map(repr, adapters)) or "none"
            raise InputError(f"--lora-path {self._args.lora_path}: the server has no such adapter; it has {served}")
        return info
