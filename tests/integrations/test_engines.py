"""`tune --engine` and its export, as far as they go with no GPU."""

import json
from importlib.util import find_spec

import pytest
import torch
from engine_helpers import SHIPPED, install_toy, ops_of
from helpers import H100, cli, new_run, run

import tunedb
from tunedb import UsageError
from tunedb.core.records import Candidate, Measurement
from tunedb.core.shapes import problem_of
from tunedb.formats.vllm import BATCHES
from tunedb.integrations.engines import moe as moe_op
from tunedb.integrations.engines.recording import Recording
from tunedb.sharing.exporting import export
from tunedb.store.writer import Writer
from tunedb.tuner.measure import op_case
from tunedb.workloads.engine_models import shapes_of
from tunedb.workloads.models import Serving

with_the_toy = pytest.mark.skipif(bool(find_spec("vllm")), reason="is about the stand-in for vLLM")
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
def ops(tmp_path_factory):
    return ops_of("vllm", tmp_path_factory)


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
        (DENSE, {}, "nothing to tune"),
        (SPARSE, {"tensor_parallel": 5}, "moe_intermediate_size, 768, cannot be divided among 5"),
        (SPARSE, {"quantize": "int4"}, "only fp8"),
        (SPARSE, {"max_batch": 4}, "covers every batch"),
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
        ({"engine": "vllm", "ops": "linear", "shapes": "N=8,K=8"}, "its only ops"),
        ({"engine": "vllm", "command": ["true"]}, "give no workload"),
    ],
)
def test_options_that_do_not_fit_are_refused(given, message):
    with pytest.raises(UsageError, match=message):
        tunedb.tune(**given)


@with_the_toy
def test_an_engine_that_is_absent_or_has_changed_is_named(tmp_path):
    words = "tune", "--engine", "vllm", "--shape", "N=128,K=128"
    assert "vllm is not installed" in cli(*words, expect=2).stderr
    (install_toy(tmp_path) / "vllm/model_executor/layers/fused_moe/fused_moe.py").unlink()
    assert "fused_moe.py has no invoke_fused_moe" in cli(*words, env={"PYTHONPATH": tmp_path}, expect=2).stderr
    with pytest.raises(UsageError, match="code has changed: name 'novelty'"), Recording():
        eval("novelty")


@with_the_toy
def test_the_default_is_what_the_engine_would_launch_and_its_files_suggest_more(ops, tmp_path, monkeypatch):
    def groups(shape, op=ops[0]):
        return [pick.config["GROUP_SIZE_M"] for pick in op.picks(problem_of(op.spec, shape), H100)]

    assert groups("M=40,E=8,N=64,K=64,top_k=2") == [9, 9]
    assert groups("M=40,E=16,N=64,K=64,top_k=2") == [3, 7]  # with twice the experts, each has half the tokens
    assert groups("M=40,E=8,N=64,K=64,top_k=2,scales=tensor") == groups("M=1,N=128,K=128", ops[1]) == [3]
    file = tmp_path / "E=4,N=64,device_name=NVIDIA_H100_80GB_HBM3.json"
    file.write_text(json.dumps({"1": SHIPPED | {"GROUP_SIZE_M": 5}}))
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path))
    assert groups("M=1,E=4,N=64,K=64,top_k=2") == [5, 7]


@pytest.mark.triton
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_engines_kernels_compile_with_no_gpu(engine, tmp_path_factory):
    shapes = "M=16,E=8,N=128,K=128,top_k=2,scales=128x128", "M=16,N=128,K=128"
    for op, shape, launches in zip(ops_of(engine, tmp_path_factory), shapes, (2, 1), strict=True):
        problem = problem_of(op.spec, shape)
        binaries = op.plan(op.default(problem, H100), problem, H100, op.inputs(problem, torch.device("meta"))).binaries
        binaries[-1].prepare(binary_only=False)
        assert (len(binaries), binaries[-1].is_compiled()) == (launches, True)


@with_the_toy
def test_rows_go_stale_with_the_engines_code_and_not_with_its_comments(ops, tmp_path):
    file = install_toy(tmp_path) / "vllm/model_executor/layers/quantization/utils/fp8_utils.py"
    file.write_text(file.read_text().replace("total += part", "total -= part"))
    file = tmp_path / "vllm/model_executor/layers/fused_moe/fused_moe.py"
    file.write_text(file.read_text().replace("total += part", "total += part  # the sum"))
    program = """if True:
        import tunedb.integrations.engines.vllm, tunedb.core.registry as registry
        print(*(op.source("triton") for op in registry.declared.values()))
    """
    found = run("-c", program, env={"PYTHONPATH": tmp_path}).stdout.split()[-2:]
    assert [source == op.source("triton") for source, op in zip(found, ops, strict=True)] == [True, False]


def test_sets_of_inputs_share_large_experts_and_differ_in_routing(ops, monkeypatch):
    monkeypatch.setattr(moe_op, "SHARED_BYTES", 0)
    monkeypatch.setattr(op_case, "bytes_to_evict", lambda device: 1 << 20)
    problem, cpu = problem_of(ops[0].spec, "M=1,E=16,N=128,K=128,top_k=2"), torch.device("cpu")
    sets = op_case._sets(ops[0], problem, cpu, ops[0].inputs(problem, cpu))
    assert len({id(args[2]) for args in sets}) == 1 < 4 < len({str(args[9]) for args in sets})


def tune_by_hand(db, op, shape, batches=BATCHES):
    """The default wins up to 16 rows."""
    run = new_run()
    with Writer(db) as writer:
        writer.declare(op.spec)
        for m in batches:
            times = {DEFAULT: 10.0, OTHER: 11.0 if m <= 16 else 5.0}
            rows = [Measurement(c, "source", run, "final", time, samples=16) for c, time in times.items()]
            writer.add(problem_of(op.spec, f"M={m},{shape}"), H100, run, rows, finished=True, default=DEFAULT)


def test_tuned_rows_are_exported_under_the_names_that_the_engine_reads(ops, db, tmp_path):
    tune_by_hand(db, ops[0], "E=8,N=64,K=64,top_k=2,dtype=float16")
    tune_by_hand(db, ops[0], "E=8,N=64,K=64,top_k=2,scales=channel")
    tune_by_hand(db, ops[1], "N=64,K=32")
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
    tune_by_hand(db, ops[0], "E=8,N=64,K=64,top_k=2")
    tune_by_hand(db, ops[0], "E=8,N=64,K=128,top_k=2", BATCHES[:-2])
    with pytest.raises(UsageError, match="too few"):
        export(tmp_path / "out", db=db, kind="vllm")
    assert "M=4096, 8192 is not tuned" in caplog.text
