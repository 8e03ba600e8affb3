"""Runs each test against the torch reference and against the Triton kernel, on a GPU if there is one."""

import pytest
import torch

from structgen_kernels import dispatch

# The interpreter computes in numpy, which reports the infinities and masked-out garbage that a GPU passes over.
INTERPRETER_NOISE = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton", "ignore::RuntimeWarning:numpy")


@pytest.fixture(params=["torch", pytest.param("triton", marks=INTERPRETER_NOISE)])
def device(request, monkeypatch):
    """The device for the test's tensors."""
    if request.param == "torch":
        return "cpu"
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        return "cuda"
    monkeypatch.setattr(dispatch, "uses_triton", lambda tensor: True)
    return "cpu"


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request, device):
    if request.param == torch.bfloat16 and dispatch.uses_triton(torch.empty(0)):
        pytest.skip("Triton's interpreter has no bfloat16 arithmetic")
    return request.param


@pytest.fixture
def randn(device, dtype):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(*shape, device=device).to(dtype)


@pytest.fixture
def ordered_dot(device, monkeypatch):
    """Make the interpreter's dot sum in order, as a GPU does. numpy's order depends on the tile and the row."""
    if not dispatch.uses_triton(torch.empty(0)):
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(self, a, b, start, *precision):
        total = start.data.copy()
        for column, row in zip(a.data.T.astype(total.dtype), b.data.astype(total.dtype), strict=True):
            total += column[:, None] * row
        return TensorHandle(total, start.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
