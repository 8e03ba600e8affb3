"""Products of packed weights at Llama 8B's and Qwen3-30B-A3B's shapes, against bfloat16. Needs an NVIDIA GPU.

python -m benchmarks.kernels.quantized            microseconds for a layer's products
python -m benchmarks.kernels.quantized --tiles    the 4-bit product with other tiles than `choose_tile` gives
"""

import argparse
from functools import partial
from itertools import product
from unittest.mock import patch

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.kernels.decode import LAYER_SHAPES, randn
from benchmarks.kernels.timing import graph_microseconds
from structgen.models.matrices import DenseMatrix, Matrix
from structgen.models.quantized.dummy import random_matrix
from structgen.models.quantized.scheme import Layout
from structgen_kernels import grouped_triton
from structgen_kernels.experts import Routes
from structgen_kernels.linear_triton import ProductTile

GPU, DTYPE = torch.device("cuda"), torch.bfloat16
LAYOUTS = {
    "bfloat16": None,
    "4 bits, groups of 128": Layout("int4", 128),
    "4 bits, groups of 32": Layout("int4", 32),
    "8 bits, groups of 32": Layout("int8", 32),
    "MXFP4": Layout("fp4", 32),
    "FP8 blocks": Layout("fp8", 128),
    "FP8 rows": Layout("fp8"),
}
ROWS = (1, 16, 64, 256, 512, 4096)
EXPERTS, CHOSEN, EXPERT_SHAPES = 128, 8, [(2 * 768, 2048), (2048, 768)]
COPIES = 3  # Of a layer, so that none stays in the GPU's cache.


def make(layout: Layout | None, height: int, width: int) -> Matrix:
    return random_matrix(layout, height, width, GPU) if layout else DenseMatrix(randn(height, width, std=0.02))


def dense_layer(matrices: list[Matrix], rows: int) -> float:
    calls = []
    for matrix in matrices:
        linear, x = matrix.pack(None, DTYPE, invariant=False), randn(rows, matrix.shape[1])
        expected = x.float() @ matrix.dense(torch.float32).T
        assert (linear(x) - expected).norm() < (0.05 if matrix.kind == "fp8" else 0.01) * expected.norm()
        calls.append(partial(linear, x))
    return graph_microseconds(calls) * len(LAYER_SHAPES)


def expert_layer(matrices: list[Matrix], rows: int) -> float:
    calls = []
    for matrix in matrices:
        routes = Routes(torch.rand(rows, EXPERTS, device=GPU).argsort()[:, :CHOSEN].int(), EXPERTS)
        call = partial(matrix.pack_experts(EXPERTS, DTYPE, invariant=False), randn(rows, matrix.shape[1]), routes)
        call()
        calls.append(call)
    return graph_microseconds(calls) * len(EXPERT_SHAPES)


def compare() -> None:
    stacks = [(EXPERTS * height, width) for height, width in EXPERT_SHAPES]
    for title, shapes, measure in (("Llama 8B", LAYER_SHAPES, dense_layer), ("Experts", stacks, expert_layer)):
        print(f"| {title}, by rows | " + " | ".join(map(str, ROWS)) + " |")
        for name, layout in LAYOUTS.items():
            if layout and layout.kind == "fp8" and torch.cuda.get_device_capability() < (8, 9):
                continue
            matrices = [make(layout, *shape) for shape in shapes * COPIES]
            print(f"| {name} | " + " | ".join(f"{measure(matrices, rows):.0f}" for rows in ROWS) + " |", flush=True)


def try_tiles() -> None:
    matrices = [make(Layout("int4", 128), *shape) for shape in LAYER_SHAPES * COPIES]
    for rows in (16, 64):
        print(f"{rows} rows, as chosen: {dense_layer(matrices, rows):.0f}")
        for columns, warps, stages in product((64, 128), (4, 8), (2, 4)):
            tile = ProductTile(rows, columns, 128, warps, stages, spread=True)
            with patch.object(grouped_triton, "choose_tile", return_value=tile):
                try:
                    print(f"  {tile}: {dense_layer(matrices, rows):.0f}", flush=True)
                except OutOfResources:
                    print(f"  {tile}: too large")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiles", action="store_true")
    run = try_tiles if parser.parse_args().tiles else compare
    print(torch.cuda.get_device_name())
    run()


if __name__ == "__main__":
    main()
