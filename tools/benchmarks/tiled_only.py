"""`linear` with its tiled back end alone: the list that `triton.autotune` can be given too."""

import tunedb
from tunedb_kernels.gemm.linear import op as linear

op = tunedb.op(
    "benchmark::tiled_only",
    sizes=linear.sizes,
    traits=linear.traits,
    trait_defaults=linear.trait_defaults,
    problem=linear.describe,
    inputs=linear.inputs,
    tolerance=linear.tolerance,
)(linear.reference)
_tiled = linear.backends["triton"]
op.backend("triton", configs=_tiled.configs.values(), constraint=_tiled.constraint, default=True)(_tiled.build)
