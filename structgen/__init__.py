"""Run a language model so that its output always fits a JSON schema, regex or grammar.

Each name is imported when it is first used, so a program that only talks to a server never loads torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from structgen.client.async_client import AsyncClient
    from structgen.client.batch.error_bound import ErrorBound, bound_errors
    from structgen.client.errors import (
        AuthenticationError,
        ClientError,
        InputError,
        InvalidOutputError,
        RequestError,
        ServerError,
        TruncatedError,
        UnreachableError,
    )
    from structgen.client.extract.documents import Document
    from structgen.client.extract.result import ChunkError, Result
    from structgen.client.extract.verbatim import Quote, Verbatim
    from structgen.client.files.contents import FileLimits
    from structgen.client.sync_client import Client
    from structgen.engine.engine import Engine
    from structgen.errors import StructgenError
    from structgen.training.tuner import tune
    from structgen_grammars import (
        GrammarCompiler,
        GrammarError,
        GrammarLimitError,
        InvalidSchemaError,
        UnsatisfiableSchemaError,
        UnsupportedSchemaError,
    )

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "ChunkError",
    "Client",
    "ClientError",
    "Document",
    "Engine",
    "ErrorBound",
    "FileLimits",
    "GrammarCompiler",
    "GrammarError",
    "GrammarLimitError",
    "InputError",
    "InvalidOutputError",
    "InvalidSchemaError",
    "Quote",
    "RequestError",
    "Result",
    "ServerError",
    "StructgenError",
    "TruncatedError",
    "UnreachableError",
    "UnsatisfiableSchemaError",
    "UnsupportedSchemaError",
    "Verbatim",
    "__version__",
    "bound_errors",
    "tune",
]

# Where the public names live. The rest are the client's errors.
_ERRORS = "structgen.client.errors"
_HOMES = {
    "AsyncClient": "structgen.client.async_client",
    "ChunkError": "structgen.client.extract.result",
    "Client": "structgen.client.sync_client",
    "Document": "structgen.client.extract.documents",
    "Engine": "structgen.engine.engine",
    "ErrorBound": "structgen.client.batch.error_bound",
    "FileLimits": "structgen.client.files.contents",
    "GrammarCompiler": "structgen_grammars",
    "GrammarError": "structgen_grammars",
    "GrammarLimitError": "structgen_grammars",
    "InvalidSchemaError": "structgen_grammars",
    "Quote": "structgen.client.extract.verbatim",
    "Result": "structgen.client.extract.result",
    "StructgenError": "structgen.errors",
    "UnsatisfiableSchemaError": "structgen_grammars",
    "UnsupportedSchemaError": "structgen_grammars",
    "Verbatim": "structgen.client.extract.verbatim",
    "bound_errors": "structgen.client.batch.error_bound",
    "tune": "structgen.training.tuner",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from structgen.client.extras import needing

    with needing(f"structgen.{name}"):
        return getattr(import_module(_HOMES.get(name, _ERRORS)), name)


def __dir__() -> list[str]:
    """The names that are installed, since `help` fetches each one."""
    return [name for name in __all__ if find_spec(".".join(_HOMES.get(name, _ERRORS).split(".")[:2]))]
