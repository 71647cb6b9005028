"""The examples in CUDA C++ and in Helion, against PyTorch and against each language's own way to launch."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import tunedb
from tunedb.core import registry
from tunedb.core.records import to_text
from tunedb.lookup import overrides

from .results import print_table
from .timers import Replay, arguments, host_us, interleaved

EXAMPLES = Path(__file__).parents[2] / "examples"
LARGE = {"rows": 4096, "columns": 2048, "dtype": "bfloat16"}
SMALL = LARGE | {"rows": 16}
CUDA_KNOBS, HELION_KNOBS = {"THREADS": 256, "WIDTH": 8}, {"ROWS": 1, "CHUNK": 0, "num_warps": 4}


def languages(folder: Path) -> None:
    """Device time on 4096 rows, tuned, against PyTorch. Host time on 16 rows, against the kernel launched alone."""
    db, rows = folder / "languages.db", []
    for name, backend, knobs, alone in (
        ("cuda_norm", "cuda", CUDA_KNOBS, _by_torchs_nvrtc),
        ("helion_softmax", "helion", HELION_KNOBS, _by_helion),
    ):
        registry.import_ops(str(EXAMPLES / f"{name}.py"))
        example = import_module(name)
        op = getattr(example, name)
        report = tunedb.tune(name, LARGE, db=db)
        overrides.pin(name, SMALL, backend, to_text(knobs), db=db)
        tunedb.configure(db=db)
        large, small = arguments(name, LARGE), arguments(name, SMALL, 1)[0]
        device = interleaved({"ours": Replay(op, large).time_us, "stock": Replay(op.reference, large).time_us})
        routes = {"ours": op, "alone": alone(example)}
        host = interleaved({route: partial(host_us, function, *small) for route, function in routes.items()})
        speeds = f"{device['ours']:.1f}", f"{device['stock']:.1f}", f"{device['stock'] / device['ours']:.2f}x"
        costs = f"{host['ours']:.1f}", f"{host['alone']:.1f}", f"{host['ours'] / host['alone']:.2f}x"
        rows.append([name, report.results[0].backend, *speeds, *costs])
    columns = ["example", "winner", "device µs", "PyTorch µs", "speed", "host µs", "alone µs", "of alone"]
    print_table(columns, rows, 2)


def _by_torchs_nvrtc(example: Any) -> Callable[..., Any]:
    """It passes every float as a double, and turns off the conversions of bfloat16."""
    macros = [f"-D{name}={value}" for name, value in (CUDA_KNOBS | {"SCALAR": "__nv_bfloat16"}).items()]
    text = example.KERNEL.path.read_text().replace("float eps", "double eps")
    source = f"#undef __CUDA_NO_BFLOAT16_CONVERSIONS__\n{text}"
    kernel = torch.cuda._compile_kernel(source, "rms_norm", nvcc_options=macros)

    def launch(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        y = torch.empty_like(x)
        kernel((len(x), 1, 1), (CUDA_KNOBS["THREADS"], 1, 1), [x, weight, y, x.shape[1], example.EPS])
        return y

    return launch


def _by_helion(example: Any) -> Any:
    import helion

    config = helion.Config(block_sizes=[1], reduction_loops=[None], num_warps=HELION_KNOBS["num_warps"])
    return helion.kernel(example.softmax_kernel.fn, config=config, static_shapes=False)
