"""Environment variables that torch reads as it loads, for a process of ours that runs a model. The user's own win."""

TORCH_DEFAULTS = {
    # oneDNN and torch each keep a CPU matmul kernel for every row count that they meet: 700 MB by default.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
    "LRU_CACHE_CAPACITY": "128",
    # An idle OpenMP thread spins for milliseconds by default. On a busy machine it then occupies the core that a
    # working thread needs, in each of a step's hundreds of operations.
    "GOMP_SPINCOUNT": "3000",
}
