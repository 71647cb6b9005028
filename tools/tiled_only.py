"""`linear` with its tiled back end alone: the list that `triton.autotune` can be given too."""

import tunedb
from tunedb_kernels.gemm import tiled
from tunedb_kernels.gemm.linear import op as linear

op = tunedb.op(
    "benchmark::tiled_only",
    sizes=linear.sizes,
    traits=linear.traits,
    trait_defaults=linear.trait_defaults,
    problem=linear.describe,
    inputs=linear.inputs,
    reduction="K",
)(linear.reference)
op.backend("triton", configs=tiled.CONFIGS, constraint=tiled.legal, default=True)(tiled.build)
