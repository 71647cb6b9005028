"""The built-in ops as their users call them, on whichever devices there are."""

import itertools
import json
from dataclasses import replace

import pytest
import torch
import truths
from helpers import TESTS, cli, cli_json, query, run, served, store, store_for
from linear_cases import TILED, launch
from truths import E4M3, E5M2, assert_close

import tunedb
from tunedb import UsageError
from tunedb.core import hardware, registry
from tunedb.core.records import Candidate
from tunedb.core.shapes import problem_of
from tunedb.lookup.catalog import Catalog
from tunedb.runtime import devices
from tunedb.tuner import session
from tunedb.tuner.measure.op_case import OpCase
from tunedb.tuner.options import Options
from tunedb.tuner.selection import Scope
from tunedb.tuner.warmup import compile_ahead
from tunedb_kernels import gated_linear, linear, matmul, moe, quant_linear, quantize

pytestmark = pytest.mark.torch

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ones = torch.ones


@pytest.fixture
def random(device):
    return lambda *shape, dtype=BF16, scale=1.0: truths.random(*shape, dtype=dtype, device=device, scale=scale)


def by_every_stock_back_end(name, *args):
    """Each legal candidate that is not a Triton kernel; tests/test_kernels.py has those."""
    op = registry.load(name)
    legal = op.candidates(op.problem(args), devices.target_of(args[0].device))
    results = [launch(c, args, op) for c in legal if "triton" not in c.backend and c.config.get("BLOCK_N", 256) == 256]
    assert results
    return results


@pytest.mark.parametrize("activation", truths.ACTIVATIONS)
def test_linear_with_every_epilogue(random, activation):
    rows, w = random(3, 8, 64).transpose(0, 1), random(296, 64, scale=1 / 8)
    for x, bias, residual in itertools.product(
        [rows, rows.contiguous()], [None, random(296)], [None, random(8, 3, 296)]
    ):
        args = x, w, bias, activation, residual
        for y in [linear(*args), *by_every_stock_back_end("linear", *args)]:
            assert_close(y, truths.linear(*args), BF16, 4)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
def test_gated_linear(random, activation):
    args = random(2, 5, 67), *random(600, 67, scale=1 / 8).chunk(2), activation
    for y in [gated_linear(*args), *by_every_stock_back_end("gated_linear", *args)]:
        assert_close(y, truths.gated_linear(*args), BF16, 6)


@pytest.mark.parametrize(
    ("a_type", "b_type", "result"),
    [
        *((narrow, half, half) for narrow in (torch.int8, E4M3, E5M2) for half in (BF16, FP16)),
        (BF16, torch.int8, BF16),
        (FP16, E5M2, FP16),
        (FP32, FP32, FP32),
        (E4M3, E5M2, BF16),
        (E5M2, E5M2, BF16),
        (torch.int8, torch.int8, torch.int32),
    ],
)
def test_matmul(random, a_type, b_type, result):
    shapes = [((32, 48), (272, 48)), ((2, 1, 5, 48), (3, 7, 48)), ((48,), (2, 7, 48)), ((2, 20, 48), (1, 16, 48))]
    for a_shape, b_shape in shapes:
        a, b = random(*a_shape, dtype=a_type), random(*b_shape, dtype=b_type).mT
        for y in [matmul(a, b), *by_every_stock_back_end("matmul", a, b)]:
            assert_close(y, truths.matmul(a, b), result)


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("how", [("int8",), ("fp8",), ("int4", 32), ("int4", 128)], ids=str)
def test_quant_linear(random, how, dtype):
    w = quantize(random(300, 200, scale=1 / 16), *how)
    for rows, bias in [((), None), ((2, 3), random(300, dtype=dtype)), ((300,), None)]:
        x = random(*rows, 200, dtype=dtype)
        for y in [
            quant_linear(x, w, bias),
            *by_every_stock_back_end("quant_linear", x, w.data, w.scales, bias, None, None),
        ]:
            assert_close(y, truths.quant_linear(x, w, bias), dtype, 4)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_fp8_activations(random, dtype):
    w, x, bias = quantize(random(48, 64, scale=1 / 8), "fp8"), random(2, 150, 64, dtype=E4M3), random(48, dtype=dtype)
    by_row = random(2, 150, dtype=FP32).abs().clamp(0.5, 2)
    for scale in (None, by_row[0, 1], by_row, by_row[..., None]):
        ys = by_every_stock_back_end("quant_linear", x, w.data, w.scales, bias, scale, dtype)
        for y in [quant_linear(x, w, bias, x_scale=scale, out_dtype=dtype), *ys]:
            assert_close(y, truths.quant_linear(x, w, bias, scale), dtype, 8)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_moe(device, dtype):
    x, w1, w2, weights, ids = truths.moe_arguments((3, 11), 6, 40, 72, 3, dtype=dtype, device=device)
    ids[0, 0], ids[1, :, 1], ids[2, 0, 0] = -1, ids[1, :, 0], 6
    args = x, w1, w2, weights, ids, "silu"
    for y in [moe(*args), *(by_every_stock_back_end("moe", *args) if device == "cpu" or dtype == BF16 else [])]:
        assert_close(y, truths.moe(*args), dtype, 8)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 8), (3, 0, 8), (3, 4, 0)])
def test_empty_sizes_give_what_pytorch_gives(random, m, n, k):
    x, w, extras = random(m, k), random(n, k), (random(n), "gelu", random(m, n))
    assert_close(linear(x, w, *extras), truths.linear(x, w, *extras), BF16, 4)
    assert_close(gated_linear(x, w, w), truths.gated_linear(x, w, w), BF16)
    assert_close(matmul(x, w.T.to(torch.int8)), truths.matmul(x, w.T), BF16)
    experts = x, random(2, 2 * n, k), random(2, k, n), random(m, 1), x.new_zeros((m, 1), dtype=torch.int64)
    assert torch.equal(moe(*experts), torch.zeros_like(x))
    assert quant_linear(random(0, 8), quantize(random(4, 8), "int4")).shape == (0, 4)


def calls(random, dtype=FP32):
    """Each op that has gradients, the truth, and arguments."""
    w = quantize(random(8, 40), "int4", 32)

    def leaves(*shapes):
        return [random(*shape, dtype=dtype).requires_grad_() for shape in shapes]

    for name in truths.ACTIVATIONS:
        x, weight, bias, residual = leaves((2, 3, 16), (8, 16), (8,), (2, 3, 8))
        yield linear, truths.linear, (x, weight, bias, name, residual)
    yield gated_linear, truths.gated_linear, leaves((2, 3, 16), (8, 16), (8, 16))
    for shapes in [((2, 1, 3, 4), (5, 4, 6)), ((4,), (2, 4, 3)), ((3, 4), (4,)), ((4,), (4,))]:
        yield matmul, truths.matmul, leaves(*shapes)
    yield quant_linear, truths.quant_linear, (*leaves((2, 3, 40)), w, *leaves((8,)))
    yield quant_linear, truths.quant_linear, (*leaves((40,)), w, *leaves((8,)))


def test_gradients(random, formulas):
    for ours, truth, args in calls(random):
        wanted = [arg for arg in args if getattr(arg, "requires_grad", False)]
        gradients = (torch.autograd.grad(f(*args).square().sum(), wanted) for f in (ours, truth))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


def test_under_gradients_a_strict_database_names_the_call_that_it_lacks(db):
    store_for(registry.load("linear"), db, "M=2,N=4,K=8,dtype=fp32,activation=gelu", {Candidate("torch"): 1})
    tunedb.configure(db=db, on_miss="error")
    x, w = ones(2, 8), ones(4, 8)
    assert_close(linear(x, w, None, "gelu"), truths.linear(x, w, None, "gelu"), FP32)
    x.requires_grad_()
    for call in (lambda: linear(x, w, None, "gelu"), lambda: gated_linear(x, w, w)):
        with pytest.raises(tunedb.MissError, match="linear M=2,N=4,K=8,dtype=float32 is not tuned"):
            call()


@pytest.mark.parametrize("name", ["gated_linear", "matmul", "quant_linear", "moe"])
def test_opcheck(device, name):
    op = registry.load(name)
    args = op.inputs(problem_of(op.spec, op.examples[0]), torch.device(device))
    args[0].requires_grad_(name != "moe")
    assert set(torch.library.opcheck(op.overload, args).values()) == {"SUCCESS"}


def test_all_the_ops_compile_into_one_graph(random, device):
    x, *experts = truths.moe_arguments((5,), 4, 16, 32, 2, dtype=BF16, device=device)
    w, narrow, packed = random(32, 32, scale=0.2), random(32, 32, dtype=E5M2), quantize(random(32, 32), "int4")

    def layer(x):
        y = gated_linear(linear(x, w, None, "relu", x), w, w.T)
        return quant_linear(matmul(moe(y, *experts), narrow), packed)

    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_each_ops_example_is_tuned_and_then_served_exactly(db, device):
    names = ["gated_linear", "matmul", "moe", "quant_linear"]
    tunedb.tune(names, db=db, device=device, quick=True)
    assert query(db, "SELECT op, backend, config, reason FROM timings WHERE failure NOT IN ('resources')") == []
    tunedb.configure(db=db)
    for op in map(registry.load, names):
        op(*op.inputs(problem_of(op.spec, op.examples[0]), torch.device(device)))
        assert served(op.name) == {"exact": 1}


@pytest.mark.parametrize("name", ["linear", "gated_linear", "matmul", "quant_linear", "quant_gated_linear", "moe"])
def test_every_problem_has_a_default_and_inputs_that_make_it(name):
    op, targets = registry.load(name), [hardware.find(gpu, []) for gpu in ("H100", "A100", "L4", "MI300X")]
    traits = {trait: values for trait, values in op.traits.items() if trait != "tf32"}  # which no argument shows
    for values, m in itertools.product(itertools.product(*traits.values()), (2, 300)):
        sizes = dict.fromkeys(op.sizes, 48) | {"M": m}
        problem = problem_of(op.spec, sizes | dict(zip(traits, values, strict=True)))
        try:
            made = op.problem(op.inputs(problem, torch.device("meta")))
        except UsageError:  # types that do not go together
            assert name == "matmul" or problem["round_x"] or problem["fp8_x"]
            continue
        assert made == problem
        assert all(op.default(problem, t) for t in targets)


@pytest.mark.parametrize("name", ["linear", "matmul"])
def test_a_recorded_call_on_one_row_of_a_transpose_can_be_tuned(name):
    op, row = registry.load(name), ones(16, 8).T[:1]
    problem = op.problem((ones(4, 16), row, None) if name == "linear" else (row, ones(16, 4)))
    assert op.problem(op.inputs(problem, torch.device("meta"))) == problem


def test_compiling_ahead_covers_quant_linear_with_and_without_a_bias(tmp_path, monkeypatch):
    shape, op = "M=64,N=14336,K=4096,dtype=bf16,weights=int8", registry.load("quant_linear")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compile_ahead(Scope(workload=[{"op": op.name, "shape": shape}]), "H100", None, tmp_path)
    choice, problem = tunedb.Database().lookup(op.name, shape, gpu="H100"), problem_of(op.spec, shape)
    x, data, scales, bias, *rest = op.inputs(problem, torch.device("meta"))
    for given in (bias, None):
        args = x, data, scales, given, *rest
        plan = op.plan(Candidate.of(choice.backend, choice.config), problem, hardware.find("H100", []), args)
        assert [binary.is_compiled() for binary in plan.binaries] in ([True], [True, True])


EXPERTS = ones(3, 4), ones(2, 10, 4), ones(2, 4, 5), ones(3, 1), ones(3, 1).long()
INT8, FP8 = quantize(ones(4, 8), "int8"), quantize(ones(4, 8), "fp8")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linear(ones(2, 3), ones(4, 3), None, "tanh"), "no activation 'tanh'; it takes None, 'relu'"),
        (lambda: linear(ones(2, 3), ones(4, 3), residual=ones(4)), r"residual like its result, \[2, 4\].*got \[4\]"),
        (lambda: gated_linear(ones(2, 3), ones(4, 3), ones(5, 3)), r"got \[2, 3\], \[4, 3\], \[5, 3\]"),
        (lambda: matmul(ones(2, 3).half(), ones(3, 4).bfloat16()), "cannot multiply torch.float16 by torch.bfloat16"),
        (lambda: matmul(ones(2, 3).to(E4M3), ones(3, 4).to(torch.int8)), "cannot multiply"),
        (lambda: matmul(ones(2, 3), ones(4, 3)), r"got \[2, 3\] and \[4, 3\]"),
        (lambda: matmul(ones(2, 2, 3), ones(3, 3, 4)), "batches that broadcast"),
        (lambda: matmul(ones(()), ones(3)), r"got \[\] and \[3\]"),
        (lambda: quant_linear(ones(2, 8), ones(4, 8)), r"from quantize\(\); got a Tensor"),
        (lambda: quant_linear(ones(2, 7), quantize(ones(4, 8), "int4")), r"\[..., 8\] for this weight; got \[2, 7\]"),
        (lambda: quant_linear(ones(2, 8).to(E4M3), INT8), "fp8 activations only with fp8 weights"),
        (lambda: quant_linear(ones(2, 8).to(E5M2), FP8), "or e4m3 for x; got torch.float8_e5m2"),
        (lambda: quant_linear(ones(2, 8), FP8, x_scale=ones(2)), "x_scale and out_dtype only for x in"),
        (lambda: quant_linear(ones(2, 8).to(E4M3), FP8, x_scale=ones(3)), r"of shape \[2\] for the rows; got \[3\]"),
        (lambda: quant_linear(ones(2, 8), INT8, ones(4).half()), r"bias of shape \[4\] in torch.float32"),
        (lambda: moe(EXPERTS[0], ones(2, 5, 4), *EXPERTS[2:]), r"w1 of shape \[E, 2 N, K\]"),
        (lambda: moe(*EXPERTS[:3], EXPERTS[4], EXPERTS[3]), "topk_ids in int32 or int64; got torch.int64 and"),
        (lambda: moe(*EXPERTS[:4], ones(2, 1).long()), r"got \[3, 1\] and \[2, 1\]"),
    ],
)
def test_an_unsupported_call_is_explained(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_a_shape_that_names_no_op_is_for_the_ops_that_it_fits(db):
    shape = "M=2,N=8,K=8,dtype=fp32"
    program = (
        f"import tunedb; print([r.op for r in tunedb.tune(shapes={shape!r}, db={str(db)!r}, device='cpu').results])"
    )
    assert run("-c", program).stdout.strip() == "['linear']"
    assert "linear lacks N" in cli("tune", "--shape", "M=2,K=8,dtype=fp32", expect=2).stderr


def test_a_database_from_before_linear_had_epilogues_still_serves_and_hides_none_of_them(db):
    op = registry.load("linear")
    traits = {name: values for name, values in op.traits.items() if name not in ("activation", "residual", "tf32")}
    older = replace(op.spec, traits=traits, trait_defaults={"bias": False, "layout": "rows"})
    store(db, "M=16,N=4096,K=4096,dtype=bf16", {TILED: 1.0}, spec=older, target=hardware.find("H100", []))

    def explained(more):
        shape = f"M=16,N=4096,K=4096,dtype=bf16{more}"
        return cli_json("explain", "linear", "--shape", shape, "--gpu", "H100", env={"TUNEDB_DB": db})

    assert explained(",activation=silu")["match"] == "exact"
    with Catalog(db) as database:
        assert database.lookup("linear", "M=16,N=4096,K=4096,dtype=bf16", gpu="H100").config == TILED.config
    cli("merge", db, TESTS.parent / "seeds/h100-sxm.db")
    assert explained(",residual=true")["match"] == "exact"


def test_explain_names_the_default_that_would_really_run():
    choice = cli_json(
        "explain", "quant_linear", "--shape", "M=3,N=64,K=256,dtype=fp16,weights=int4_g32", "--gpu", "A100"
    )
    assert (choice["match"], choice["backend"], choice["config"]["BLOCK_M"]) == ("default", "triton_int4", 16)


def test_a_quick_run_of_moe_first_tries_what_won_in_vllms_files(db, tmp_path):
    theirs = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 256, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 32}
    file = tmp_path / "E=8,N=7168,device_name=NVIDIA_H200.json"
    file.write_text(json.dumps({"256": theirs | {"num_warps": 8, "num_stages": 2}}))
    cli("import", file, "--db", db)
    problem = problem_of(registry.spec("moe"), "M=200,E=8,N=14336,K=4096,top_k=2,dtype=bf16")
    options = Options(db, quick=True)
    [task] = session._tasks([OpCase(problem)], hardware.find("H100", []), options)
    ours = theirs | {"GROUP_SIZE_M": 16, "num_warps": 8, "num_stages": 3}  # the nearest in our space
    assert {c.backend: c.config for c in task.missing[1:3]} == {"triton": ours, "triton_tma": ours}
