"""`--widen` on whole programs: inside them, from a recording, within a budget, and served by a variable."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from helpers import cli, cli_json, query, run

import tunedb
from tunedb.workloads import replay_folder

pytestmark = [pytest.mark.gpu, pytest.mark.interpretable]

PROGRAM = """
import json, torch, triton, triton.language as tl
from plain_kernels import DEVICE
from widened_kernels import doubled, flagged, told

def check(kernel, grid, n, *more, **options):
    x, y = torch.arange(1.0, n + 1, device=DEVICE), torch.zeros(n, device=DEVICE)
    kernel[grid](x, y, n, *more, **options)
    assert torch.equal(y, 2 * x)

def local():
    @triton.jit
    def inner(x, y, n):
        tl.store(y + tl.arange(0, 16), 2 * tl.load(x + tl.arange(0, 16)))
    return inner

def no_sixteen(configs, named, **_):
    return [config for config in configs if config.num_warps != 16]

configs = [triton.Config({"BLOCK": 8, "WHOLE": True}), triton.Config({"BLOCK": 16, "WHOLE": False})]
listed = triton.autotune(configs, ["n"], {"early_config_prune": no_sixteen})(flagged)
"""
EVERY_KIND = """
check(doubled, (1,), 32, 0, BLOCK=32)
check(listed, lambda meta: (triton.cdiv(24, meta["BLOCK"]),), 24)
"""
HOT_AND_COLD = """
check(told, (1,), 16, BLOCK=16, num_warps=4)
for _ in range(40):
    check(doubled, (1,), 32, 0, BLOCK=32)
check(listed, lambda meta: (triton.cdiv(16, meta["BLOCK"]),), 16)
"""


def program(tmp_path, calls):
    (script := tmp_path / "program.py").write_text(PROGRAM + calls)
    return "--", sys.executable, script


def tried(db, kernel):
    rows = query(db, "SELECT config, failure FROM timings WHERE op GLOB ? AND sizes GLOB '*grid.x*'", f"{kernel}.*")
    return [(json.loads(row["config"]), row["failure"]) for row in rows]


def assert_widened(db):
    plain, listed = tried(db, "doubled"), tried(db, "flagged")
    assert {knob for config, _ in plain for knob in config} == {"num_warps", "num_stages", "maxnreg"}
    combined = {(config["BLOCK"], config["WHOLE"], bool(failure)) for config, failure in listed}
    assert (16, True, True) in combined and (8, False, False) in combined
    assert {config["num_warps"] for config, _ in listed} == {1, 2, 4, 8}


def test_a_recording_is_widened_to_the_problems_that_the_program_then_finds(tmp_path, db):
    command, folder = program(tmp_path, EVERY_KIND), tmp_path / "calls"
    cli("record", "--patch-triton", "--widen", "--replay", folder, *command)
    report = cli_json("tune", "--patch-triton", "--widen", "--replay", folder, "--db", db)
    assert_widened(db)
    again = json.loads(cli("tune", "--json", "--widen", "--db", db, *command).stdout)
    assert (report["problems"], again["problems"], again["timed"]) == (3, 3, 0)


@pytest.mark.release
def test_a_program_is_widened_where_it_runs(tmp_path, db):
    cli("tune", "--patch-triton", "--widen", "--db", db, *program(tmp_path, EVERY_KIND))
    assert_widened(db)


@pytest.mark.release
def test_a_recording_without_widen_gets_other_launch_options_and_is_verified(tmp_path, db):
    folder = tmp_path / "calls"
    cli("record", "--patch-triton", "--replay", folder, *program(tmp_path, EVERY_KIND))
    assert "recorded without --widen" in cli("tune", "--widen", "--replay", folder, "--db", db).stderr
    assert len(tried(db, "flagged")) > 5 and not tried(db, "doubled")
    cli("record", "--widen", "--replay", folder, *program(tmp_path, EVERY_KIND))
    cli("tune", "--replay", folder, "--db", db)
    assert [row["status"] for row in cli_json("verify", "--replay", folder, "--db", db)].count("illegal") == 0


@pytest.mark.release
def test_shards_share_out_a_widened_recording(tmp_path):
    folder = tmp_path / "calls"
    cli("record", "--widen", "--replay", folder, *program(tmp_path, EVERY_KIND))
    shards = [cli_json("tune", "--replay", folder, "--shard", f"{n}/3", "--db", tmp_path / f"{n}.db") for n in range(3)]
    assert sorted(result["op"].partition(".")[0] for shard in shards for result in shard["results"]) == [
        "doubled",
        "flagged",
        "flagged",
    ]


@pytest.mark.release
def test_a_budget_goes_to_the_kernel_in_which_the_program_spends_its_time(tmp_path, db):
    command = program(tmp_path, HOT_AND_COLD)
    cli("record", "--widen", "--replay", tmp_path / "calls", *command)
    assert [call.entry["launches"] for call in replay_folder.read(tmp_path / "calls")[1]] == [40, 1, 1, 1]
    report = json.loads(cli("tune", "--json", "--widen", "--budget", "0.001", "--db", db, *command).stdout)
    assert [(result["op"].partition(".")[0], result["shape"]["n"]) for result in report["results"]] == [("doubled", 32)]


@pytest.mark.release
def test_within_a_budget_a_kernel_that_cannot_be_replayed_is_tuned_in_the_program(tmp_path, db):
    command = program(tmp_path, "check(local(), (1,), 16)\ncheck(doubled, (1,), 32, 0, BLOCK=32)")
    report = json.loads(cli("tune", "--json", "--widen", "--budget", "5m", "--db", db, *command).stdout)
    assert sorted(result["op"].partition(".")[0] for result in report["results"]) == ["doubled", "inner"]


CRASHING = """
@triton.jit
def crashing(x, y, n, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    if WHOLE and BLOCK == 16:
        tl.store(y + (1 << 44), 0)
    flagged(x, y, n, BLOCK, WHOLE)

kernel = triton.autotune(configs, [])(crashing)
for n in (24, 40):
    check(kernel, lambda meta: (triton.cdiv(n, meta["BLOCK"]),), n)
"""


@pytest.mark.release
def test_a_combination_that_kills_the_program_costs_one_restart_for_all_sizes(tmp_path, db):
    done = cli("tune", "--widen", "--db", db, *program(tmp_path, CRASHING))
    assert done.stderr.count("again, to carry on") == 1
    assert [failure for _, failure in tried(db, "crashing") if failure] == ["crash"]


def test_widening_needs_a_program_or_a_recording():
    with pytest.raises(tunedb.UsageError, match="--widen is for a program or a replay folder"):
        tunedb.tune("linear", widen=True)


@pytest.mark.parametrize(("value", "is_patched"), [("1", True), ("0", False), ("", False)])
def test_the_variable_patches_triton_and_without_it_nothing_is_imported(tmp_path, value, is_patched):
    shutil.copy(Path(tunedb.__file__).with_name("startup") / "tunedb.pth", tmp_path)
    code = f"""
import site, sys
site.addsitedir({str(tmp_path)!r})
print("tunedb" in sys.modules, "triton" in sys.modules)
import triton
print(hasattr(triton.JITFunction.run, "__wrapped__"))"""
    printed = run("-c", code, env={"TUNEDB_PATCH_TRITON": value}).stdout.split()
    assert printed == [str(bool(value)), "False", str(is_patched)]
