"""A kernel beyond its author's choice: what is tried, where it is served, and where it never is."""

import copy
import json
import threading

import pytest
import torch
import triton
from dropin_helpers import GPU, marks, on_a_gpu
from helpers import cli, cli_json, query
from plain_kernels import DEVICE, accumulate, blocks, configs, described, vectors
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import GridExecutor
from triton.tools.tensor_descriptor import TensorDescriptor
from widened_kernels import (
    blended,
    doubled,
    dropped_out,
    flagged,
    in_place,
    moved,
    normalised,
    prefix_sums,
    through_memory,
    told,
    told_of_lengths,
    unmasked,
    with_assembly,
    with_barrier,
)
from widening_helpers import ON_THE_CPU, Lab, fresh, likes

import tunedb
from tunedb.core import settings
from tunedb.dropin.widening import space
from tunedb.lookup import overrides

pytestmark = marks
EIGHT = likes(num_warps=8)
LIST = [triton.Config({"BLOCK": 16, "WHOLE": True}), triton.Config({"BLOCK": 64, "WHOLE": False})]


@pytest.fixture
def lab(db, monkeypatch):
    return Lab(db, monkeypatch)


def tuned(lab, kernel, *sizes, more=(0,), cost=EIGHT, **options):
    with lab.tuning(cost):
        kernel = fresh(kernel)
        return [lab.doubled(kernel, n, *more, **options) for n in sizes]


def test_a_plain_kernel_is_served_after_patch_triton_alone_even_if_it_was_defined_before(lab):
    assert tuned(lab, doubled, 256) == [8]
    kernel = fresh(doubled)
    assert lab.doubled(kernel, 256, 0) == 4
    with lab.serving():
        assert [lab.doubled(kernel, 256, 0) for _ in range(3)] == [8, 8, 8]
        later = fresh(doubled)
        [counts] = tunedb.stats(calls=True).values()
        assert (counts["exact"], counts["benchmarks"]) == (3, 0)
    assert (lab.doubled(kernel, 256, 0), lab.doubled(later, 256, 0)) == (4, 8)


def test_a_kernel_with_no_row_runs_tritons_own_method_and_undoing_leaves_no_trace(lab):
    kernel = fresh(doubled)
    stock = type(kernel).run, type(kernel).__init__, Autotuner.run
    with lab.serving(on_miss="error"):
        assert lab.doubled(kernel, 100, 0) == 4
        assert (kernel.run.__func__, tunedb.stats()) == (stock[0], {})
    assert (type(kernel).run, type(kernel).__init__, Autotuner.run) == stock and "run" not in vars(kernel)


def test_the_options_that_the_program_gives_are_the_default_and_tell_problems_apart(lab):
    assert tuned(lab, doubled, 256, num_warps=2, num_stages=2) == [8]
    [row] = cli_json("list", "--db", lab.db)
    assert (row["config"], row["gain"]) == ({"num_stages": 2, "num_warps": 8}, 2)
    with lab.serving():
        kernel = fresh(doubled)
        assert lab.doubled(kernel, 256, 0, num_warps=2, num_stages=2) == 8
        assert lab.doubled(kernel, 256, 0, num_warps=1, num_stages=2) == 1
        assert lab.doubled(kernel, 256, 0, block=128, num_warps=2, num_stages=2) == 2


@pytest.mark.parametrize("cost", [lambda config: 100.0, lambda config: 98.0 if config["num_warps"] == 8 else 100.0])
def test_without_a_clear_gain_the_programs_own_launch_stays(lab, cost):
    assert tuned(lab, doubled, 256, 240, cost=cost) == [4, 4]
    assert (lab.tried("num_warps"), lab.problems()) == ({4, 8}, 1)


def test_a_seed_or_a_step_counter_makes_no_new_problem(lab):
    with lab.tuning(EIGHT):
        kernel, other, (x, y) = fresh(dropped_out), fresh(in_place), vectors(128)
        for seed, step in ((7, 1), (1, 2), (2**40, 16), (-3, 5000)):
            assert lab.warps(kernel[(2,)](x, y, 128, seed, step, 64)) == 8
            assert lab.warps(other[(2,)](y, 128, step, 64)) == 8
    assert lab.problems() == 2


def test_between_checked_sizes_it_is_served_as_it_is_and_beyond_them_only_after_a_check(lab, monkeypatch):
    assert tuned(lab, doubled, 256, 176) == [8, 8]
    checked, check = [], tunedb._callbacks.check_now
    monkeypatch.setattr(tunedb._callbacks, "check_now", lambda call, *rest: checked.append(call) or check(call, *rest))
    with lab.serving():
        kernel = fresh(doubled)
        assert (lab.doubled(kernel, 208, 0), checked) == (8, [])
        assert [lab.doubled(kernel, n, 0) for n in (144, 144, 160)] == [8, 8, 8]
        assert [call.problem["n"] for call in checked] == [144]
        assert [lab.doubled(kernel, n, 0) for n in (128, 272, 201)] == [4, 4, 4]  # other buckets; another binary
    with lab.serving(on_miss="default"):
        assert [lab.doubled(fresh(doubled), n, 0) for n in (208, 144)] == [8, 4]
    shape = "n={},grid.x=4,grid.y=1,grid.z=1,BLOCK=64,dtype=float32,launch.hints=ddd".format
    matches = [cli_json("explain", "doubled", "--shape", shape(n), "--db", lab.db, *GPU)["match"] for n in (208, 144)]
    assert matches == ["bucket", "default"]


def test_an_end_that_is_more_ragged_than_any_that_was_checked_is_not_covered(lab):
    tuned(lab, doubled, 256, 192)
    with lab.serving(on_miss="default"):
        assert [lab.doubled(fresh(doubled), n, 0) for n in (192, 224, 256)] == [8, 4, 8]


@pytest.mark.skipif(not ON_THE_CPU, reason="the interpreter stands in for a compiler with a bug")
def test_a_config_that_is_miscompiled_for_another_size_is_caught_there(lab, monkeypatch, caplog):
    launch = GridExecutor.__call__

    def miscompiled(executor, x, y, n, *args, **keywords):
        return launch(executor, x, y, n - (keywords.get("num_warps") == 8 and n < 200), *args, **keywords)

    monkeypatch.setattr(GridExecutor, "__call__", miscompiled)
    tuned(lab, doubled, 256)
    with lab.serving():
        kernel = fresh(doubled)
        assert [lab.doubled(kernel, n, 0) for n in (224, 192, 240, 256)] == [8, 4, 4, 8]
    assert "is not used" in caplog.text
    assert tuned(lab, doubled, 160) == [4]
    assert lab.failures() == {"wrong"}
    with lab.serving():
        assert [lab.doubled(fresh(doubled), n, 0) for n in (224, 256)] == [4, 8]


def test_a_kernel_that_is_told_its_warps_is_served_only_at_the_very_sizes_that_were_checked(lab):
    assert tuned(lab, told, 256, 192, more=(), num_warps=4) == [8, 8]
    with lab.serving():
        kernel = fresh(told)
        served = [n for n in (*range(144, 272, 16), 250) for _ in range(2) if lab.doubled(kernel, n, num_warps=4) == 8]
    assert served == [192, 192, 256, 256]
    assert (tuned(lab, told, 208, more=(), num_warps=4), lab.failures()) == ([4], {"wrong"})
    shape = "n=208,grid.x=4,grid.y=1,grid.z=1,BLOCK=64,num_warps=4"
    with pytest.raises(tunedb.UsageError, match=r"lacks dtype, launch.hints: `tunedb list"):
        overrides.pin("told", shape, db=lab.db, gpu=GPU[1] if GPU else None)
    with pytest.raises(tunedb.UsageError, match=r"like num_warps=8 on .* It was rejected there: .* writes"):
        overrides.pin(
            "told", f"{shape},dtype=float32,launch.hints=ddd", None, "num_warps=8", GPU[1] if GPU else None, lab.db
        )


def test_a_new_combination_of_a_list_wins_and_is_not_served_where_it_would_be_wrong(lab):
    def listed():
        return tunedb.autotune(LIST, [], widen=True)(fresh(flagged))

    with lab.tuning(likes(BLOCK=64, WHOLE=True), widen=False):
        lab.doubled(kernel := listed(), 256)
        assert kernel.best_config.kwargs == {"BLOCK": 64, "WHOLE": True}
    kernel, chosen = listed(), {}
    for n in (256, 208, 256, 240, 192, 208):
        lab.doubled(kernel, n)
        chosen.setdefault(n, set()).add(kernel.best_config.kwargs["BLOCK"])
    assert chosen == {256: {64}, 208: {16}, 240: {16}, 192: {16}}
    assert [*kernel.cache.values()] == LIST[:1]


@pytest.mark.parametrize(("n", "block"), [(256, 64), (208, 16)])
def test_a_combination_that_reads_past_the_end_is_rejected_though_its_result_is_right(lab, n, block):
    with lab.tuning(likes(BLOCK=64, WHOLE=True)):
        lab.doubled(kernel := triton.autotune(LIST, [])(fresh(unmasked)), n)
    assert kernel.best_config.kwargs == {"BLOCK": block, "WHOLE": True}
    assert lab.failures() == ({"overrun"} if n % 64 else set())


def test_what_the_pruning_refuses_is_neither_tried_nor_served(lab):
    def listed(limit):
        def prune(configs, named, **_):
            return [config for config in configs if config.num_warps <= limit and config.kwargs["BLOCK"] <= 16]

        return triton.autotune(LIST, [], {"early_config_prune": prune})(fresh(flagged))

    with lab.tuning(likes(num_warps=8, BLOCK=64)):
        assert lab.doubled(listed(8), 256) == 8
    assert (lab.tried("BLOCK"), lab.tried("WHOLE")) == ({16}, {0, 1})
    early = listed(8)
    with lab.serving():
        assert [lab.doubled(kernel, 256) for kernel in (listed(4), listed(8), early)] == [4, 8, 8]


def test_other_warps_keep_the_constants_that_a_heuristic_gave_the_programs_launch(lab):
    with lab.tuning(EIGHT):
        kernel = triton.heuristics({"WHOLE": lambda args: args["num_warps"] > 4})(fresh(flagged))
        assert lab.doubled(triton.autotune([triton.Config({"BLOCK": 64})], [])(kernel), 200) == 8


@pytest.mark.parametrize("sizes", [(64,), (64, 128)])
def test_a_configs_hook_runs_once_on_the_programs_tensors_in_every_launch(lab, sizes):
    def results(kernel, *lengths):
        found = []
        for n in lengths:
            x, y = vectors(n, fill=8.0)
            found.append((lab.warps(kernel[blocks(n)](x, y, n)), (y - x).unique().tolist()))
        return found

    listed = configs(*sizes, pre_hook=lambda named: named["y"].mul_(0.5))
    with lab.tuning(EIGHT):
        assert results(triton.autotune(listed, [])(fresh(accumulate)), 64, 64) == [(8, [4.0])] * 2
    with lab.serving():
        found = results(triton.autotune(listed, [])(fresh(accumulate)), 64, 64, 7, 7)
    assert found == [(8, [4.0]), (8, [4.0]), (4, [4.0]), (4, [4.0])]


def test_a_plain_kernels_grid_is_called_once_in_every_launch(lab):
    def calls(*lengths):
        kernel, seen = fresh(doubled), []
        for n in lengths:
            x, y = vectors(n)
            kernel[lambda meta: (seen.append(meta["n"]) or triton.cdiv(meta["n"], 64),)](x, y, n, 0, 64)
            assert torch.equal(y, 2 * x)
        return [int(n) for n in seen]

    with lab.tuning(EIGHT):
        assert calls(256, 256) == [256, 256]
    with lab.serving():
        assert calls(256, 256, 240, 240, 512, 496) == [256, 256, 240, 240, 512, 496]


def test_a_combination_is_not_served_with_other_scalars_or_overlaps_which_could_show_its_fault(lab):
    def span(kernel, weight, shift=None):
        memory = torch.arange(1.0, 257, device=DEVICE)
        x, y = memory[:64], memory[128:192] if shift is None else memory[shift : shift + 64]
        right = 2 * x + weight * y
        kernel[lambda meta: (64 // meta["STEP"],)](x, y, 64, weight)
        assert shift or torch.equal(y, right)
        return kernel.best_config.kwargs

    listed = [triton.Config({"SPAN": size, "STEP": size}) for size in (16, 32)]
    with lab.tuning(lambda config: 50.0 if (config["SPAN"], config["STEP"]) == (32, 16) else 100.0):
        span(triton.autotune(listed, [])(fresh(blended)), 0.0)
    with lab.serving():
        kernel, own, overlapping = (
            triton.autotune(listed, [])(fresh(blended)),
            listed[0].kwargs,
            {"SPAN": 32, "STEP": 16},
        )
        for _ in range(2):
            assert [span(kernel, 1.0), span(kernel, 0.0, 0), span(kernel, 0.0, 48)] == [own] * 3
            assert span(kernel, 0.0) == overlapping


def test_a_launch_in_place_is_a_problem_of_its_own(lab):
    tuned(lab, doubled, 256)
    with lab.serving():
        kernel, (x, y) = fresh(doubled), vectors(256)
        assert [lab.warps(kernel[(4,)](x, out, 256, 0, 64)) for out in (y, x, y, x)] == [8, 4, 8, 4]


def test_a_size_that_counts_only_in_place_is_not_missed_after_a_launch_that_was_not(lab):
    def warps(kernel, distance, is_in_place):
        x, y = vectors(256)
        return lab.warps(kernel[(1,)](x, x if is_in_place else y, 64, distance, 64))

    with lab.tuning(EIGHT):
        warps(fresh(moved), 64, True)
    with lab.serving():
        kernel = fresh(moved)
        assert [warps(kernel, *launch) for launch in [(64, False), (64, True), (128, True), (64, True)]] == [4, 8, 4, 8]


@pytest.mark.skipif(not ON_THE_CPU, reason="a compiled kernel holds a lock, so Triton cannot copy it")
def test_a_served_kernel_can_be_copied(lab):
    tuned(lab, doubled, 256)
    with lab.serving():
        lab.doubled(kernel := fresh(doubled), 256, 0)
        assert lab.doubled(copy.deepcopy(kernel), 256, 0) == 8


def test_a_launch_that_fails_by_itself_is_reported_in_one_line(lab, caplog):
    with lab.tuning(EIGHT), pytest.raises(triton.TritonError):
        fresh(doubled)[(1,)](*vectors(48), 48, 0, 48)
    assert "the program's own launch fails" in caplog.text and "num_warps" not in caplog.text


def test_a_tensor_descriptor_whose_block_a_hook_sets_is_served_at_its_own_shape(lab):
    def warps(kernel, n):
        x, y = vectors(n)
        compiled = kernel[blocks(n)](TensorDescriptor.from_tensor(x, [8]), y, n)
        assert torch.equal(y, 2 * x)
        return lab.warps(compiled)

    def shaped(named):
        named["source"].block_shape = [named["BLOCK"]]

    with lab.tuning(EIGHT):
        kernel = triton.autotune(configs(32, 64, pre_hook=shaped), [])(fresh(described))
        warps(kernel, 256)
    assert [warps(kernel, n) for n in (256, 256, 192, 192, 256)] == [8, 8, 4, 4, 8]


def test_a_kernel_that_passes_values_through_memory_gets_no_other_size(lab):
    def warps(kernel, n):
        return lab.warps(kernel[(4,)](*vectors(n), torch.zeros(256, device=DEVICE), n, 64, num_warps=1))

    with lab.tuning(EIGHT):
        warps(fresh(through_memory), 256)
    with lab.serving():
        assert warps(fresh(through_memory), 240) == 1


def test_a_kernel_whose_programs_wait_for_each_other_is_left_alone(lab, caplog):
    with lab.tuning(EIGHT):
        arrived = torch.zeros(1, dtype=torch.int32, device=DEVICE)
        assert lab.warps(fresh(with_barrier)[(1,)](*vectors(64), arrived, 64, 64)) == 4
    assert arrived.item() == 1 and "may wait for each other" in caplog.text and not lab.db.exists()


def test_a_kernel_that_is_told_its_warps_and_loads_its_length_is_left_alone(lab):
    with lab.tuning(EIGHT):
        kernel, (x, y) = fresh(told_of_lengths), vectors(64)
        for length in (32, 64):
            kernel[(1,)](x, y, torch.tensor([length], device=DEVICE), 64, num_warps=4)
    assert torch.equal(y, 2 * x) and not lab.db.exists()


def test_the_programs_tensors_see_one_launch(lab):
    with lab.tuning(EIGHT):
        x, y = vectors(100)
        assert lab.warps(fresh(accumulate)[blocks(100)](x, y, 100, BLOCK=64)) == 8
    assert torch.equal(x, y)


def test_a_launch_that_shows_nothing_is_unchecked_and_stays(lab):
    with lab.tuning(EIGHT):
        x = torch.full((64,), torch.nan, device=DEVICE)
        assert lab.warps(fresh(doubled)[(1,)](x, torch.zeros_like(x), 64, 0, 64)) == 4
    assert [row["check"] for row in cli_json("list", "--db", lab.db)] == ["unchecked"]


def test_rows_of_another_compiler_a_ban_and_the_modes_all_give_the_programs_own_launch(lab, monkeypatch):
    def warps(**how):
        with lab.serving(**how):
            return lab.doubled(fresh(doubled), 256, 0)

    tuned(lab, doubled, 256)
    assert [warps(batch_invariant=True), warps(batch_invariant=None, on_miss="error")] == [4, 8]
    with monkeypatch.context() as patches:
        patches.setenv("TUNEDB_DISABLE", "1")
        assert warps() == 4
    query(lab.db, "UPDATE candidates SET source = '0' || substr(source, 1, 19)")
    assert warps() == 4


def test_a_pin_holds_only_where_its_config_was_checked(lab):
    tuned(lab, doubled, 256, cost=lambda config: 100.0)
    shape = "n={},grid.x=4,grid.y=1,grid.z=1,BLOCK=64,dtype=float32,launch.hints=ddd".format
    cli("pin", "doubled", "--shape", shape(256), "--config", "num_warps=8", "--db", lab.db, *GPU)
    with lab.serving():
        assert [lab.doubled(fresh(doubled), n, 0) for n in (256, 240)] == [8, 4]
    with tunedb.Database(lab.db) as database:
        matches = [database.lookup("doubled", shape(n), *GPU[1:]).match for n in (256, 240)]
    assert matches == ["pinned", "default"]


def test_the_decorator_with_no_configs_widens_one_plain_kernel(lab):
    with lab.tuning(EIGHT, widen=False):
        assert lab.doubled(tunedb.autotune(widen=True)(fresh(doubled)), 256, 0) == 8
        assert lab.doubled(fresh(told), 256, num_warps=4) == 4
    assert lab.doubled(tunedb.autotune(widen=True)(fresh(doubled)), 256, 0) == 8


def test_a_kernels_own_benchmark_decides_and_best_config_says_what_ran(db, monkeypatch):
    def do_bench(call, quantiles):
        call()
        return [1 / seen["num_warps"]] * 3

    def best(kernel, n):
        kernel[(4,)](x := vectors(n)[0], y := torch.zeros_like(x), n, 64, num_warps=4)
        assert torch.equal(y, 2 * x)
        return kernel.best_config.all_kwargs()

    seen, watched = {}, fresh(told)
    watched.add_pre_run_hook(lambda *args, **keywords: seen.update(keywords))
    monkeypatch.setitem(space.VALUES, "nvidia", {"num_warps": (4, 8), "num_stages": (3,)})
    tunedb.configure(db=db, on_miss="tune")
    best(tunedb.autotune(widen=True, do_bench=do_bench)(watched), 256)
    tunedb.configure(on_miss=None)
    kernel = tunedb.autotune(widen=True)(fresh(told))
    assert [best(kernel, 256), best(kernel, 240)] == [{"num_warps": 8}, {}]


def test_a_wrong_call_raises_what_triton_raises(lab):
    tuned(lab, doubled, 256)
    with lab.serving(), pytest.raises(TypeError, match="step"):
        fresh(doubled)[(1,)](*vectors(64), 64, BLOCK=64)


@on_a_gpu
def test_inline_assembly_that_is_wrong_with_more_warps_at_larger_sizes_is_not_served_there(lab):
    assert tuned(lab, with_assembly, 2560, more=(), num_warps=1, cost=likes(num_warps=4)) == [4]
    with lab.serving():
        assert [lab.doubled(fresh(with_assembly), n, num_warps=1) for n in (2560, 3072, 4096)] == [4, 1, 1]


@on_a_gpu
def test_a_graph_captures_the_winner_where_it_is_covered_and_the_programs_own_launch_elsewhere(lab):
    tuned(lab, doubled, 256)
    with lab.serving():
        kernel, (x, y), graph = fresh(doubled), vectors(256), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            warps = [lab.warps(kernel[(4,)](x, y, n, 1, 64)) for n in (256, 256, 240)]
        graph.replay()
        assert warps == [8, 8, 4] and torch.equal(y, 2 * x + 1)
        assert lab.doubled(kernel, 240, 0) == 8


@on_a_gpu
def test_a_check_in_one_thread_does_not_break_a_capture_in_another(lab):
    tuned(lab, doubled, 256)
    with lab.serving():
        kernel, (x, y), graph, warps = fresh(doubled), vectors(256), torch.cuda.CUDAGraph(), []
        lab.doubled(kernel, 256, 0)
        stream = torch.cuda.Stream()

        def launch():
            with torch.cuda.stream(stream):
                warps.append(lab.warps(kernel[(4,)](x, y, 240, 0, 64)))

        with torch.cuda.graph(graph):
            z = x + 1
            (thread := threading.Thread(target=launch)).start()
            thread.join()
        graph.replay()
    assert warps == [8] and torch.equal(z, x + 1)


@on_a_gpu
def test_threads_share_a_kernel(lab):
    tuned(lab, doubled, 256, 144)
    with lab.serving():
        kernel, found = fresh(doubled), []

        def work():
            found.append([lab.doubled(kernel, n, step) for step in range(20) for n in (256, 208, 512)])

        threads = [threading.Thread(target=work) for _ in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert found == [[8, 8, 4] * 20] * 8


@on_a_gpu
def test_a_library_that_keeps_the_returned_kernel_launches_the_authors(lab):
    tuned(lab, doubled, 256)
    with lab.serving():
        kernel, (x, y) = fresh(doubled), vectors(256)
        kept, own = kernel[(4,)](x, y, 256, 0, 64), kernel.warmup(x, y, 256, 0, 64, grid=(4,))
    kept[(4, 1, 1)](x, y, 256, 16, 64)
    assert (kept.metadata.num_warps, kept.packed_metadata, own.metadata.num_warps) == (8, own.packed_metadata, 4)
    assert torch.equal(y, 2 * x + 16)


@on_a_gpu
def test_it_is_served_while_a_hook_listens_for_compiles(lab, monkeypatch):
    tuned(lab, doubled, 256)
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **_: None)
    with lab.serving():
        kernel = fresh(doubled)
        assert [lab.doubled(kernel, n, 0) for n in (256, 256, 512, 512)] == [8, 8, 4, 4]


@on_a_gpu
def test_a_kernel_that_spills_is_found_a_faster_launch_by_the_real_clock(lab, db):
    tunedb.configure(db=db, on_miss="tune")
    kernel, x = tunedb.autotune(widen=True)(fresh(normalised)), torch.rand(2048, 16384, device=DEVICE)
    y = torch.empty_like(x)
    compiled = kernel[(2048,)](x, y, 16384, 16384, 0, 16384, num_warps=1)
    assert compiled.metadata.num_warps > 1 and torch.allclose(y, x / x.sum(1, keepdim=True))


@on_a_gpu
def test_a_launch_with_far_more_work_than_the_warm_up_has_its_bucket_searched_again(lab, db, tmp_path, monkeypatch):
    job = settings.ProgramJob(str(tmp_path), str(db), False, None, 60, None, {})
    monkeypatch.setenv(settings.JOB, json.dumps(job))
    tunedb.configure()
    kernel, x = tunedb.autotune(widen=True)(fresh(prefix_sums)), torch.rand(64, 1 << 19, device=DEVICE)
    y = torch.empty(64, device=DEVICE)
    for length in [1] * 10 + [1 << 19] * 10:
        kernel[(64,)](x, y, torch.full((64,), length, device=DEVICE), 1 << 19, 1024)
    [row] = cli_json("list", "--db", db)
    assert row["default_us"] > 50 and torch.allclose(y, x.sum(1))
