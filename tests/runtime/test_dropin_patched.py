"""A patched kernel against the same kernel unpatched, and all that programs use of Triton's `Autotuner`."""

import pytest
import torch
import triton
from dropin_helpers import GPU, counts, faulty, marks, preferring
from helpers import cli_json, query
from plain_kernels import DEVICE, accumulate, blocks, configs, optional, scale, vectors

import tunedb
from tunedb.core.records import now
from tunedb.dropin import kernel as dropin
from tunedb.dropin.tensors import regions
from tunedb.runtime import dynamo, serving
from tunedb.tuner import on_demand
from tunedb.workloads import tally

pytestmark = marks


def patched(*args, **keywords):
    def decorate(kernel):
        with tunedb.patch_triton():
            return triton.autotune(*args, **keywords)(kernel)

    return decorate


def new_process(monkeypatch, **settings):
    monkeypatch.setattr(dropin, "STARTED", now())
    tunedb.configure(**settings)
    tally.reset()
    serving._tried_tuning.clear()
    on_demand._monitor.cache_clear()


def block_for(n, decorator=patched, dtype=torch.float32):
    grid, do_bench = preferring()
    kernel = decorator(configs(16, 32, 64), ["n"], do_bench=do_bench)(scale)
    x, y = (tensor.to(dtype) for tensor in vectors(n))
    kernel[grid](x, y, n)
    assert torch.equal(y, 2 * x)
    return kernel.best_config.kwargs["BLOCK"]


def test_with_no_rows_each_key_is_tuned_on_the_spot_and_the_next_process_is_served(db, monkeypatch):
    new_process(monkeypatch, db=db)
    assert ([block_for(100), block_for(200)], counts()) == ([64, 64], {"exact": 2, "benchmarks": 6})
    assert [file.name for file in db.parent.iterdir()] == [db.name]
    new_process(monkeypatch)
    assert ([block_for(100), block_for(150)], counts()) == ([64, 64], {"exact": 1, "nearest": 1})


@pytest.mark.parametrize("decorator", [patched, tunedb.autotune])
def test_rows_serve_the_other_dtype_of_their_width_and_no_other(db, monkeypatch, decorator):
    new_process(monkeypatch, db=db, on_miss="tune")
    block_for(100, decorator, torch.float16)
    new_process(monkeypatch, on_miss="nearest")
    assert (block_for(100, decorator, torch.int16), counts()) == (64, {"nearest": 1, "stale": 1})
    assert block_for(100, decorator, torch.float32) == 16


def test_a_miss_policy_that_the_user_has_set_is_kept(db, monkeypatch):
    new_process(monkeypatch, db=db, on_miss="nearest")
    assert (block_for(100), counts()) == (16, {"default": 1})


def test_where_nothing_can_be_stored_triton_tunes_it(tmp_path, monkeypatch, caplog):
    (tmp_path / "data").write_text("not a folder")
    assert block_for(100) == 64
    assert "cannot be stored" in caplog.text


def test_cache_print_and_timings_are_as_in_triton(db, capsys, monkeypatch):
    def seen(decorator):
        grid, do_bench = preferring()
        kernel = decorator(listing, ["n"], do_bench=do_bench)(optional)
        for bias in (None, None, vectors(40)[0].half()):
            kernel[grid](*vectors(40), n=40, gain=None, bias=bias)
        lines = [
            line for line in capsys.readouterr().out.splitlines() if not line.startswith(("Autotuning", "finished"))
        ]
        return kernel.cache, lines, [*kernel.configs_timings]

    listing = configs(16, 32)
    monkeypatch.setenv("TRITON_PRINT_AUTOTUNING", "1")
    stock = seen(triton.autotune)
    assert len(stock[0]) == 2 and len(stock[1]) == 6
    for _ in range(2):
        new_process(monkeypatch, db=db)
        assert seen(patched) == stock


def test_a_program_may_fill_and_clear_the_cache():
    kernel, planted = tunedb.autotune(configs(16, 32), ["n"])(scale), triton.Config({"BLOCK": 64})

    def block():
        kernel[blocks(40)](*vectors(40), 40)
        return kernel.best_config.kwargs["BLOCK"]

    assert block() == 16
    kernel.cache[40, "torch.float32", "torch.float32"] = planted
    assert [block(), block()] == [64, 64]
    kernel.cache = {}
    assert (block(), len(kernel.cache)) == (16, 1)


def test_reset_to_zero_acts_at_a_keys_first_call_in_every_process(db, monkeypatch):
    for on_miss in ("nearest", "tune", "error"):
        new_process(monkeypatch, db=db, on_miss=on_miss)
        kernel, (x, y) = tunedb.autotune(configs(16, 32), ["n"], reset_to_zero=["y"])(accumulate), vectors(40, fill=7.0)
        for times in (1, 2):
            kernel[blocks(40)](x, y, 40)
            assert torch.equal(y, times * x)
            tunedb.configure()


def test_an_absent_tensor_makes_another_key_and_rows_of_the_first_release_serve_all(db, monkeypatch):
    def call(bias, gain):
        x, y = vectors(40)
        tunedb.autotune(configs(16, 32), ["n"])(optional)[blocks(40)](
            x, y, x if bias else None, x if gain else None, 40
        )

    new_process(monkeypatch, db=db, on_miss="tune")
    for given in ((1, 1), (0, 1), (1, 0)):
        call(*given)
    assert {row["shape"].get("absent_args") for row in cli_json("list", "--db", db)} == {None, "bias", "gain"}
    shape = "n=40,dtype=float32,absent_args=bias"
    assert cli_json("explain", "optional", "--shape", shape, "--db", db, *GPU)["match"] == "exact"
    new_process(monkeypatch, on_miss="error")
    with pytest.raises(tunedb.MissError):
        call(0, 0)
    query(db, "UPDATE runs SET tunedb_version = '0.1.0'")
    new_process(monkeypatch)
    call(0, 0)
    assert counts() == {"exact": 1}


def test_of_a_huge_pool_only_the_views_are_copied(tuning):
    pool = torch.empty(1 << 28, device=DEVICE)
    x, y, overlapping = pool[1001:1101].copy_(vectors(100)[0]), pool[-100:], pool[1050:1200]
    assert [len(region.content) for region in regions([x, y, overlapping])] == [1216, 512]
    assert [len(region.content) for region in regions([pool[: 1 << 26]])] == [1 << 30]
    tunedb.autotune(faulty("half", ""), ["n"])(scale)[blocks(100)](x, y, 100)
    assert (y.tolist(), counts()) == ((2 * x).tolist(), {"exact": 1, "benchmarks": 2})


def test_torch_compile_is_not_shown_a_config_that_was_rejected(tuning, monkeypatch):
    kernel = tunedb.autotune(listing := faulty("half", "", ""), ["n"])(scale)
    kernel[blocks(50)](*vectors(50), 50)
    assert kernel.configs == listing
    monkeypatch.setattr(dynamo, "is_compiling", lambda: True)
    assert kernel.configs == listing[1:]
