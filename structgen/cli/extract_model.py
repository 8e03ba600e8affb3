"""The model of `structgen extract`: a server's, or one that is loaded here."""

from __future__ import annotations

import argparse
import os
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from structgen.cli.messages import say
from structgen.client.batch.choices import ModelName
from structgen.client.batch.job_client import Access
from structgen.client.errors import (
    AuthenticationError,
    ForeignServerError,
    InputError,
    RequestError,
    ServerError,
    UnreachableError,
)
from structgen.client.extract.tuned import served_tuning
from structgen.client.http.protocol import DEFAULT_URL, Json
from structgen.client.sync_client import Client
from structgen.tuning import Tuning


class Model:
    """No server is asked and nothing is loaded before it is needed."""

    def __init__(self, args: argparse.Namespace, resources: ExitStack) -> None:
        if args.quantization and not args.model:
            raise InputError("--quantization needs --model. For a server, give it to `structgen serve`.")
        self._args = args
        self._resources = resources
        self._url = args.url or DEFAULT_URL

    @cached_property
    def tuning(self) -> Tuning | None:
        """What the model was tuned for, if `structgen tune` made it."""
        if not self._args.model:
            return served_tuning(self._info, self._args.lora_path)
        folder = self._args.lora_path or self._args.model
        if self._args.lora_path and not Path(folder).is_dir():  # A Hugging Face id, which the engine fetches.
            with Client(self._target) as client:
                return served_tuning(client.model_info(), folder)
        try:
            return Tuning.read(folder)
        except ValueError as error:
            raise InputError(f"{folder}: {error}") from None

    @property
    def name(self) -> ModelName:
        if not (path := self._args.model):
            return ModelName.served(self._info, self._args.lora_path)
        if self.tuning:
            return ModelName.tuned(self.tuning)
        return ModelName(str(Path(path).resolve()) if Path(path).exists() else path)

    @cached_property
    def access(self) -> Access:
        """How a job reaches it. This loads it, if it is not a server's."""
        return Access(self._target, self._args.api_key, self.name, self._args.concurrency, self._args.timeout)

    @cached_property
    def _target(self) -> Any:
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
            engine = Engine(
                args.model, max_running_requests=args.concurrency, quantization=args.quantization, **adapters
            )
            return self._resources.enter_context(engine)
        except ModelError as error:
            raise InputError(str(error)) from None

    @cached_property
    def _info(self) -> Json:
        try:
            with Client(self._url, api_key=self._args.api_key) as client:
                info = _checked_info(client)
        except UnreachableError as error:
            raise UnreachableError(f"{error}. Start one with `structgen serve`, or pass --model to use none.") from None
        adapters = info.get("lora_adapters", [])
        if self._args.lora_path and self._args.lora_path not in adapters:
            served = ", ".join(map(repr, adapters)) or "none"
            raise InputError(f"--lora-path {self._args.lora_path}: the server has no such adapter; it has {served}")
        return info


def _checked_info(client: Client) -> Json:
    """The reply of /model_info, once it is known that structgen answers. Nothing is planned for another server."""
    try:
        if "max_model_len" in (info := client.model_info()):
            return info
        client.generate()  # A proxy may pass only this route. With no prompt, structgen names the fields that give one.
    except (ForeignServerError, AuthenticationError):
        raise
    except RequestError as error:
        if error.status == 400 and "input_ids and messages" in str(error):
            return info
    except ServerError as error:
        if error.status != 200:
            raise
    raise ForeignServerError("what answers at that address is not a structgen server; check --url")
