"""How a kernel's configs are checked, what the check says of itself, and how it is overruled."""

import itertools
import random

import pytest
import torch
import triton
import triton.language as tl
from dropin_helpers import GPU, counts, failures, faulty, marks, preferring
from helpers import cli, cli_json, query
from plain_kernels import (
    DEVICE,
    accumulate,
    blocks,
    column_sums,
    configs,
    scale,
    scaled_and_summed,
    summed,
    vectors,
    weighted_sum,
)

import tunedb
from tunedb.tuner.measure import rounds

pytestmark = marks


def listed(db):
    [row] = cli_json("list", "--db", db)
    return row


@pytest.mark.parametrize("holds_the_result_already", [False, True])
def test_the_majority_rejects_wrong_configs_even_if_they_come_first(tuning, db, holds_the_result_already):
    kernel = tunedb.autotune(faulty("half", "slightly off", "past the end", "into the input", "", "", ""), ["n"])(scale)
    x, y = vectors(100)
    if holds_the_result_already:
        y.copy_(2 * x)
    kernel[blocks(100)](x, y, 100)
    assert torch.equal(y, 2 * x)
    assert torch.equal(x, vectors(100)[0])
    assert failures(db) == dict.fromkeys(["half", "slightly off", "into the input"], "wrong") | {
        "past the end": "overrun"
    }


def test_a_reference_outranks_the_majority_and_a_tolerance_widens_it(tuning, db):
    options = {"configs": faulty("slightly off", "slightly off", ""), "key": ["n"]}
    options["reference"] = lambda named: {"y": 2 * named["x"]}
    tunedb.autotune(**options, tolerance=0.02)(scale)[blocks(50)](*vectors(50), 50)
    assert not failures(db)
    tunedb.autotune(**options)(scale)[blocks(60)](*vectors(60), 60)
    assert failures(db) == {"slightly off": "wrong"}


def test_a_reference_that_names_no_argument_is_explained(tuning):
    with pytest.raises(tunedb.UsageError, match="must give a dict with some of: x, y"):
        tunedb.autotune(configs(16, 32), ["n"], reference=lambda named: named["x"])(scale)[(4,)](*vectors(50), 50)


@pytest.mark.parametrize(
    ("faults", "winner", "check"),
    [(("", "slightly off"), 16, "unchecked"), (("", "slightly off", "", "slightly off"), 64, "agreement")],
)
def test_with_no_majority_only_those_that_agree_with_the_default_compete(tuning, db, caplog, faults, winner, check):
    grid, do_bench = preferring(lambda meta: -meta["BLOCK"] - 100 * bool(meta["FAULT"]))
    kernel, (x, y) = tunedb.autotune(faulty(*faults), ["n"], do_bench=do_bench)(scale), vectors(50)
    kernel[grid](x, y, 50)
    assert torch.equal(y, 2 * x)
    assert "none has a majority" in caplog.text
    assert (failures(db), listed(db)["check"]) == ({"slightly off": "wrong"}, check)
    assert kernel.best_config.kwargs["BLOCK"] == winner


def test_a_tie_that_an_earlier_release_let_all_win_serves_the_default(tuning, db):
    grid, do_bench = preferring()
    options = {"configs": configs(16, 32), "key": ["n"], "do_bench": do_bench}
    tunedb.autotune(**options)(scale)[grid](*vectors(50), 50)
    assert listed(db)["config"]["BLOCK"] == 32
    query(db, "UPDATE measurements SET reason = 'unchecked: y gets different results from the configs'")
    tunedb.configure(on_miss="nearest")
    for n in (50, 70):
        (kernel := tunedb.autotune(**options)(scale))[grid](*vectors(n), n)
        assert kernel.best_config.kwargs["BLOCK"] == 16


def test_a_result_that_no_launch_repeats_does_not_fail_every_config(tuning, db, caplog):
    kernel = tunedb.autotune(configs(16, 32, pre_hook=lambda named: named["y"].normal_(0, 99)), ["n"])(accumulate)
    kernel[blocks(50)](*vectors(50), 50)
    assert "y differs from launch to launch" in caplog.text
    assert not failures(db)


def test_a_call_that_is_itself_wrong_stores_no_failure(tuning, db):
    with pytest.raises(TypeError):
        tunedb.autotune(configs(16, 32), ["n"])(scale)[(1,)](vectors(8)[0], n=8)
    assert not query(db, "SELECT * FROM measurements")


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [((16, 32), {}, "agreement"), ((16, 32), {"reference": lambda n: {"y": 2 * n["x"]}}, "reference")],
)
def test_the_kind_of_check_is_stored_and_survives_an_export(tuning, db, tmp_path, caplog, sizes, options, expected):
    tunedb.autotune(configs(*sizes), ["n"], **options)(scale)[blocks(50)](*vectors(50), 50)
    cli("export", tmp_path / "rows.jsonl", "--db", db)
    cli("import", tmp_path / "rows.jsonl", "--db", copy := tmp_path / "copy.db")
    assert (listed(copy)["check"], listed(copy)["doubts"]) == (expected, None)
    for n in (50, 70):
        assert cli_json("explain", "scale", "--shape", f"n={n},dtype=float32", "--db", copy, *GPU)["check"] == expected
    assert "would decide" not in caplog.text


def test_a_config_that_nothing_was_compared_with_is_unchecked(tuning, db):
    pruning = {"early_config_prune": lambda listed, *_, **__: listed[:1]}
    tunedb.autotune(configs(16, 32), ["n"], pruning)(scale)[blocks(50)](*vectors(50), 50)
    assert (listed(db)["check"], listed(db)["doubts"]) == ("unchecked", "no other config ran")


@pytest.mark.parametrize("faults", [("half", ""), ("", "half"), ("half", "half", "")])
@pytest.mark.parametrize("start", ["zeros", "noise", "the result", "integers"])
def test_a_dropped_tail_is_rejected_even_in_the_majority(tuning, db, faults, start):
    x, y = vectors(128)
    y = {"zeros": y, "noise": torch.randn_like(y), "the result": 2 * x, "integers": y.int()}[start]
    tunedb.autotune(faulty(*faults), ["n"])(scale)[blocks(128)](x, y, 128)
    assert (failures(db), y.tolist()) == ({"half": "wrong"}, (2 * x).tolist())


def sum_of_48(sizes):
    x, weights, y = (torch.ones(n, device=DEVICE) for n in (48, 48, 1))
    tunedb.autotune(configs(*sizes), ["n"])(weighted_sum)[(1,)](x, weights, y, 48)


@pytest.mark.parametrize("sizes", [(32, 64, 128, 16), (16, 32, 64), (64, 16)])
def test_a_config_that_reads_outside_its_arguments_is_rejected_even_in_the_majority(tuning, db, sizes):
    sum_of_48(sizes)
    reasons = [row["reason"] for row in query(db, "SELECT reason FROM timings WHERE failure NOT NULL")]
    assert reasons == ["y: it reads outside its arguments, and gives NaN if that memory holds any"] * (len(sizes) - 1)
    assert (listed(db)["config"]["BLOCK"], listed(db)["check"]) == (16, "agreement")


def test_configs_that_all_read_outside_their_arguments_are_unchecked(tuning, db, caplog):
    sum_of_48((32, 64))
    assert "is unchecked: for y, each config that passed reads outside its arguments" in caplog.text
    assert not failures(db)


def test_a_nan_among_the_inputs_is_no_read_outside_them(tuning, db):
    x, y = vectors(64)
    x[5] = torch.nan
    tunedb.autotune(configs(16, 32), ["n"])(scale)[blocks(64)](x, y, 64)
    assert (failures(db), listed(db)["check"], listed(db)["doubts"]) == ({}, "agreement", None)


def test_a_reference_finds_a_dropped_tail_in_an_output_that_holds_the_result(tuning, db):
    x = vectors(128)[0]
    kernel = tunedb.autotune(faulty("half", ""), ["n"], reference=lambda named: {"y": 2 * named["x"]})(scale)
    kernel[blocks(128)](x, 2 * x, 128)
    assert failures(db) == {"half": "wrong"}


def test_a_config_that_writes_nothing_is_rejected(tuning, db):
    grid = lambda meta: (0 if meta["BLOCK"] == 16 else 2,)  # noqa: E731
    (kernel := tunedb.autotune(configs(16, 32), ["n"])(scale))[grid](*vectors(64), 64)
    assert (failures(db), kernel.best_config.kwargs) == ({None: "wrong"}, {"BLOCK": 32})


def test_zeros_that_a_config_skips_are_no_evidence_against_it_but_keep_it_from_winning(tuning, db):
    x, y = vectors(128)
    x[64:] = 0
    grid, do_bench = preferring()
    kernel = tunedb.autotune(faulty("", "half"), ["n"], do_bench=do_bench)(scale)
    kernel[grid](x, y, 128)
    assert not failures(db)
    assert kernel.best_config.kwargs["FAULT"] == listed(db)["config"]["FAULT"] == ""
    assert "y, so it must start as zeros" in listed(db)["doubts"]


def test_partial_sums_that_are_all_zero_are_no_dropped_tail(tuning, db):
    x, y, sums = torch.tensor([1.0, -1.0] * 32, device=DEVICE), vectors(64)[1], torch.ones(4, device=DEVICE)
    tunedb.autotune(faulty("", "", ""), ["n"])(scaled_and_summed)[blocks(64)](x, y, sums, 64)
    assert (failures(db), listed(db)["check"]) == ({}, "agreement")


def test_a_tail_that_is_left_out_of_a_sum_splits_the_vote(tuning, db, caplog):
    listing = [
        triton.Config({"BLOCK": block, "FAULT": fault}) for block, fault in ((64, "half"), (128, "half"), (256, ""))
    ]
    tunedb.autotune(listing, ["n"])(summed)[(1,)](vectors(64)[0], torch.zeros(1, device=DEVICE), 64)
    assert "the vote on y was split, 2 to 1" in caplog.text
    assert "split" in listed(db)["doubts"]


@pytest.mark.parametrize("hook", [None, lambda named: named["sums"].zero_()])
@pytest.mark.parametrize("fill", [0.0, 5.0])
def test_partial_sums_all_compete_while_the_other_output_is_still_checked(tuning, db, hook, fill):
    listing = [*configs(16, 32, 64, pre_hook=hook), triton.Config({"BLOCK": 16, "FAULT": "slightly off"})]
    (grid, do_bench), (x, y) = preferring(), vectors(128)
    kernel = tunedb.autotune(listing, ["n"], do_bench=do_bench)(scaled_and_summed)
    kernel[grid](x, y, sums := torch.full((8,), fill, device=DEVICE), 128)
    assert (failures(db), kernel.best_config, sums[:2].sum()) == ({"slightly off": "wrong"}, listing[2], x.sum())
    assert (listed(db)["check"], listed(db)["doubts"]) == (
        "agreement",
        "sums is not compared, since its layout follows the config; the vote on y was split, 3 to 1",
    )


def test_partial_sums_alone_are_unchecked_and_a_resumed_final_keeps_them(tuning, db):
    def tuned():
        tunedb.autotune(configs(16, 32, 64), ["n"])(summed)[blocks(128)](vectors(128)[0], vectors(8)[1], 128)
        return failures(db), listed(db)["check"]

    assert tuned() == ({}, "unchecked")
    query(db, "DELETE FROM tunings")
    tunedb.configure()
    tunedb.runtime.serving._tried_tuning.clear()
    assert tuned() == ({}, "unchecked")


def test_where_no_output_can_be_compared_the_default_serves(tuning, db):
    grid, do_bench = preferring()
    kernel = tunedb.autotune(configs(16, 32, 64), ["n"], do_bench=do_bench)(summed)
    kernel[grid](vectors(128)[0], vectors(8)[1], 128)
    assert kernel.best_config.kwargs["BLOCK"] == listed(db)["config"]["BLOCK"] == 16


@triton.jit
def scaled_and_half_summed(x, y, sums, n, BLOCK: tl.constexpr):
    scale(x, y, n, 2.0, BLOCK, "")
    summed(x, sums, n, BLOCK, "half" if BLOCK == 64 else "")


def test_partial_sums_with_another_total_than_the_defaults_do_not_win(tuning):
    (grid, do_bench), (x, y) = preferring(), vectors(128)
    kernel = tunedb.autotune(configs(16, 32, 64), ["n"], do_bench=do_bench)(scaled_and_half_summed)
    kernel[grid](x, y, sums := vectors(8)[1], 128)
    assert (kernel.best_config.kwargs["BLOCK"], sums.sum()) == (32, x.sum())


@triton.jit
def normalised(x, y, n, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    values = tl.load(x + places, places < n, 0.0)
    tl.store(y + places, values / tl.sum(values), places < n)


def test_a_dropped_tail_that_changes_the_rest_is_no_other_layout(tuning, db):
    x, y = vectors(50)
    tunedb.autotune(configs(16, 32, 64), ["n"])(normalised)[(1,)](x, y, 50)
    torch.testing.assert_close(y, x / x.sum())
    assert len(query(db, "SELECT * FROM timings WHERE failure = 'wrong'")) == 2


def test_atomics_in_float16_all_compete_but_a_dropped_row_does_not(tuning, db):
    x = torch.randn(512, 256, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.float16)
    listing = [triton.Config({"SHARES": n}) for n in (1, 16, 64, 512)] + [
        triton.Config({"SHARES": 8, "FAULT": "last row"})
    ]
    kernel = tunedb.autotune(listing, ["rows"])(column_sums)
    kernel[lambda meta: (meta["SHARES"],)](x, torch.zeros_like(x[0]), 512, 256)
    assert failures(db) == {"last row": "wrong"}
    assert query(db, "SELECT max(error) AS most FROM timings WHERE failure IS NULL")[0]["most"] > 4 * 2**-10


def test_noise_is_learnt_from_repeated_launches(tuning, db):
    generator = torch.Generator(DEVICE).manual_seed(0)
    shaken = configs(16, 32, 64, pre_hook=lambda named: named["y"].normal_(0, 0.3, generator=generator))
    biased = configs(128, pre_hook=lambda named: named["y"].fill_(30))
    tunedb.autotune(shaken + biased, ["n"])(accumulate)[blocks(100)](*vectors(100), 100)
    assert [row["config"] for row in query(db, "SELECT config FROM timings WHERE failure NOT NULL")] == [
        '{"BLOCK":128,"num_ctas":1,"num_stages":3,"num_warps":4}'
    ]
    assert listed(db)["check"] == "agreement"


@pytest.mark.parametrize("racy_first", [False, True])
def test_a_race_is_no_noise_where_the_other_configs_are_steady(tuning, db, racy_first):
    turns = itertools.count()
    racy = configs(128, pre_hook=lambda named: named["x"][:1].add_(next(turns)))
    listing = racy + configs(16, 32) if racy_first else configs(16, 32) + racy
    tunedb.autotune(listing, ["n"])(scale)[blocks(100)](*vectors(100), 100)
    assert [row["config"][:12] for row in query(db, "SELECT config FROM timings WHERE failure NOT NULL")] == [
        '{"BLOCK":128'
    ]


def table_of(*entries):
    return torch.tensor([e if isinstance(e, int) else e.data_ptr() for e in entries], device=DEVICE)


@triton.jit
def adds_through_pointers(table, BLOCK: tl.constexpr, FAULT: tl.constexpr = "", HOPS: tl.constexpr = 0):
    """The table holds two addresses and a length. Each hop leads to another table."""
    words = table.to(tl.pointer_type(tl.int64))
    for _ in tl.static_range(HOPS):
        words = tl.load(words).to(tl.pointer_type(tl.int64))
    x, y = tl.load(words).to(tl.pointer_type(tl.float32)), tl.load(words + 1).to(tl.pointer_type(tl.float32))
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < tl.load(words + 2) - (FAULT == "short")
    tl.store(y + places, tl.load(y + places, inside) + tl.load(x + places, inside), inside)


@pytest.mark.parametrize("form", ["flat", "nested", "bytes"])
def test_what_is_written_through_a_table_of_addresses_is_restored_and_compared(tuning, db, form):
    x, whole = vectors(64)[0], torch.full((80,), 5.0, device=DEVICE)
    inner = table_of(x, whole[8:], 64)
    table = {"flat": inner, "nested": table_of(inner), "bytes": inner.view(torch.uint8)}[form]
    kernel = tunedb.autotune(faulty("short", "", ""), [])(adds_through_pointers)
    kernel[blocks(64)](table, HOPS=int(form == "nested"))
    assert whole.tolist() == [5] * 8 + (x + 5).tolist() + [5] * 8
    assert (failures(db), listed(db)["check"]) == ({"short": "wrong"}, "agreement")


@pytest.mark.parametrize("patched", [False, True])
def test_a_kernel_that_writes_where_no_tensor_is_known_is_not_tuned(db, caplog, patched):
    tunedb.configure(db=db, on_miss=None if patched else "tune")
    x, y = vectors(64, fill=5.0)
    table, storage = table_of(x, y, 64), y.untyped_storage()
    del y
    with tunedb.patch_triton():
        decorator = triton.autotune if patched else tunedb.autotune
        kernel = decorator(configs(16, 32), [], do_bench=lambda call, quantiles: [call() or 1.0] * 3)
        kernel(adds_through_pointers)[blocks(64)](table)
    assert torch.equal(torch.empty_like(x).set_(storage), x + 5)
    assert "stays untuned" in caplog.text and "table[1] points into no tensor" in caplog.text
    assert not query(db, "SELECT * FROM measurements")


@triton.jit
def adds_at_address(x, address, n, BLOCK: tl.constexpr):
    accumulate(x, address.to(tl.pointer_type(tl.float32)), n, BLOCK)


def test_a_kernel_that_is_given_an_address_as_a_number_is_not_tuned(tuning, caplog):
    x = vectors(64)[0]
    y = torch.empty(2**26, device=DEVICE)[:64].fill_(5)  # off the heap, whose addresses Triton may take for int32
    tunedb.autotune(configs(16, 32), ["n"])(adds_at_address)[blocks(64)](x, y.data_ptr(), 64)
    assert torch.equal(y, x + 5)
    assert "its argument 'address' is a bare address" in caplog.text


def test_large_integers_that_are_no_addresses_are_data(tuning, db):
    x, y = torch.arange(64, device=DEVICE) + (1 << 44), torch.zeros(64, dtype=torch.int64, device=DEVICE)
    tunedb.autotune(configs(16, 32), ["n"])(scale)[blocks(64)](x, y, 64, 2)
    assert torch.equal(y, 2 * x)
    assert listed(db)["check"] == "agreement"


def test_configs_that_each_fail_in_their_own_way_are_all_listed_and_stored(tuning, db, caplog):
    def raising(text):
        def hook(named):
            if named["y"] is not y:
                raise ValueError(text)

        return hook

    x, y = vectors(50)
    listing = configs(16, pre_hook=raising("too small")) + configs(32, pre_hook=raising("too large"))
    tunedb.autotune(listing, ["n"])(scale)[blocks(50)](x, y, 50)
    assert "too small" in caplog.text and "too large" in caplog.text
    assert {row["reason"] for row in query(db, "SELECT * FROM timings")} == {
        "ValueError: too small",
        "ValueError: too large",
    }


@pytest.mark.parametrize(
    ("overrule", "rejected", "check"),
    [
        ({"tolerance": 0.02}, {"half": "wrong"}, "agreement"),
        ({"ignore": ["y"]}, {}, "unchecked"),
        (False, {}, "unchecked"),
    ],
)
def test_a_librarys_user_can_overrule_the_check(tuning, db, overrule, rejected, check):
    with tunedb.patch_triton(check={"scale": overrule}):
        kernel = triton.autotune(faulty("", "", "slightly off", "half"), ["n"])(scale)
    kernel[blocks(50)](*vectors(50), 50)
    assert (failures(db), listed(db)["check"]) == (rejected, check)
    assert "overruled" in query(db, "SELECT method FROM runs")[0]["method"]


def test_an_argument_to_ignore_must_exist(tuning, caplog):
    with tunedb.patch_triton(check={"scale": {"ignore": "z"}}):
        kernel = triton.autotune(configs(16, 32), ["n"])(scale)
    kernel[blocks(50)](*vectors(50), 50)
    assert "no z to ignore; its tensors are x, y" in caplog.text


@pytest.fixture
def few_rounds(monkeypatch):
    """As many as a kernel with its own `do_bench` gets on a GPU."""
    monkeypatch.setattr(rounds, "ROUNDS", rounds.LONG_ROUNDS)


@pytest.mark.parametrize("cheaper", [16, 32])
def test_two_configs_within_noise_give_one_winner_every_time(tmp_path, few_rounds, cheaper):
    rng, winners, seen = random.Random(cheaper), set(), {}

    def do_bench(call, quantiles):
        call()
        return [{64: 2, cheaper: 1}.get(seen["BLOCK"], 1.005) * rng.gauss(1, 0.02)] * 3

    for attempt in range(10):
        tunedb.configure(db=tmp_path / f"{attempt}.db", on_miss="tune")
        tunedb.runtime.serving._tried_tuning.clear()
        kernel = tunedb.autotune(configs(64, 16, 32), ["n"], do_bench=do_bench)(scale)
        kernel[lambda meta: seen.update(meta) or (1,)](*vectors(16), 16)
        winners.add(kernel.best_config.kwargs["BLOCK"])
    assert (winners, counts()) == ({16}, {"exact": 10, "benchmarks": 30})


@pytest.mark.parametrize("slower", [(1.16, 1.16, 3), (0.8, 1.1, 1.4)])
def test_disturbed_samples_do_not_tie_a_slower_config_with_the_fastest(tuning, few_rounds, slower):
    seen, samples = {}, {64: itertools.repeat(20), 16: itertools.cycle(slower), 32: itertools.repeat(1)}

    def do_bench(call, quantiles):
        call()
        return [next(samples[seen["BLOCK"]])] * 3

    kernel = tunedb.autotune(configs(64, 16, 32), ["n"], do_bench=do_bench)(scale)
    kernel[lambda meta: seen.update(meta) or (1,)](*vectors(16), 16)
    assert kernel.best_config.kwargs["BLOCK"] == 32
