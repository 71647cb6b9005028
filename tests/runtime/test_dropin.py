"""`tunedb.autotune` in one process. With no GPU, `make test` runs these under Triton's interpreter."""

import itertools
import json
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import triton
from dropin_helpers import GPU, SOURCE, counts, failures, faulty, load, marks, on_a_gpu, preferring
from helpers import TESTS, cli, cli_json, query
from plain_kernels import (
    DEVICE,
    accumulate,
    awkward,
    blocks,
    configs,
    described,
    in_gluon,
    keyword_only,
    marked,
    paired,
    scale,
    self_described,
    variadic,
    vectors,
)
from triton.runtime.autotuner import Autotuner
from triton.tools.tensor_descriptor import TensorDescriptor

import tunedb
from tunedb.formats.foreign import Hints
from tunedb.sharing.importing import import_files
from tunedb.workloads import tally

pytestmark = marks


def clear_y(named):
    named["y"].zero_()


def save_y(named, reset_only=False):
    save_y.kept = named["y"].clone()


def put_y_back(named, exception):
    named["y"].copy_(save_y.kept)


def at_most_n(configs, named, **keywords):
    return [config for config in configs if config.kwargs["BLOCK"] <= (named | keywords)["n"]]


def is_even(named):
    return named["n"] % named.get("BLOCK", 2) == 0


OPTIONS = {
    "plain": (scale, {}),
    "one config": (scale, {"configs": configs(32)}),
    "no configs": (scale, {"configs": []}),
    "no key": (scale, {"key": []}),
    "launch options": (scale, {"configs": configs(16, 64, num_warps=2, num_stages=1, num_ctas=1, maxnreg=128)}),
    "a config's pre_hook": (accumulate, {"configs": configs(16, 64, pre_hook=clear_y)}),
    "early_config_prune": (scale, {"prune_configs_by": {"early_config_prune": at_most_n}}),
    "perf_model": (scale, {"prune_configs_by": {"perf_model": lambda BLOCK, **_: BLOCK, "top_k": 2}}),
    "a fraction as top_k": (scale, {"prune_configs_by": {"perf_model": lambda BLOCK, **_: BLOCK, "top_k": 0.7}}),
    "reset_to_zero": (accumulate, {"reset_to_zero": ["y"]}),
    "restore_value": (accumulate, {"restore_value": ["y"]}),
    "pre_hook and post_hook": (accumulate, {"pre_hook": save_y, "post_hook": put_y_back}),
    "cache_results": (scale, {"cache_results": False}),
    "heuristics below": (triton.heuristics({"EVEN": lambda named: named["n"] % 2 == 0})(marked), {}),
    "heuristics above": (marked, {}),
}


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_does_what_it_does_in_triton(tuning, option, by_keyword):
    kernel, options = OPTIONS[option]

    def history(decorator):
        grid, do_bench = preferring()
        tuned = decorator(**{"configs": configs(16, 32, 64), "key": ["n"], "do_bench": do_bench} | options)(kernel)
        outer = triton.heuristics({"EVEN": is_even})(tuned) if option == "heuristics above" else tuned
        for n in (48, 48, 101):
            x, y = vectors(n, fill=7.0)
            outer[grid](x, n=n, y=y) if by_keyword else outer[grid](x, y, n)
            yield x.tolist(), y.tolist(), str(tuned.best_config)

    assert [*history(tunedb.autotune)] == [*history(triton.autotune)]


SIGNATURES = {
    "keyword-only": (keyword_only, lambda x, y: ((x, y, 50), {})),
    "keyword-only, given": (keyword_only, lambda x, y: ((x, y), {"n": 50, "factor": 2.0})),
    "variadic": (variadic, lambda x, y: ((y, 50, x / 2, x / 2, x.half()), {})),
    "variadic, as a tuple": (variadic, lambda x, y: ((y, 50, (x, x)), {})),
    "awkward names": (awkward, lambda x, y: ((x, y, 2.0, 50), {})),
    "a dict among the options": (scale, lambda x, y: ((x, y, 50), {"extern_libs": {}})),
}


@pytest.mark.parametrize("signature", SIGNATURES)
def test_a_signature_works_wherever_it_works_in_triton(tuning, db, signature):
    kernel, arguments = SIGNATURES[signature]
    args, keywords = arguments(*vectors(50))
    try:
        kernel[blocks(50)](*args, **keywords, BLOCK=16, num_warps=2)
    except Exception as error:
        pytest.skip(f"this Triton does not take it: {error!r:.80}")
    tuned = tunedb.autotune(configs(16, 32, num_warps=2), ["n"])(kernel)
    for _ in range(3):
        args, keywords = arguments(*(pair := vectors(50)))
        compiled = tuned[blocks(50)](*args, **keywords)
        assert torch.equal(pair[1], 2 * pair[0])
        assert DEVICE == "cpu" or compiled.metadata.num_warps == 2
    assert (counts(), failures(db)) == ({"exact": 1, "benchmarks": 2}, {})


@on_a_gpu
def test_a_launch_is_compiled_as_triton_would_and_its_hooks_hear_of_it():
    kernel, heard = tunedb.autotune(configs(16, 32), ["n"])(triton.jit(scale.fn)), []
    with triton.knobs.language.scope(), triton.knobs.runtime.scope():
        triton.knobs.language.default_fp_fusion = False
        assert not kernel[blocks(50)](*vectors(50), 50).metadata.enable_fp_fusion
        triton.knobs.runtime.jit_post_compile_hook = lambda **named: heard.append(named["fn"].name)
        kernel[blocks(50)](*vectors(50), 50, FAULT="half")
        assert heard == ["scale"]
        triton.knobs.runtime.debug = True
        assert kernel[blocks(50)](*vectors(50), 50).metadata.debug


@on_a_gpu
def test_a_descriptor_may_be_a_new_threads_first_work():
    kernel, (x, y) = tunedb.autotune(configs(32), ["n"])(described), vectors(128)
    launch = partial(kernel[blocks(128)], TensorDescriptor.from_tensor(x, [32]), y, 128)
    launch()
    y.zero_()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(launch).result()
    assert torch.equal(y, 2 * x)


def test_a_heuristic_below_sees_the_chosen_config():
    kernel = tunedb.autotune(configs(16, 32), ["n"])(triton.heuristics({"EVEN": is_even})(marked))
    for n, mark in ((48, 100), (50, 0), (48, 100)):
        x, y = vectors(n)
        kernel[blocks(n)](x, y, n)
        assert torch.equal(y, x + mark)


def test_warmup_compiles_each_config_that_pruning_leaves_and_runs_none():
    x, y = vectors(40)
    options = {"configs": configs(16, 32, 64), "key": ["n"], "prune_configs_by": {"early_config_prune": at_most_n}}
    ours, theirs = (d(**options)(scale).warmup(x, y, 40, grid=(1,)) for d in (tunedb.autotune, triton.autotune))
    assert len(ours) == len(theirs) == 2
    triton.heuristics({"EVEN": is_even})(tunedb.autotune(**options)(marked)).run(x, y, 40, grid=(1,), warmup=True)
    assert not y.any()


def test_the_deprecated_timing_options_are_accepted(tuning):
    with warnings.catch_warnings(action="ignore"):
        kernel = tunedb.autotune(configs(16, 32), ["n"], warmup=1, rep=1, use_cuda_graph=True)(scale)
    x, y = vectors(40)
    kernel[blocks(40)](x, y, 40, factor=3.0)
    assert torch.equal(y, 3 * x)


def test_a_knob_that_the_caller_also_passes_is_named():
    with pytest.raises(ValueError, match="Conflicting meta-parameters: BLOCK"):
        tunedb.autotune(configs(16, 32), ["n"])(scale)[(1,)](*vectors(8), 8, BLOCK=16)


def test_a_kernel_that_adds_into_its_output_is_applied_exactly_once(tuning):
    x, y = vectors(100, fill=5.0)
    tunedb.autotune(configs(16, 32, 64), ["n"])(accumulate)[blocks(100)](x, y, 100)
    assert torch.equal(y, x + 5)
    assert counts() == {"exact": 1, "benchmarks": 3}


def test_aliases_views_and_tuples_keep_their_meaning_while_tuning(tuning, db):
    whole = torch.arange(200.0, device=DEVICE)
    expected, part = whole.clone(), whole[3:103]
    expected[3:103] *= 2
    reference = lambda named: {"pair[1]": 2 * named["pair"][0]}  # noqa: E731
    tunedb.autotune(configs(16, 32), ["n"], reference=reference)(paired)[blocks(100)]((part, part), 100)
    assert torch.equal(whole, expected)
    assert not failures(db)


def test_a_pre_hook_may_set_a_descriptors_block(tuning):
    def set_block(named):
        named["source"].block_shape = [named["BLOCK"]]

    kernel = tunedb.autotune(configs(32, 64, pre_hook=set_block), ["n"])(described)
    for _ in range(2):
        x, y = vectors(128)
        kernel[blocks(128)](TensorDescriptor.from_tensor(x, [16]), y, 128)
        assert torch.equal(y, 2 * x)
    assert counts() == {"exact": 1, "benchmarks": 2}


def served(db, n, **options):
    """The block and the match that a new process would get, once n=256 has been tuned to prefer large blocks."""
    grid, do_bench = preferring()
    options = {"configs": configs(16, 32, 128), "key": ["n"], "do_bench": do_bench} | options
    for on_miss, size in (("tune", 256), ("nearest", n)):
        tunedb.configure(db=db, on_miss=on_miss)
        tally.reset()
        kernel = tunedb.autotune(**options)(scale)
        x, y = vectors(size)
        kernel[grid](x, y, size)
        assert torch.equal(y, 2 * x)
    [match] = counts()
    return kernel.best_config.kwargs["BLOCK"], match


def test_a_tuned_key_is_exact_and_another_is_interpolated(db):
    assert served(db, 256) == (128, "exact")
    assert served(db, 200) == (128, "nearest")
    assert served(db, 200, buckets={"n": "pow2"}) == (128, "bucket")


def test_a_neighbours_config_must_pass_the_pruning(db):
    assert served(db, 40, prune_configs_by={"early_config_prune": at_most_n})[0] <= 32


def test_interpolation_can_be_turned_off(db):
    assert served(db, 256, interpolate=False) == (128, "exact")
    assert served(db, 200, interpolate=False, default={"BLOCK": 32}) == (32, "default")
    assert cli_json("explain", "scale", "--shape", "n=200,dtype=float32", "--db", db, *GPU)["match"] == "default"


def test_the_commands_know_a_kernel_by_its_plain_name(db):
    served(db, 256)
    [row] = cli_json("list", "scale", "--db", db)
    assert (row["shape"], row["config"]["BLOCK"]) == ({"n": 256, "dtype": "float32"}, 128)
    assert (row["time_us"] is None) == (DEVICE == "cpu")
    cli("pin", "scale", "--shape", "n=200,dtype=float32", "--config", "BLOCK=128", "--db", db, *GPU)
    assert served(db, 200) == (128, "pinned")
    assert "tunedb tune -- " in cli("tune", row["op"], expect=2).stderr


GPU_NAME = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU interpreter"
CALLS = {
    "by position": (scale, lambda x, y: ((x, y, 64), {})),
    "by keyword, in another order": (scale, lambda x, y: ((), {"y": y.half(), "x": x, "n": 64})),
    "with a descriptor": (described, lambda x, y: ((TensorDescriptor.from_tensor(x, [32]), y.half(), 64), {})),
}


@pytest.mark.parametrize(("keys", "name"), [([], None), (["n"], None), (["n"], "mine")])
@pytest.mark.parametrize("call", CALLS)
def test_rows_imported_from_tritons_cache_serve_the_kernel(db, tmp_path, monkeypatch, call, keys, name):
    (kernel, arguments), times = CALLS[call], itertools.count(9, -1)
    args, keywords = arguments(*vectors(64))
    listed = [triton.Config({"BLOCK": 32}, num_warps=warps) for warps in (1, 2, 4)]
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    stock = triton.autotune(listed, ["n"], do_bench=lambda *_, **__: [next(times)] * 3, cache_results=True)(kernel)
    stock[blocks(64)](*args, **keywords)
    if DEVICE == "cpu":  # the interpreter writes no file, so Triton's own key and timings are put in one
        body = {
            "key": next(iter(stock.cache)),
            "configs_timings": [[vars(c), t] for c, t in stock.configs_timings.items()],
        }
        (tmp_path / "cache").mkdir(exist_ok=True)
        (tmp_path / f"cache/{kernel.fn.__name__}.autotune.json").write_text(json.dumps(body))
    import_files([tmp_path / "cache"], db, Hints(GPU_NAME, name, keys=keys))
    tunedb.configure(db=db, on_miss="error")
    (ours := tunedb.autotune(listed, ["n"], name=name)(kernel))[blocks(64)](*args, **keywords)
    assert ours.best_config is stock.best_config is listed[-1]


def test_rows_imported_from_dejavu_serve_a_patched_kernel_until_banned(db, tmp_path):
    config = "BLOCK: 32, num_warps: 4, num_ctas: 1, num_stages: 3, num_buffers_warp_spec: 0, maxnreg: None"
    body = {"signature": "JITFunction(library:scale)", "keys": ["n"]}
    body["cache"] = {"('64', 'torch.float32', 'torch.float16')": config}
    (tmp_path / "cache.json").write_text(json.dumps(body))
    import_files([tmp_path / "cache.json"], db, Hints(GPU_NAME))

    def block(n, on_miss):
        tunedb.configure(db=db, on_miss=on_miss)
        with tunedb.patch_triton():
            kernel = triton.autotune(configs(16, 32), ["n"])(scale)
        x, y = vectors(n)
        kernel[blocks(n)](y=y.half(), x=x, n=n)
        return kernel.best_config.kwargs["BLOCK"]

    assert (block(64, "error"), block(100, "nearest"), block(100, "default")) == (32, 32, 16)
    cli("ban", "scale", "--backend", "triton", "--config", "BLOCK=32", "--db", db)
    assert block(64, "nearest") == 16


def test_the_default_is_not_a_config_that_failed_nearby(tuning, db):
    options = {"configs": faulty("half", "", ""), "key": ["n"], "interpolate": False}
    tunedb.autotune(**options)(scale)[blocks(50)](*vectors(50), 50)
    tunedb.configure(on_miss="nearest")
    x, y = vectors(70)
    tunedb.autotune(**options)(scale)[blocks(70)](x, y, 70)
    assert torch.equal(y, 2 * x)


def test_with_no_rows_it_says_once_how_to_tune(caplog):
    kernel = tunedb.autotune(tunedb.space(lambda c: c["BLOCK"] > 16, BLOCK=[16, 32, 64], num_warps=[2]), ["n"])(scale)
    for n in (10, 20, 10):
        kernel[blocks(n)](*vectors(n), n)
    assert caplog.text.count("tunedb tune -- ") == 1
    assert (kernel.best_config.kwargs, kernel.best_config.num_warps) == ({"BLOCK": 32}, 2)
    assert counts() == {"default": 2}


def test_strict_and_batch_invariant_modes_refuse():
    kernel = tunedb.autotune(configs(16, 32), ["n"])(scale)
    kernel[(1,)](*vectors(8), 8)
    tunedb.configure(on_miss="error")
    with pytest.raises(tunedb.MissError, match="tunedb tune -- "):
        kernel[(1,)](*vectors(8), 8)
    tunedb.configure(batch_invariant=True)
    with pytest.raises(tunedb.UsageError, match="cannot promise"):
        kernel[(1,)](*vectors(8), 8)


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        (None, {"padding": "\n# moved down\n"}, {"exact": 1}),
        (None, {"local": "offsets"}, {"exact": 1}),
        ("mine", {"local": "offsets"}, {"exact": 1}),
        (None, {"factor": 3}, {"exact": 1, "stale": 1}),
        (None, {"term": 1}, {"default": 1}),
        ("mine", {"term": 1}, {"exact": 1, "stale": 1}),
    ],
)
def test_identity_follows_the_code_and_not_the_file(tmp_path, db, name, change, expected):
    original = {"padding": "", "factor": 2, "term": 0, "local": "places", "name": repr(name)}
    for on_miss, file, edits in (("tune", "first.py", {}), ("nearest", "second.py", change)):
        (tmp_path / file).write_text(SOURCE.format(**original | edits))
        tunedb.configure(db=db, on_miss=on_miss)
        tally.reset()
        load(tmp_path / file).kernel[blocks(40)](*vectors(40), 40)
    assert counts() == expected


def test_rows_of_the_first_release_serve_and_are_not_stale(db):
    def called():
        tunedb.autotune(configs(16, 32), ["n"])(scale)[blocks(40)](*vectors(40), 40)

    tunedb.configure(db=db, on_miss="tune")
    called()
    assert query(db, "SELECT name FROM ops") == [{"name": "scale.b17de347"}]
    query(db, "UPDATE candidates SET source = 'a4f4cf892ff61c30'")
    tally.reset()
    tunedb.configure(on_miss="error")
    called()
    assert counts() == {"exact": 1}


def test_the_patch_reaches_the_decorator_and_subclasses_and_can_be_undone():
    tunedb.configure(on_miss="nearest")

    class Library(Autotuner):
        def run(self, x, y, n, **keywords):
            return super().run(x, y, n, factor=5.0, **keywords)

    def make():
        arguments = configs(16, 32), ["n"]
        return triton.autotune(*arguments)(scale), Library(scale, scale.arg_names, *arguments, None, None)

    with tunedb.patch_triton():
        tunedb.patch_triton().undo()
        patched = make()
    assert [type(kernel) for kernel in make()] == [Autotuner, Library]
    for kernel, factor in zip(patched, (2, 5), strict=True):
        x, y = vectors(40)
        kernel[blocks(40)](x, y, 40)
        assert torch.equal(y, factor * x)
    assert counts() == {"default": 2}


def test_inside_torch_compile_the_lookup_happens_at_run_time(tuning):
    example = load(TESTS.parent / "examples/row_sums.py")
    example.row_sums(torch.randn(4, 300, device=DEVICE))
    tunedb.configure(on_miss="nearest")
    compiled = torch.compile(lambda x: example.row_sums(x) + 1, fullgraph=True, dynamic=True, backend="aot_eager")
    for columns, stance in ((2000, "default"), (300, "fail_on_recompile")):
        x = torch.randn(4, columns, device=DEVICE)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(x), x.sum(1) + 1, atol=1e-3, rtol=1e-3)
    assert counts() == {"exact": 2, "nearest": 1, "benchmarks": 4}


@on_a_gpu
def test_a_launch_that_torch_compile_traces_is_right_and_if_untuned_warned_of(caplog):
    kernel = tunedb.autotune(configs(16, 32), ["n"])(scale)

    @torch.compile(fullgraph=True)
    def doubled(x):
        y = torch.empty_like(x)
        kernel[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](x, y, 100, 2.0, FAULT="")
        return y

    x = vectors(100)[0]
    assert torch.equal(doubled(x), 2 * x)
    assert "torch.compile benchmarks its configs. Run: tunedb tune" in caplog.text


@on_a_gpu
def test_a_default_that_does_not_compile_gives_way_and_tuning_stores_why(db):
    for on_miss in ("nearest", "tune"):
        tunedb.configure(db=db, on_miss=on_miss)
        kernel = tunedb.autotune(configs(24, 32), ["n"])(scale)
        x, y = vectors(100)
        assert "ptx" in kernel[blocks(100)](x, y, 100).asm
        assert torch.equal(y, 2 * x)
    assert [*failures(db).values()] == ["compile"]


@on_a_gpu
def test_the_clock_finds_the_fast_config_despite_a_host_delay(tuning):
    slow_host = configs(2048, pre_hook=lambda named: time.sleep(200e-6))
    kernel = tunedb.autotune([*configs(16, 32), *slow_host], ["n"])(scale)
    kernel[blocks(1 << 22)](*vectors(1 << 22), 1 << 22)
    assert kernel.best_config is slow_host[0]


@on_a_gpu
def test_warm_launches_follow_alignment_streams_graphs_and_hooks(tuning):
    kernel = tunedb.autotune(configs(1024, 2048), ["n"])(scale)
    x, y = vectors(4097)
    graph, launches = torch.cuda.CUDAGraph(), []
    kernel[blocks(4096)](x, y, 4096)
    with torch.cuda.graph(graph):
        kernel[blocks(4096)](x[1:], y[1:], 4096, 3.0)
    graph.replay()
    assert torch.equal(y[1:], 3 * x[1:])
    triton.knobs.runtime.launch_enter_hook.add(launches.append)
    kernel[blocks(4096)](x, y, 4096)
    triton.knobs.runtime.launch_enter_hook.remove(launches.append)
    assert len(launches) == 1
    with pytest.raises(ValueError, match="cpu tensor"):
        kernel[blocks(4096)](x.cpu(), y, 4096)


@on_a_gpu
@pytest.mark.parametrize(("kernel", "options"), [(self_described, {}), (in_gluon, {}), (scale, {"num_ctas": 2})])
def test_scratch_memory_gluon_and_clusters(tuning, db, kernel, options):
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    tuned = tunedb.autotune(configs(128, 256, **options), ["n"])(kernel)
    for _ in range(2):
        x, y = vectors(1024)
        tuned[blocks(1024)](x, y, 1024)
        assert torch.equal(y, 2 * x)
    assert (counts(), failures(db)) == ({"exact": 1, "benchmarks": 2}, {})
