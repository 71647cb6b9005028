"""`tune --engine` says beforehand which files the engine would not open, and names files as the engine does."""

import json
from types import SimpleNamespace

import pytest
from engine_helpers import ENGINES, module_of, ops_of, source_of
from helpers import H100, cli

from tunedb import UsageError
from tunedb.core import registry
from tunedb.core.shapes import problem_of
from tunedb.runtime import devices
from tunedb.tuner.engine_selection import selection_of
from tunedb.tuner.selection import Scope
from tunedb.workloads.engine_models import Loading, loading_of
from tunedb.workloads.models import Serving

DENSE = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 32, "head_dim": 128}
SPARSE = DENSE | {"num_experts": 128, "moe_intermediate_size": 768, "num_experts_per_tok": 8}
BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.fixture
def select(tmp_path, monkeypatch):
    """Gives the lines of a job on an H100, where a plug-in is announced only if one is given."""

    def lines(engine, config, ops=(), plug_in=None, **how):
        module_of(engine, "_backends")
        for op in ops_of(engine):
            monkeypatch.setitem(registry.declared, op.name, op)
        known = {"engines": {engine: SimpleNamespace(load=lambda: plug_in)} if plug_in else {}}
        monkeypatch.setattr(registry, "entry_points", lambda group: known.get(group) or others.get(group, {}))
        monkeypatch.setattr(devices, "target_of", lambda device: H100)
        (tmp_path / "config.json").write_text(json.dumps(config))
        with selection_of(engine, Scope(ops, model=tmp_path, serving=Serving(**how)), None) as selection:
            return [(line.op, line.shape) for line in selection.lines]

    others = {"ops": registry.entry_points("ops")}
    return lines


@pytest.mark.parametrize("engine", ENGINES)
def test_the_flag_is_given_once_and_only_for_files_that_need_it(engine, select, caplog):
    assert len(select(engine, SPARSE | BLOCKS, [f"{engine}_moe_kernel"])) == 1
    assert not caplog.text
    assert len(select(engine, SPARSE | BLOCKS)) == 3
    [message] = caplog.messages
    assert "would not open" in message
    flag = {"vllm": "--linear-backend", "sglang": "--fp8-gemm-backend"}[engine]
    assert f"{flag} triton" in message
    arguments = {"vllm": "engine/arg_utils.py", "sglang": "srt/arg_groups/fields/exec_.py"}[engine]
    assert f'"{flag}"' in (source_of(engine) / arguments).read_text()


@pytest.mark.release
def test_with_no_gpu_to_judge_by_the_flags_are_given_before_anything_else():
    words = "tune", "--engine", "vllm", "--shape", "M=1,N=128,K=128", "--device", "cpu"
    said = cli(*words, env={"PYTHONPATH": source_of("vllm").parent}, expect=2).stderr
    assert "start it with --moe-backend triton --linear-backend triton" in said.splitlines()[0]


@pytest.mark.vllm
@pytest.mark.parametrize(("ranks", "refined"), [(2, "128x128"), (4, "64x64"), (8, "32x32")])
def test_a_share_that_ends_inside_a_block_gets_smaller_blocks_where_vllm_has_them(select, caplog, ranks, refined):
    [(_, shape)] = select("vllm", SPARSE | BLOCKS, ["vllm_moe_kernel"], tensor_parallel=ranks)
    refines = "weight_scale_refine" in (source_of("vllm") / "model_executor/layers/quantization/fp8.py").read_text()
    assert shape["scales"] == (refined if refines else "128x128")
    assert ("cannot load these experts" in caplog.text) == (ranks > 2 and not refines)
    typed = problem_of(ops_of("vllm")[0].spec, shape | {"M": 1, "scales": "128x128"})
    objection = module_of("vllm", "_backends").objection(typed, Loading(), H100)
    assert (f"Tune with scales={refined}" in str(objection)) == (ranks > 2 and refines)


def test_a_plug_ins_calls_join_the_job_and_a_dense_model_needs_no_file(select, caplog):
    def plug_in(config, *, max_batch, **_):
        return [{"op": "rms_norm", "shape": {"M": max_batch, "N": config["hidden_size"]}}]

    norm = ("rms_norm", {"M": 4, "N": 2048})
    assert select("vllm", DENSE, plug_in=plug_in, max_batch=4) == [norm]
    assert select("vllm", DENSE, plug_in=plug_in, max_batch=4, quantize="int4") == [norm]
    assert not caplog.text
    assert select("vllm", SPARSE | {"mlp_hidden_act": "relu2"}, plug_in=plug_in, max_batch=4) == [norm]
    assert "experts have no gate" in caplog.text
    assert [op for op, _ in select("vllm", SPARSE, plug_in=plug_in, max_batch=4)] == ["vllm_moe_kernel", "rms_norm"]
    assert select("vllm", SPARSE, ["rms_norm"], plug_in, max_batch=4) == [norm]
    with pytest.raises(UsageError, match="no problem of linear to tune"):
        select("vllm", SPARSE, ["linear"], plug_in, max_batch=4)


def test_a_model_is_refused_only_if_no_part_has_anything_to_tune(select, caplog):
    def refusing(config, **_):
        raise UsageError("its layers are unknown")

    assert len(select("vllm", SPARSE, plug_in=refusing)) == 1
    assert "the plug-in's calls are left out: its layers are unknown" in caplog.text
    with pytest.raises(UsageError, match=r"its layers are unknown.*no config file.*nothing to tune"):
        select("vllm", DENSE, plug_in=refusing)
    with pytest.raises(UsageError, match="cover every batch"):
        select("vllm", SPARSE, max_batch=4)


def test_static_scales_are_told_from_dynamic_ones():
    def loading(**fields):
        return loading_of({"text_config": {"quantization_config": {"quant_method": "fp8"} | fields}}, Serving(2))

    assert (loading(), loading(activation_scheme="static")) == (Loading("fp8", True, 2), Loading("fp8", False, 2))
