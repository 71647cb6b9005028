"""Intel's and AMD's GPUs. None is here: Intel's is `stand_in_xpu`, and AMD's kernels are only compiled."""

import json
from types import SimpleNamespace

import pytest
import torch
from helpers import cli, query, run

import tunedb
from tunedb.core import hardware, registry
from tunedb.core.records import Candidate, Target
from tunedb.core.shapes import problem_of
from tunedb.runtime import devices
from tunedb.runtime.plan import META

PVC = Target("Intel Data Center GPU Max 1100", "xe_12_60", 56, 128 << 10)
H100, MI300X = hardware.find("H100", []), hardware.find("MI300X", [])
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
ATTENTION = "B=2,Hq=8,Hkv=8,L=512,S=512,D=64,dtype=bf16"
SHAPES = {
    "linear": "M=512,N=512,K=512,dtype=bf16",
    "quant_linear": "M=16,N=512,K=512,dtype=bf16,weights=int4_g128",
    "attention": ATTENTION,
    "decode_attention": "B=4,Hq=32,Hkv=8,S=4096,D=128,dtype=bf16",
    "moe": "M=256,E=8,N=512,K=512,top_k=2,dtype=bf16",
}


def on_an_xpu(program, *words, **env):
    done = run("-c", f"import stand_in_xpu, json, sys, torch, tunedb\nif True:{program}", *words, env=NO_GPU | env)
    assert "takes a slower" not in done.stderr
    return json.loads(done.stdout)


def candidates(name, shape, target):
    op = registry.load(name)
    return op.candidates(problem_of(op.spec, shape), target)


def knobs(name, shape, target):
    return {knob for candidate in candidates(name, shape, target) for knob in candidate.config}


def test_an_op_is_tuned_on_an_xpu_and_its_winner_is_served_with_intels_knob(db):
    tune = """
        import xpu_ops
        tunedb.tune("twice", [{"n": 1024}], db=sys.argv[1])
        print(0)
    """
    on_an_xpu(tune, db)
    (target,) = query(db, "SELECT gpu, arch, sm_count, shared_memory, driver, runtime FROM targets")
    assert Target(**target) == Target(PVC.gpu, PVC.arch, 56, 128 << 10, "1.6.33578", "SYCL 20250302")
    assert {run["method"] for run in query(db, "SELECT method FROM runs")} == {
        "XPU graph replay between events, cold L2"
    }
    assert [row["failure"] for row in query(db, "SELECT failure FROM measurements WHERE failure NOT NULL")] == ["wrong"]

    serve = """
        from xpu_ops import twice
        x = torch.randn(1024, device="xpu")
        assert all(torch.equal(twice(x), 2 * x) for _ in range(3))
        print(json.dumps(stand_in_xpu.gpu.launches[-3:]))
    """
    assert on_an_xpu(serve, TUNEDB_DB=db) == [{"grf_mode": "256", "num_warps": 8}] * 3
    assert "grf_mode=256" in cli("list", "twice", "--db", db, "--gpu", "Max 1100").stdout


def test_a_triton_kernel_is_tuned_on_an_xpu_by_the_drop_in(db):
    program = """
        import triton
        from plain_kernels import scale
        configs = [triton.Config({"BLOCK": 64, "grf_mode": mode}) for mode in ("default", "256")]
        kernel, x, y = tunedb.autotune(configs, ["n"])(scale), torch.randn(64), torch.zeros(64)
        kernel[(1,)](x, y, 64)
        assert torch.equal(y, 2 * x)
        print(json.dumps(stand_in_xpu.gpu.launches[-1]))
    """
    assert on_an_xpu(program, TUNEDB_DB=db, TUNEDB_ON_MISS="tune")["grf_mode"] == "256"
    assert query(db, "SELECT arch FROM targets") == [{"arch": PVC.arch}]


def test_every_built_in_op_is_planned_for_an_xpu_and_its_kernels_hold_nothing_of_nvidias():
    program = """
        from tunedb.core import registry
        from tunedb.core.shapes import problem_of
        from tunedb.runtime import devices
        target, compiled = devices.target_of(devices.pick("xpu")), {}
        for op in map(registry.load, json.loads(sys.argv[1])):
            problem = problem_of(op.spec, op.examples[0])
            args = op.inputs(problem, torch.device("meta"))
            assert op.default(problem, target)
            for candidate in {c.backend: c for c in op.candidates(problem, target)}.values():
                for binary in op.plan(candidate, problem, target, args).binaries:
                    kernel = binary.compile()
                    assert kernel.metadata.grf_mode == candidate.config.get("grf_mode", "default")
                    compiled[op.name] = compiled.get(op.name) or b"inline_asm" in kernel.kernel
        print(json.dumps(compiled))
    """
    ops = [name for name, module in registry.announced().items() if "tunedb_kernels" in str(module)]
    assert on_an_xpu(program, json.dumps(ops)) == dict.fromkeys(ops, False)


def test_devices_are_named_as_torch_names_them_and_cuda_is_any_gpu():
    program = """
        from tunedb.runtime import devices
        print(json.dumps([devices.gpus(), [str(devices.pick(name)) for name in (None, "cuda", "xpu", "xpu:1", "cpu")]]))
    """
    assert on_an_xpu(program) == [["xpu:0", "xpu:1"], ["xpu:0", "xpu:0", "xpu:0", "xpu:1", "cpu"]]


@pytest.mark.parametrize("key", ["XPU", "AutocastXPU"])
def test_the_dispatcher_has_an_ops_kernels_for_an_xpu(key):
    assert registry.load("linear").overload.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key))


@pytest.mark.parametrize("name", SHAPES)
def test_a_makers_knob_is_tried_on_its_gpus_alone(name):
    own = {
        target.maker: knobs(name, SHAPES[name], target) & {"grf_mode", "waves_per_eu"} for target in (H100, MI300X, PVC)
    }
    assert own == {"nvidia": set(), "amd": {"waves_per_eu"}, "intel": {"grf_mode"}}


def test_on_an_xpu_flash_attentions_grid_order_is_tuned_with_no_mask_too():
    def bands(target):
        return {c.config["BAND"] for c in candidates("attention", ATTENTION, target) if c.backend == "triton"}

    assert (bands(PVC), bands(H100)) == ({1, 1024}, {1})


@pytest.mark.triton
def test_waves_per_eu_reaches_amds_compiler():
    op = registry.load("linear")
    problem = problem_of(op.spec, SHAPES["linear"])
    candidate = next(c for c in op.candidates(problem, MI300X) if "waves_per_eu" in c.config)
    (binary,) = op.plan(candidate, problem, MI300X, op.inputs(problem, META)).binaries
    assert '"amdgpu-waves-per-eu"="2' in binary.compile().asm["llir"]
    assert not op.accepts(candidate, problem, H100)


def test_a_rocm_build_of_torch_gives_an_amd_target(monkeypatch):
    properties = SimpleNamespace(
        name="AMD Instinct MI300X",
        gcnArchName="gfx942:sramecc+:xnack-",
        multi_processor_count=304,
        shared_memory_per_block=65536,
    )
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    target = devices.target_of.__wrapped__(device := torch.device("cuda", 0))
    assert (target.model, target.runtime, target.driver, devices.uuid_of(device)) == (MI300X, "ROCm 7.1", None, None)


def test_compiling_for_an_xpu_that_is_not_here_is_refused():
    op = registry.load("linear")
    problem = problem_of(op.spec, SHAPES["linear"])
    candidate = Candidate.of("triton", next(iter(op.backends["triton"].configs.values())))
    with pytest.raises(tunedb.UsageError, match="xe_12_60 compile only where torch sees such a GPU"):
        op.plan(candidate, problem, PVC, op.inputs(problem, META))


def test_configs_for_an_unknown_maker_are_refused():
    with pytest.raises(tunedb.UsageError, match="more_configs for 'xpu'; name nvidia, amd, intel"):
        registry.load("linear").backend("mine", more_configs={"xpu": [{}]})
