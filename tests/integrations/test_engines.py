"""`tune --engine` and its export, as far as they go with no GPU."""

import json
import shutil
from importlib.util import find_spec

import pytest
import torch
from engine_helpers import ENGINES, ops_of, source_of, tune_by_hand
from helpers import H100, cli, run

import tunedb
from tunedb import UsageError
from tunedb.core.records import Candidate
from tunedb.core.shapes import problem_of
from tunedb.formats.vllm import BATCHES
from tunedb.integrations.engines import moe as moe_op
from tunedb.integrations.engines.recording import Recording
from tunedb.integrations.engines.shipped import plain
from tunedb.sharing.exporting import export
from tunedb.tuner.measure import clocks, op_case
from tunedb.workloads.engine_models import shapes_of
from tunedb.workloads.models import Serving

HEADS = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "hidden_size": 2048}
DENSE = HEADS | {"intermediate_size": 6144}
SPARSE = DENSE | {"num_experts": 128, "moe_intermediate_size": 768, "num_experts_per_tok": 8}
BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
LATENT = BLOCKS | {
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
DEFAULT, OTHER = (Candidate.of("triton", {"BLOCK_SIZE_M": rows}) for rows in (16, 64))


@pytest.fixture
def ops():
    return ops_of("vllm")


def copy_of_vllm(folder):
    """The files that tunedb reads. Gives their common folder."""
    layers = folder / "vllm/model_executor/layers"
    for name in ("fused_moe/fused_moe.py", "fused_moe/utils.py", "quantization/utils/fp8_utils.py"):
        (layers / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source_of("vllm") / "model_executor/layers" / name, layers / name)
    (folder / "vllm/__init__.py").touch()
    return layers


def sizes(config, engine="vllm", **how):
    return [tuple(shape.values())[:-2] for shape in shapes_of(config, Serving(**how), engine)]


def test_a_models_shapes_are_those_of_one_rank():
    assert (
        sizes(SPARSE, tensor_parallel=2) == sizes({"text_config": SPARSE}, tensor_parallel=2) == [(128, 384, 2048, 8)]
    )
    assert sizes(DENSE | BLOCKS, tensor_parallel=8) == [(768, 2048), (2048, 512), (1536, 2048), (2048, 768)]
    attention = [(2112, 7168), (3072, 1536), (4096, 512), (7168, 2048)]
    feed_forward = [(4608, 7168), (7168, 2304), (512, 7168), (7168, 256)]
    assert sizes(LATENT, tensor_parallel=8) == [(256, 256, 7168, 8), *attention, *feed_forward]
    assert sizes(LATENT, "sglang", tensor_parallel=8)[1] == (257, 256, 7168, 9)


def compressed(**weights):
    group = {"weights": {"type": "float", "num_bits": 8} | weights, "input_activations": {"num_bits": 8}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}}


@pytest.mark.parametrize(
    ("extra", "how", "traits"),
    [
        ({"torch_dtype": "float16"}, {}, (None, "float16")),
        ({"dtype": "float32"}, {"quantize": "fp8"}, ("tensor", "bfloat16")),
        (BLOCKS, {"dtype": "fp16"}, ("128x128", "fp16")),
        (compressed(strategy="channel"), {}, ("channel", "bfloat16")),
        (compressed(strategy="block", block_structure=[64, 64]), {}, ("64x64", "bfloat16")),
    ],
)
def test_a_checkpoints_quantisation_gives_the_scales(extra, how, traits):
    assert tuple(shapes_of(SPARSE | extra, Serving(**how), "vllm")[0].values())[-2:] == traits


@pytest.mark.parametrize(
    ("config", "how", "message"),
    [
        (DENSE, {}, "reads no config file"),
        (SPARSE, {"tensor_parallel": 5}, "moe_intermediate_size, 768, cannot be divided among 5"),
        (SPARSE, {"quantize": "int4"}, "only for --quantize fp8"),
        (SPARSE | {"num_experts_per_tok": None}, {}, "has no num_experts_per_tok"),
        (SPARSE | {"num_experts": [64, 64]}, {}, "is not a size"),
        (SPARSE | {"quantization_config": {"quant_method": "awq"}}, {}, "quantised by 'awq'"),
        (SPARSE | compressed(type="int"), {}, "quantised by 'compressed-tensors'"),
        (
            SPARSE | {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"a": []}}},
            {},
            "by",
        ),
    ],
)
def test_a_model_that_cannot_be_tuned_is_refused(config, how, message):
    with pytest.raises(UsageError, match=message):
        shapes_of(config, Serving(**how), "vllm")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"engine": "tgi", "shapes": "N=8,K=8"}, "takes vllm or sglang"),
        ({"engine": "vllm"}, "needs --model or --shape"),
        ({"engine": "vllm", "ops": "linear", "shapes": "N=8,K=8"}, "the only ops"),
        ({"engine": "vllm", "command": ["true"]}, "give no workload"),
    ],
)
def test_options_that_do_not_fit_are_refused(given, message):
    with pytest.raises(UsageError, match=message):
        tunedb.tune(**given)


@pytest.mark.skipif(bool(getattr(find_spec("vllm"), "origin", None)), reason="vLLM is on the path")
def test_an_engine_that_is_absent_is_named():
    assert "vllm is not installed" in cli("tune", "--engine", "vllm", "--shape", "N=128,K=128", expect=2).stderr


def test_an_engine_that_has_changed_is_named(tmp_path):
    (copy_of_vllm(tmp_path) / "fused_moe/fused_moe.py").unlink()
    words = "tune", "--engine", "vllm", "--shape", "N=128,K=128"
    assert "fused_moe.py has no invoke_fused_moe" in cli(*words, env={"PYTHONPATH": tmp_path}, expect=2).stderr
    with pytest.raises(UsageError, match="code has changed: name 'novelty'"), Recording():
        eval("novelty")


@pytest.mark.vllm
def test_the_default_is_from_the_engines_file_and_its_other_files_suggest_more(ops, tmp_path, monkeypatch):
    def picks(shape):
        return [pick.config for pick in ops[0].picks(problem_of(ops[0].spec, shape), H100)]

    name = "E=128,N=512,device_name=NVIDIA_H100_80GB_HBM3.json"
    shipped = json.loads((source_of("vllm") / "model_executor/layers/fused_moe/configs" / name).read_text())
    assert picks("M=500,E=128,N=512,K=2048,top_k=8")[0] == plain(shipped["512"])
    # With more experts, each has as many tokens as in a smaller batch.
    assert plain(shipped["256"]) in picks("M=330,E=132,N=512,K=2048,top_k=8")[1:]
    own = shipped["512"] | {"GROUP_SIZE_M": 5}
    (tmp_path / name.replace("E=128", "E=4")).write_text(json.dumps({"1": own}))
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path))
    assert picks("M=1,E=4,N=512,K=64,top_k=2")[0] == plain(own)


@pytest.mark.triton
@pytest.mark.parametrize("engine", ENGINES)
def test_an_engines_kernels_compile_with_no_gpu(engine):
    shapes = "M=16,E=8,N=128,K=128,top_k=2,scales=128x128", "M=16,N=128,K=128"
    for op, shape, launches in zip(ops_of(engine), shapes, (2, 1), strict=True):
        problem = problem_of(op.spec, shape)
        binaries = op.plan(op.default(problem, H100), problem, H100, op.inputs(problem, torch.device("meta"))).binaries
        binaries[-1].prepare(binary_only=False)
        assert (len(binaries), binaries[-1].is_compiled()) == (launches, True)


def test_rows_go_stale_with_the_engines_code_and_not_with_its_comments(ops, tmp_path):
    layers = copy_of_vllm(tmp_path)
    file = layers / "quantization/utils/fp8_utils.py"
    file.write_text(file.read_text().replace("accumulator += ", "accumulator -= "))
    file = layers / "fused_moe/fused_moe.py"
    file.write_text(file.read_text().replace("@triton.jit\n", "@triton.jit  # a kernel\n"))
    program = """if True:
        import tunedb.integrations.engines.vllm, tunedb.core.registry as registry
        print(*(op.source("triton") for op in registry.declared.values()))
    """
    found = run("-c", program, env={"PYTHONPATH": tmp_path}).stdout.split()[-2:]
    assert [source == op.source("triton") for source, op in zip(found, ops, strict=True)] == [True, False]


def test_sets_of_inputs_share_large_experts_and_differ_in_routing(ops, monkeypatch):
    monkeypatch.setattr(moe_op, "SHARED_BYTES", 0)
    monkeypatch.setattr(clocks, "bytes_to_evict", lambda device: 1 << 20)
    problem, cpu = problem_of(ops[0].spec, "M=1,E=16,N=128,K=128,top_k=2"), torch.device("cpu")
    sets = op_case._sets(ops[0], problem, cpu, ops[0].inputs(problem, cpu))
    assert len({id(args[2]) for args in sets}) == 1 < 4 < len({str(args[9]) for args in sets})


def tune(db, op, shape, batches=BATCHES):
    """The default wins up to 16 rows."""
    tune_by_hand(db, op, shape, {m: {DEFAULT: 10.0, OTHER: 11.0 if m <= 16 else 5.0} for m in batches}, DEFAULT)


def test_tuned_rows_are_exported_under_the_names_that_the_engine_reads(ops, db, tmp_path):
    tune(db, ops[0], "E=8,N=64,K=64,top_k=2,dtype=float16")
    tune(db, ops[0], "E=8,N=64,K=64,top_k=2,scales=channel")
    tune(db, ops[1], "N=64,K=32")
    files = export(tmp_path / "out", db=db, kind="vllm").files
    assert sorted(file.name.replace(",device_name=NVIDIA_H100_80GB_HBM3", "") for file in files) == [
        "E=8,N=64,dtype=fp8_w8a8.json",
        "E=8,N=64.json",
        "N=64,K=32,dtype=fp8_w8a8,block_shape=[128,128].json",
    ]
    body = {str(m): (DEFAULT if m <= 16 else OTHER).config for m in BATCHES}
    assert [json.loads(file.read_text()) for file in files] == [body] * 3
    with pytest.raises(UsageError, match="there are none"):
        export(tmp_path / "other", db=db, kind="sglang")


def test_a_file_with_a_gap_is_not_written_nor_filled_from_another_model(ops, db, tmp_path, caplog):
    tune(db, ops[0], "E=8,N=64,K=64,top_k=2")
    tune(db, ops[0], "E=8,N=64,K=128,top_k=2", BATCHES[:-2])
    with pytest.raises(UsageError, match="too few"):
        export(tmp_path / "out", db=db, kind="vllm")
    assert "M=4096, 8192 is not tuned" in caplog.text
