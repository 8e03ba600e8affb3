"""`structgen serve`: each field of the two configs is a flag."""

import argparse
import dataclasses
import json
import logging
import os
import re
import sys
import types
from collections.abc import Mapping
from typing import Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from structgen.cli import foreign_flags
from structgen.engine.config import EngineConfig, configure
from structgen.engine.errors import ConfigError, EngineError
from structgen.host.logs import log_to_stderr
from structgen.server.config import ServerConfig

logger = logging.getLogger(__name__)

_ALIASES = {
    "model_path": ["--model"],
    "tp_size": ["--tp", "--tensor-parallel-size"],
    "dp_size": ["--dp", "--data-parallel-size"],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags. Their defaults and ranges are the configs' own."""
    parser.allow_abbrev = False
    parser.usage = "%(prog)s [MODEL] [flags]"
    parser.add_argument("model", nargs="?", metavar="MODEL", help="the same as --model-path")
    for title, config in (("server", ServerConfig), ("engine", EngineConfig)):
        group = parser.add_argument_group(title)
        for name, field in config.__pydantic_fields__.items():  # type: ignore[union-attr]
            group.add_argument(_flag(name), *_ALIASES.get(name, []), dest=name, default=None, **_declaration(field))
    foreign_flags.add_arguments(parser)


def read_configs(args: argparse.Namespace) -> tuple[EngineConfig, ServerConfig]:
    """The two configs, or a ConfigError."""
    if args.model is not None and args.model_path is not None:
        raise ConfigError(f"model_path: is given twice, as {args.model_path} and as {args.model}")
    settings = {
        **vars(args),
        "model_path": args.model_path if args.model is None else args.model,
        "api_key": os.environ.get("STRUCTGEN_API_KEY") or None if args.api_key is None else args.api_key,
    }
    return _configure(EngineConfig, settings), _configure(ServerConfig, settings)


def run(args: argparse.Namespace) -> int:
    """Serve until stopped. The status is 2 for a faulty setting, and 1 if the engine fails to start or dies."""
    from structgen.models.errors import ModelError
    from structgen.server.lifecycle import serve

    try:
        engine_config, server_config = read_configs(args)
        log_to_stderr(logging.getLevelNamesMapping()[server_config.log_level.upper()])
        for notice in foreign_flags.review(args):
            logger.warning(notice)
        if engine_config.logit_processors:
            sys.path.append(os.getcwd())  # Where `python -m` would have looked for their modules.
        serve(engine_config, server_config)
    except ConfigError as error:
        print("structgen serve: error:", re.sub(r"^\w+(?=[:.])", lambda m: _flag(m[0]), str(error)), file=sys.stderr)
        return 2
    except (ModelError, EngineError) as error:
        print("structgen serve: error:", error, file=sys.stderr)
        return 1
    return 0


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _configure(kind: Any, settings: Mapping[str, Any]) -> Any:
    return configure(kind, {field.name: settings[field.name] for field in dataclasses.fields(kind)})


def _declaration(field: FieldInfo) -> dict[str, Any]:
    is_optional = get_origin(field.annotation) in (types.UnionType, Union)
    kind = get_args(field.annotation)[0] if is_optional else field.annotation
    shows_default = field.default_factory is None and field.default is not None and kind is not bool
    text = f"{field.description} (default: {field.default})" if shows_default else field.description
    if kind is bool:
        return {"action": "store_true", "help": text}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind), "type": str.lower, "help": text}
    if get_origin(kind) in (Mapping, list):
        return {"nargs": "+", "action": "extend", "metavar": "ENTRY", "help": text}
    if get_origin(kind) is dict:
        return {"type": _json, "metavar": "JSON", "help": text}
    return {"type": kind, "metavar": {int: "N", float: "X"}.get(kind, "TEXT"), "help": text}  # type: ignore[arg-type]


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"is not valid JSON: {error}") from None
