"""The choice between a Triton kernel and its reference."""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar, cast

from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda and _has_triton()


@cache
def triton_twin(reference: Callable[..., Any]) -> Callable[..., Any]:
    """The function of the same name and signature in the module `<the reference's module>_triton`."""
    return getattr(import_module(f"{reference.__module__}_triton"), reference.__name__)


def with_triton_twin(reference: Callable[P, R]) -> Callable[P, R]:
    """Send calls whose first argument is on a GPU to the Triton twin. The reference stays at `__wrapped__`."""
    first_name = reference.__code__.co_varnames[0]

    @wraps(reference)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        first = cast(Tensor, args[0] if args else kwargs[first_name])
        return (triton_twin(reference) if uses_triton(first) else reference)(*args, **kwargs)

    return dispatch
