"""The commands that read a database, and wrong calls of any."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import H100, TESTS, VENDOR, cli, cli_json, query, run, shape, store, tiled

from tunedb.core import registry

SHAPE = "M=32,N=64,K=64,dtype=bf16"


@pytest.fixture
def filled(db):
    store(
        db, shape(32), {VENDOR: 4, tiled(32): 2, tiled(16): 3, tiled(8): {"failure": "wrong", "reason": "too far off"}}
    )
    store(db, shape(512), {VENDOR: 8, tiled(32): 16, tiled(16): 20})
    return db


def test_list_has_one_object_for_each_tuned_problem(filled):
    store(filled, shape(512), {VENDOR: 7}, target=replace(H100, driver="590"))
    keys = ("op", "gpu", "shape", "backend", "config", "time_us", "gain")
    assert [[row[key] for key in keys] for row in cli_json("list", "--db", filled)] == [
        ["gemm", "H100 SXM", shape(32), "tiled", {"BLOCK": 32}, 2, 2],
        ["gemm", "H100 SXM", shape(512), "vendor", {}, 7, 1],
    ]
    assert "1.41x (geomean)" in cli("list", "--db", filled).stdout


def test_explain_shows_the_choice_its_runners_up_its_failures_and_its_provenance(filled):
    words = ["explain", "gemm", "--shape", SHAPE, "--gpu", "h100", "--db", filled]
    found = cli_json(*words)
    expected = {"op": "gemm", "gpu": "H100 SXM", "shape": shape(32), "backend": "tiled", "config": {"BLOCK": 32}}
    assert found.items() >= (expected | {"time_us": 2, "match": "exact", "stale": []}).items()
    assert [other["time_us"] for other in found["runners_up"][:2]] == [3, 4]
    text = cli(*words).stdout
    assert all(part in text for part in ("tiled BLOCK=32", "exact", "too far off", "driver 580.1.4", "made up"))


def test_explain_shows_the_neighbours_behind_an_interpolation(filled):
    words = "explain", "gemm", "--shape", SHAPE.replace("32", "128"), "--gpu", "H100", "--db", filled
    found = cli_json(*words)
    assert (found["backend"], found["match"], found["time_us"], found["gain"]) == ("vendor", "nearest", None, None)
    assert [(m["shape"]["M"], m["time_us"]) for m in found["measured"]] == [(32, 4), (512, 8)]
    assert found["runners_up"][0]["gain"]["low"] < 1 < found["runners_up"][0]["gain"]["high"]
    assert "The vendor is kept, since its best rival may lose" in cli(*words).stdout


def test_explain_gives_a_predicted_gain_and_its_range():
    words = "explain", "linear", "--shape", "M=8,N=3008,K=3008,dtype=bf16", "--gpu", "H100"
    gain = cli_json(*words)["gain"]
    assert 1 < gain["low"] < gain["expected"] < gain["high"] < 2
    assert f"predicted at {gain['expected']:.2f}x the vendor's speed" in cli(*words).stdout


def test_evaluate_compares_three_ways_and_names_the_gap(filled):
    [report] = cli_json("evaluate", "--db", filled)
    assert report["nearest_winner"] == pytest.approx({"geomean": 2, "p95": 2, "worst": 2})
    assert report["interpolated"] == report["default"] == pytest.approx({"geomean": 2**0.5, "p95": 2, "worst": 2})
    assert report["gain"] == {"geomean": 1, "worst": 1}
    assert report["tune_next"] == [shape(128)]
    assert "--shape M=128,N=64,K=64,dtype=bfloat16" in cli("evaluate", "--db", filled).stdout


def test_pin_and_ban_can_be_listed_and_removed(filled):
    where = ["gemm", "--shape", SHAPE, "--gpu", "H100", "--db", filled]

    def choice():
        found = cli_json("explain", *where)
        return found["backend"], found["config"], found["match"]

    cli("ban", *where)
    assert choice() == ("tiled", {"BLOCK": 16}, "exact")
    assert "BLOCK=32" in cli("ban", "--db", filled).stdout
    cli("pin", *where, "--backend", "tiled")
    cli("pin", *where, "--backend", "vendor")
    assert choice() == ("vendor", {}, "pinned")
    assert [pin["backend"] for pin in cli_json("pin", "--db", filled)] == ["vendor"]
    for kind in ("pin", "ban"):
        cli(kind, *where, "--remove")
    assert choice() == ("tiled", {"BLOCK": 32}, "exact")


def test_a_ban_in_the_users_database_overrides_the_shipped_seed():
    where = ["linear", "--shape", "M=16,N=4096,K=4096,dtype=bf16", "--gpu", "H100"]
    assert cli_json("explain", *where)["backend"] == "gluon_few_rows"
    cli("ban", "linear", "--backend", "gluon_few_rows")
    assert cli_json("explain", *where)["backend"] != "gluon_few_rows"


def test_the_database_commands_import_neither_torch_nor_triton(filled):
    program = """if True:
        import contextlib, sys, tunedb.cli
        where = ["gemm", "--shape", "M=9,N=64,K=64,dtype=bf16", "--gpu", "H100", "--db", sys.argv[1]]
        seed = ["explain", "linear", "--shape", "M=9,N=64,K=64,dtype=bf16"]
        others = ["evaluate", *where[-2:]], ["explain", *where], ["pin", *where]
        for sys.argv[1:] in (["--help"], ["list"], seed, *others):
            try:
                tunedb.cli.main()
            except SystemExit as stop:
                assert not stop.code
        assert not {"torch", "triton"} & sys.modules.keys()
    """
    assert "pinned gemm" in run("-c", program, filled, cold=True).stdout


def test_names_from_a_file_are_printed_as_text(filled):
    query(filled, "UPDATE candidates SET backend = '[red]x[/red]:smile:' || char(27) || '[2J' WHERE backend = 'tiled'")
    assert r"[red]x[/red]:smile:\x1b[2J" in cli("list", "--db", filled).stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            ["explain", "gem", "--shape", SHAPE],
            "unknown op 'gem'; the ops are: add_rms_norm, attention, decode_attention",
        ),
        (["tune", "linaer"], "unknown op 'linaer'"),
        (["list", "gem"], "unknown op 'gem'"),
        (["explain", "gemm", "--shape", "32x64x64"], "write NAME=VALUE pairs"),
        (["explain", "gemm", "--shape", "M=32,N=64"], "lacks K, dtype"),
        (["explain", "gemm", "--shape", SHAPE + ",M=1"], "M is given twice"),
        (["explain", "gemm", "--shape", SHAPE + ",Q=1"], "no size or trait 'Q'"),
        (["explain", "gemm", "--shape", SHAPE.replace("32", "-1")], "M=-1 is not a size"),
        (["explain", "gemm", "--shape", SHAPE.replace("32", "9" * 5000)], "is not a size"),
        (["explain", "gemm", "--shape", SHAPE, "--gpu", "Z9"], "no GPU is called 'Z9'; the databases hold: H100 SXM"),
        (["tune", "linear", "--shape", "M=1,N=8,K=8,dtype=int3"], "does not take dtype=int3"),
        (["tune", "--workload", "absent.jsonl"], "cannot read the workload absent.jsonl"),
        (["tune", "--timeout", "0"], "more than 0 seconds"),
        (["pin", "gemm", "--shape", SHAPE, "--backend", "tiled", "--config", "BLOCK=5"], "no legal candidate like"),
        (["ban", "gemm", "--backend", "tilde"], "no back end 'tilde'"),
        (["ban", "gemm", "--backend", "tiled", "--config", "BLOK=32"], "check the knobs' spelling"),
        (["ban", "gemm", "--remove"], "holds no such ban"),
    ],
)
def test_a_wrong_call_exits_with_2_names_the_cause_and_changes_nothing(filled, words, message):
    before = filled.read_bytes()
    done = cli(*words, "--db", filled, expect=2)
    assert (message in done.stderr, len(done.stderr.splitlines()), done.stdout) == (True, 1, "")
    assert filled.read_bytes() == before


@pytest.mark.parametrize("command", ["list", "tune", "doctor"])
def test_a_file_that_is_not_a_database_exits_with_1(db, command):
    db.write_text("my notes")
    done = cli(command, "--db", db, expect=1)
    assert f"{db} is not a tunedb database" in done.stdout + done.stderr
    assert db.read_text() == "my notes"


def test_doctor_finds_each_seed_small_and_with_its_ops():
    seeds, found = sorted((TESTS.parent / "seeds").glob("*.db")), {}
    for finding in cli_json("doctor"):
        path, is_a_database, _ = finding["detail"].partition(", format version")
        if is_a_database:
            ops = found[Path(path).name] = set()
        elif re.search("problems? on", finding["detail"]):
            ops.add(finding["subject"])
    assert seeds
    lacking = {seed.name: {*registry.announced()} - found[seed.name] for seed in seeds}
    borrowed = {"attention", "decode_attention", "varlen_attention", "rotary_paged", "top_k_top_p"}  # from the H100
    assert lacking == {"h100-sxm.db": {"draw"}, "h200.db": {"draw", *borrowed}}
    assert max(seed.stat().st_size for seed in seeds) < 10_000_000


def test_doctor_reports_rows_whose_kernel_was_edited(db):
    from tunedb_kernels.gemm.linear import op

    store(db, "M=1,N=8,K=8,dtype=bf16", {op.spec.defaults["cuda"]: 1}, spec=op.spec)
    assert "source of cublas" in cli("doctor", "--db", db).stdout
