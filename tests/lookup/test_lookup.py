"""The ladder, with no GPU and no op's code."""

import itertools
import lzma
import random
from dataclasses import replace
from math import ceil

import pytest
from helpers import GEMM, H100, TESTS, VENDOR, new_run, shape, store, tiled

from tunedb import Database, UsageError
from tunedb.core import hardware, registry
from tunedb.core.records import BackendSpec, Candidate
from tunedb.core.shapes import problem_of
from tunedb.lookup import buckets, overrides
from tunedb.lookup.catalog import Catalog
from tunedb.report.evaluation import evaluate
from tunedb_kernels.gemm.linear import op as linear

pytestmark = pytest.mark.sqlite

PCIE = replace(H100, gpu="H100 PCIe", sm_count=114)


def ask(db, where, target=H100):
    with Catalog(db) as database:
        offer = next(database.offers(problem_of(GEMM, where), target))
    return offer.candidate, offer.match, list(offer.stale)


def test_exact_then_bucket_then_nearest_then_default(db):
    store(db, shape(32), {VENDOR: 4, tiled(32): 2})
    choices = [Database(db).lookup("gemm", where, "H100") for where in (shape(32), shape(17), shape(16))]
    assert [(c.match, c.config, c.time_us, c.stale) for c in choices] == [
        ("exact", {"BLOCK": 32}, 2, []),
        ("bucket", {"BLOCK": 32}, None, []),
        ("nearest", {"BLOCK": 32}, None, []),
    ]


@pytest.mark.parametrize("other", [{"dtype": "float16"}, {"bias": True}])
def test_traits_that_are_not_declared_alike_never_cross(db, other):
    store(db, shape(32), {VENDOR: 4, tiled(32): 2})
    assert ask(db, shape(32, **other)) == (VENDOR, "default", [])


@pytest.mark.parametrize(
    ("challenger", "wins"),
    [
        ({"time_us": 99.5}, False),  # under 1%
        ({"time_us": 95, "spread_us": 12}, False),  # under the noise
        ({"time_us": 95, "spread_us": 1}, True),
        ({"time_us": 95, "launch_us": 250}, True),  # host time never outweighs a real gain
        ({"time_us": 99.5, "launch_us": 5}, False),  # both launches hide behind the kernel
    ],
)
def test_the_default_stays_unless_it_is_beaten_beyond_noise(db, challenger, wins):
    store(db, shape(32), {VENDOR: {"time_us": 100, "spread_us": 1, "launch_us": 15}, tiled(32): challenger})
    assert ask(db, shape(32))[0] == (tiled(32) if wins else VENDOR)


def test_within_noise_a_launch_that_outlasts_the_kernel_decides(db):
    store(db, shape(32), {VENDOR: {"time_us": 4, "launch_us": 15}, tiled(32): {"time_us": 4.02, "launch_us": 6}})
    assert ask(db, shape(32))[0] == tiled(32)


def test_a_cheaper_launch_does_not_win_from_behind_a_noisy_default(db):
    noisy = {"time_us": 11.3, "spread_us": 3, "launch_us": 18}
    store(db, shape(32), {VENDOR: noisy, tiled(32): {"time_us": 12.1, "launch_us": 8}})
    assert ask(db, shape(32))[0] == VENDOR


def test_a_lucky_screen_a_failure_and_an_impossible_time_never_win(db):
    losers = {
        tiled(256): {"time_us": 1, "stage": "screen"},
        tiled(2): {"time_us": 1, "failure": "unstable"},
        tiled(3): -1,
        tiled(4): float("nan"),
    }
    store(db, shape(32), losers | {tiled(32): 2})
    assert ask(db, shape(32))[0] == ask(db, shape(128))[0] == tiled(32)


def test_the_last_final_decides_even_if_an_older_one_was_faster(db):
    store(db, shape(32), {tiled(16): 1, tiled(32): 2})
    store(db, shape(32), {tiled(16): 9, tiled(32): 8})
    assert ask(db, shape(32))[0] == tiled(32)


def test_a_candidate_that_is_nearly_best_all_around_beats_the_nearest_winner(db):
    store(db, shape(64, n=1024), {tiled(1): 10, tiled(2): 10.2, tiled(4): 20})
    store(db, shape(64, n=2048), {tiled(1): 40, tiled(2): 20.4, tiled(4): 20})
    assert ask(db, shape(64, n=1408)) == (tiled(2), "nearest", [])


def test_interpolation_allows_for_padding(db):
    spec = replace(GEMM, sizes=GEMM.sizes | {"M": "exact"})
    for m in (256, 768):
        store(db, shape(m), {tiled(256): 10, tiled(32): 10.3}, spec=spec, target=replace(H100, sm_count=1))
    blocks = [Database(db).lookup("gemm", shape(m), "H100").config["BLOCK"] for m in (512, 544)]
    assert blocks == [256, 32]


def test_a_candidate_that_was_wrong_next_door_is_not_interpolated(db):
    store(db, shape(16), {tiled(1): 1, tiled(2): 2})
    store(db, shape(256), {tiled(1): {"failure": "wrong"}, tiled(2): 2})
    assert ask(db, shape(32))[0] == tiled(2)


@pytest.mark.parametrize(
    ("names", "model"),
    [
        (["NVIDIA H100 80GB HBM3", "NVIDIA_H100_80GB_HBM3", "NVIDIA H100-SXM5-80GB", "h100 sxm"], "H100 SXM"),
        (["NVIDIA H100 PCIe", "NVIDIA H100-PCIE-80GB"], "H100 PCIe"),
        (["NVIDIA H200", "NVIDIA H200 141GB HBM3e"], "H200"),
        (["NVIDIA A100-PCIE-80GB", "NVIDIA A100 80GB PCIe"], "A100 PCIe 80GB"),
        (["NVIDIA H100 80GB HBM3 MIG 1g.10gb"], "H100 80GB HBM3 MIG 1g.10gb"),
    ],
)
def test_one_model_has_one_name(names, model):
    assert {hardware.canonical(name) for name in [*names, model]} == {model}


def test_names_of_one_model_share_rows_and_a_sibling_only_lends_them(db):
    store(db, shape(32), {tiled(32): 2})
    database = Catalog(db)
    for name in ("NVIDIA H100 80GB HBM3", "NVIDIA H100-SXM5-80GB"):
        assert database.lookup("gemm", shape(32), name).stale == []
    lent = database.lookup("gemm", shape(32), "NVIDIA H100 PCIe")
    assert (lent.config, lent.stale, lent.time_us) == ({"BLOCK": 32}, ["gpu"], None)
    assert database.lookup("gemm", shape(32), "A100").match == "default"


def test_a_gpus_own_rows_beat_lent_ones_and_an_ambiguous_name_lists_the_models(db):
    store(db, shape(20), {tiled(16): 3}, target=PCIE)
    store(db, shape(32), {tiled(32): 2})
    assert ask(db, shape(32), PCIE) == (tiled(16), "bucket", [])
    with pytest.raises(UsageError, match="ambiguous; name one of: H100 PCIe, H100 SXM"):
        Database(db).lookup("gemm", shape(32), "H100")


def test_a_gpu_with_less_shared_memory_gets_a_config_that_fits(db):
    store(
        db,
        shape(32),
        {tiled(256): {"time_us": 1, "shared_bytes": 200_000}, tiled(64): {"time_us": 2, "shared_bytes": 99_000}},
    )
    small = replace(H100, gpu="Smaller", shared_memory=101_376)
    assert ask(db, shape(32), small)[0] == ask(db, shape(500), small)[0] == tiled(64)


@pytest.mark.parametrize("arch", ["sm_89", "sm_90"])
def test_the_h100_seed_never_gives_a_small_gpu_a_config_that_overflows(arch):
    small, database = replace(H100, gpu="Smaller", arch=arch, shared_memory=101_376), Catalog()
    for m in (1, 16, 50, 200):
        offer = next(database.offers(problem_of(linear.spec, f"M={m},N=4096,K=4096,dtype=bf16"), small))
        config = offer.candidate.config
        assert (
            "num_stages" not in config  # cuBLAS, or the kernel that stages nothing
            or (config["BLOCK_M"] + config["BLOCK_N"]) * config["BLOCK_K"] * config["num_stages"] * 2 <= 101_376
        )
        assert ("gpu" in offer.stale) == (arch == "sm_90")


def test_a_newer_stack_uses_the_closest_rows_and_labels_them(db):
    store(db, shape(32), {tiled(32): 2}, target=replace(H100, triton="3.8.0"))
    store(db, shape(32), {tiled(16): 1})
    newer = replace(H100, triton="3.9.0", driver="590.1")
    assert ask(db, shape(32), newer) == (tiled(32), "exact", ["driver", "triton"])
    assert ask(db, shape(32)) == (tiled(16), "exact", [])


def test_fresh_rows_in_a_weaker_layer_beat_stale_ones_in_a_stronger(db, tmp_path):
    store(db, shape(32), {tiled(32): 2}, target=replace(H100, driver="570.0"))
    store(tmp_path / "weaker.db", shape(32), {tiled(16): 2})
    assert ask([db, tmp_path / "weaker.db"], shape(32)) == (tiled(16), "exact", [])


def test_a_ban_falls_to_the_next_best_on_every_rung_and_a_pin_outranks_all(db):
    store(db, shape(32), {tiled(32): 1, tiled(16): 2, VENDOR: 3})
    overrides.ban("gemm", backend="tiled", config="BLOCK=32", db=db)
    assert [ask(db, shape(m))[0] for m in (32, 17, 16)] == [tiled(16)] * 3
    overrides.pin("gemm", shape(32), "vendor", gpu="H100", db=db)
    assert ask(db, shape(32))[:2] == (VENDOR, "pinned")
    assert ask(db, shape(32), PCIE)[:2] == (tiled(16), "exact")
    for backend in ("tiled", "vendor"):
        overrides.ban("gemm", backend=backend, db=db)
    assert ask(db, shape(32))[:2] == (VENDOR, "default")


@pytest.mark.parametrize("rule", ["exact", "pow2", [1, 16, 48, 100]])
def test_buckets_partition_the_sizes(rule):
    for size in range(1, 300):
        span = buckets.span(rule, size)
        assert size in span
        assert {buckets.top(rule, other) for other in span} == {span[-1]}
        assert span[0] == 1 or buckets.top(rule, span[0] - 1) == span[0] - 1


@pytest.mark.parametrize("seed", range(5))
def test_a_choice_does_not_depend_on_row_order(tmp_path, seed):
    rng = random.Random(seed)
    tunings = [
        (
            shape(rng.choice([1, 8, 20, 32, 100]), n=rng.choice([64, 256])),
            [(candidate, rng.choice([1, 1, 1.005, 2])) for candidate in [VENDOR, *map(tiled, (8, 16, 32))]],
            rng.choice([H100, PCIE, replace(H100, driver="1"), replace(H100, triton="3.7.0")]),
            new_run(),
        )
        for _ in range(20)
    ]
    answers = []
    for copy in range(3):
        path = tmp_path / f"{copy}.db"
        for where, times, target, run in rng.sample(tunings, len(tunings)):
            store(path, where, dict(rng.sample(times, len(times))), target=target, run=run)
        shapes = [shape(m, n=n) for m in (1, 3, 20, 24, 64, 900) for n in (64, 128)]
        answers.append([ask(path, where, target) for where in shapes for target in (H100, PCIE)])
    assert answers[0] == answers[1] == answers[2]


def test_a_choice_from_the_seed_is_always_legal():
    rng, database = random.Random(0), Catalog()
    for _ in range(400):
        sizes = {name: ceil(2 ** rng.uniform(0, rng.choice([8, 17, 33]))) for name in "MNK"}
        problem = problem_of(linear.spec, sizes | {"dtype": rng.choice(["bf16", "bf16", "fp16", "fp32"])})
        target = replace(rng.choice(hardware.KNOWN), shared_memory=rng.choice([49_152, 101_376, 232_448]))
        assert next(database.offers(problem, target)).candidate in linear.candidates(problem, target)


def test_where_waves_rule_the_time_interpolation_learns_to_weigh_them_more(db, tmp_path):
    """Made-up times of an op that is limited by arithmetic, unlike the small products in the seed."""
    spec = replace(GEMM, backends={"tiled": BackendSpec(tiles={"M": "A", "N": "B"})})

    def tune(path, m, n):
        times = {}
        for a, b in itertools.product((32, 64, 128, 256), repeat=2):
            waves = ceil(m / a) * ceil(n / b) / 132
            times[Candidate.of("tiled", {"A": a, "B": b})] = (ceil(waves) + max(waves, 1)) * (a * b + 30 * (a + b))
        store(path, shape(m, n), times, spec=spec)

    rng = random.Random(0)
    for m, n in itertools.product((64, 128, 256, 512, 1024, 2048), (1024, 2048, 4096, 8192, 16384)):
        tune(db, m, n)
    for _ in range(40):
        tune(tmp_path / "between.db", 2 ** rng.randint(6, 11), 64 * round(16 * 16 ** rng.random()))
    [report] = evaluate(Catalog(db), truth=Catalog(tmp_path / "between.db"))
    assert report["interpolated"]["geomean"] < 1.015 < report["nearest_winner"]["geomean"]


def sweep(name, folder):
    (folder / name).write_bytes(lzma.decompress((TESTS.parent / f"tools/sweeps/{name}.db.xz").read_bytes()))
    return Catalog(folder / name)


def test_a_grid_of_linear_predicts_the_shapes_between_its_points(tmp_path):
    [report] = evaluate(sweep("h100-grid", tmp_path), truth=sweep("h100-between", tmp_path))
    assert report["problems"] == 120
    assert round(report["interpolated"]["geomean"], 3) <= 1.025 < report["nearest_winner"]["geomean"]
    assert report["gain"]["worst"] >= 0.96


@pytest.mark.parametrize(("seed", "truth"), [("h100-sxm", "h100-fresh"), ("h200", "h200-fresh")])
def test_a_seed_gains_on_shapes_that_it_lacks_and_hardly_ever_loses(tmp_path, seed, truth):
    [report] = evaluate(Catalog(TESTS.parent / f"seeds/{seed}.db"), truth=sweep(truth, tmp_path))
    assert report["problems"] == 50
    assert report["interpolated"]["geomean"] <= 1.025
    assert report["gain"]["geomean"] >= 1.06
    assert report["gain"]["worst"] >= 0.96


@pytest.mark.parametrize(
    ("times", "m", "winner"),
    [
        ([8, 8, 8, 8], 64, tiled(16)),
        ([9.9, 9.9, 9.9, 9.9], 64, VENDOR),  # too small a gain
        ([6, 12, 7, 11], 64, VENDOR),  # too uneven
        ([8, 8, 8, 8], 1 << 20, VENDOR),  # too far away
    ],
)
def test_the_vendor_is_left_only_for_a_gain_that_is_likely(db, times, m, winner):
    for tuned, time in zip((16, 32, 128, 256), times, strict=True):
        store(db, shape(tuned), {tiled(16): time, VENDOR: 10})
    assert ask(db, shape(m)) == (winner, "nearest", [])


def test_a_candidate_that_was_far_behind_the_vendor_next_door_does_not_lead_it(db):
    for tuned, time in ((8, 3), (16, 3), (32, 20), (128, 20)):
        store(db, shape(tuned), {tiled(16): time, tiled(32): 4 if time == 20 else 9, VENDOR: 10})
    problem = problem_of(GEMM, shape(64))
    offers = [offer.candidate for offer in Catalog(db).ladder(problem, H100).offers(problem)]
    assert offers.index(VENDOR) < offers.index(tiled(16))


def test_a_loss_a_little_further_off_widens_the_range_of_a_gain(tmp_path):
    problem, gains = problem_of(GEMM, shape(64)), []
    for time in (7.5, 14):
        for tuned in (16, 32, 128, 1024):
            store(db := tmp_path / f"{time}.db", shape(tuned), {tiled(16): time if tuned > 128 else 7.5, VENDOR: 10})
        gains.append(next(offer.gain for offer in Catalog(db).offers(problem, H100) if offer.gain))
    steady, doubted = gains
    assert doubted.low < steady.low < steady.expected < steady.high < doubted.high


def test_a_vendor_that_is_many_times_slower_nearby_is_no_refuge_far_away(db):
    for tuned, time in ((16, 300), (32, 250)):
        store(db, shape(tuned), {tiled(16): 10, VENDOR: time})
    assert ask(db, shape(1024))[0] == tiled(16)


def test_a_ban_of_the_vendor_gives_way_to_an_unsure_candidate(db):
    store(db, shape(16), {tiled(16): 11, VENDOR: 10})
    overrides.ban("gemm", backend="vendor", db=db)
    assert ask(db, shape(64))[0] == tiled(16)


def test_the_vendors_faster_back_end_is_the_one_to_beat(db):
    spec, fused = replace(GEMM, backends={**GEMM.backends, "fused": BackendSpec(vendor=True)}), Candidate("fused")
    for m in (16, 32, 128):
        store(db, shape(m), {VENDOR: 20, tiled(16): 11, fused: 10}, spec=spec)
    assert ask(db, shape(64))[0] == fused


def test_aligned_problems_say_nothing_of_an_odd_size(db):
    spec = replace(GEMM, backends={**GEMM.backends, "tiled": BackendSpec(tiles={"M": "BLOCK"}, steps={"K": "STEP"})})
    for k in (992, 1008, 1024):
        store(db, shape(16, k=k), {tiled(16): 1, VENDOR: 10}, spec=spec)
    assert [ask(db, shape(16, k=k))[:2] for k in (1040, 1001)] == [(tiled(16), "nearest"), (VENDOR, "default")]


@pytest.mark.parametrize(("k", "winner"), [(4104, VENDOR), (4992, tiled(16))])
def test_a_size_that_is_a_multiple_of_8_but_not_of_16_follows_its_like(db, k, winner):
    store(db, shape(16, k=4096), {tiled(16): 10.0, VENDOR: 14.0})
    store(db, shape(16, k=5000), {tiled(16): 13.0, VENDOR: 10.0})
    assert ask(db, shape(16, k=k))[0] == winner


def test_a_far_neighbours_winner_that_no_near_one_timed_is_less_sure(db):
    busy = replace(H100, sm_count=1)  # so that smaller tiles do not gain by filling idle SMs
    store(db, shape(16), {tiled(16): 10.0, tiled(8): 11.0, VENDOR: 20.0}, target=busy)
    store(db, shape(64), {tiled(16): 10.5, tiled(8): 10.0, VENDOR: 20.0}, target=busy)
    store(db, shape(128), {tiled(4): 10.0, tiled(16): 10.5, VENDOR: 20.0}, target=busy)
    problem = problem_of(GEMM, shape(32))
    gains = {offer.candidate: offer.gain for offer in Catalog(db).ladder(problem, busy).offers(problem)}
    assert gains[tiled(4)].high / gains[tiled(4)].low > gains[tiled(16)].high / gains[tiled(16)].low


def test_short_searches_do_not_crowd_out_a_full_one(db):
    for k in range(1024, 1120, 16):
        store(db, shape(16, k=k), {tiled(8): 10.0, VENDOR: 20.0}, exhaustive=False)
    store(db, shape(16, k=896), {tiled(16): 10.0, tiled(8): {"failure": "wrong"}, VENDOR: 20.0})
    assert ask(db, shape(16, k=1008))[0] == tiled(16)


@pytest.mark.parametrize("name", ["h100-column-sum", "h100-logsumexp", "h200-transpose"])
def test_other_ops_are_predicted_from_their_rows_alone(tmp_path, name):
    [report] = evaluate(sweep(name, tmp_path))
    assert report["interpolated"]["geomean"] <= 1.02
    assert report["interpolated"]["p95"] <= 1.10


def test_interpolation_gives_an_odd_k_no_tile_that_spills_its_registers():
    database = Catalog()
    for m in (128, 200, 512, 2048):
        config = database.lookup("linear", f"M={m},N=4096,K=1003,dtype=bf16", gpu="H100").config
        assert not config or config["BLOCK_M"] * config["BLOCK_N"] <= 64 * 32 * config["num_warps"]


def test_the_designs_example_is_served_by_the_shipped_seed():
    choice = Database().lookup("linear", {"M": 24, "N": 4096, "K": 4096, "dtype": "bfloat16"}, gpu="H100")
    assert choice.match == "bucket"
    assert Candidate.of(choice.backend, choice.config) in linear.backends["triton_split_k"].configs


@pytest.mark.parametrize(("m", "n"), [(4, 768), (21, 2688)])
@pytest.mark.parametrize(("k", "weights"), [(128, "int4_g128"), (256, "int4_g128"), (384, "int4_g128"), (296, "fp8")])
def test_where_the_shortlist_is_illegal_a_candidate_far_behind_the_default_does_not_serve(m, n, k, weights):
    registry.load("quant_linear")
    shape = {"M": m, "N": n, "K": k, "dtype": "bfloat16", "weights": weights}
    choice = Catalog(TESTS.parent / "seeds/h100-sxm.db").lookup("quant_linear", shape, "H100")
    assert (choice.backend.startswith("triton"), choice.config.get("SPLIT_K", 1)) == (True, 1)
