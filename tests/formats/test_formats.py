"""Reading other tools' files and people's tables, and writing theirs back."""

import gzip
import json

import pytest
from helpers import TESTS, cli, cli_json, query, run

from tunedb import Database, UsageError
from tunedb.core import hardware
from tunedb.formats import input_file
from tunedb.formats.foreign import Hints
from tunedb.lookup.catalog import Catalog
from tunedb.report.results import listing
from tunedb.sharing.exporting import digest_of, export
from tunedb.sharing.importing import import_files

pytestmark = pytest.mark.sqlite

TABLE = """M,K,backend,BLOCK_M,SPLIT_K,num_warps,us
16,4096,cublas,,,,15.5
16,4096,triton,16,4,4,13.25
1024,4096,cublas,,,,1150.5
1024,4096,triton,128,,8,1210.75
"""
GEMM = {"op": "gemm", "sizes": ["M", "K"], "gpu": "NVIDIA H100 80GB HBM3"}
WINNERS = [
    ({"M": 16, "K": 4096}, "triton", {"BLOCK_M": 16, "SPLIT_K": 4, "num_warps": 4}, 13.25),
    ({"M": 1024, "K": 4096}, "cublas", {}, 1150.5),
]


@pytest.fixture
def load(tmp_path, db):
    """Imports one file, and gives what `list` would."""

    def load(name, content, **hints):
        path = tmp_path / "in" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        import_files([path], db, Hints(**hints))
        with Catalog(db) as database:
            return listing(database)

    return load


def brief(results):
    return [(r.shape, r.backend, r.config, r.time_us) for r in results]


@pytest.mark.parametrize(
    "saved",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        "sep=;\n" + TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ", "),
        TABLE.lower(),
        TABLE.replace("backend,BLOCK_M,SPLIT_K,num_warps,us", "Backend,Block M,Split K,NUM_WARPS,Time us"),
        "Sweep of 3 March,,,,,,\n\n" + TABLE.replace("\n", "\n,,,,,,\n\n") + "# done\n",
        TABLE.replace("\n", ",,\n"),
        "".join(f"{n or ''},{line}\n" for n, line in enumerate(TABLE.replace(",4,4,", ",4.0,4.0,").splitlines())),
        TABLE.replace("1150.5", '"1,150.5"'),
        TABLE + TABLE,
        gzip.compress(TABLE.encode(), mtime=0),
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_result(load, saved):
    results = load("sweep.csv", saved, **GEMM)
    assert brief(results) == WINNERS
    assert {(r.gpu, r.origin, r.checked, r.tuned_at) for r in results} == {("H100 SXM", "a table", False, None)}


@pytest.mark.parametrize(("column", "time"), [("ms", None), ("Latency (ms)", "latency (ms)"), ("t", "t:ms")])
def test_the_time_column_gives_its_unit(load, column, time):
    assert load("t.csv", f"M,K,{column}\n1,1,0.0123\n", **GEMM, time=time)[0].time_us == 12.3


def test_nan_zero_negative_and_missing_times_never_win_and_repeats_give_their_median(load):
    times = ["nan", "-1", "0", "-inf", "inf", "", "OOM"]
    rows = "".join(f"1,1,{knob},{time}\n" for knob, time in [*enumerate(times), (9, 1), (9, 5), (9, 50)])
    [result] = load("t.csv", "M,K,knob,us\n" + rows, **GEMM, knobs=["knob"])
    assert (result.config, result.time_us, result.failed) == ({"knob": 9}, 5, 7)


def test_an_imported_op_is_looked_up_explained_and_evaluated_with_no_code(tmp_path, db):
    rows = [(m, block, 10 + abs(m - block)) for m in (16, 32, 64, 128) for block in (16, 32, 64, 128)]
    (tmp_path / "s.csv").write_text("M,dtype,BLOCK_M,us\n" + "".join(f"{m},half,{b},{t}\n" for m, b, t in rows))
    cli("import", tmp_path / "s.csv", "--op", "mine", "--sizes", "M", "--traits", "dtype", "--gpu", "H100", "--db", db)
    choice = Database(db).lookup("mine", {"M": 60, "dtype": "half"}, gpu="H100")
    assert (choice.config, choice.match, choice.time_us) == ({"BLOCK_M": 64}, "nearest", None)
    found = cli_json("explain", "mine", "--shape", "M=32,dtype=half", "--gpu", "H100", "--db", db)
    assert (found["match"], found["time_us"], found["checked"], len(found["runners_up"])) == ("exact", 10, False, 3)
    assert cli_json("evaluate", "--db", db)[0]["problems"] == 4
    assert (
        "H100 SXM" in cli("explain", "mine", "--shape", "M=32,dtype=half", "--db", db, "--gpu", "L4", expect=2).stderr
    )


def test_a_table_for_a_built_in_op_takes_its_traits_and_yields_to_checked_rows(load, db):
    hints = {"op": "linear", "sizes": ["M", "N", "K"], "gpu": "H100"}
    [row] = load("t.csv", "M,N,K,dtype,backend,us\n16,4096,4096,bf16,cublas,1\n", **hints)
    assert row.shape["dtype"] == "bfloat16"
    import_files([TESTS.parent / "seeds/h100-sxm.db"], db, Hints())
    assert Database(db).lookup("linear", row.shape, "H100").backend == "gluon_few_rows"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", TABLE[:-12], "t.csv, line 5: the row is cut short"),
        ("t.csv", TABLE + "1,1,a,1,1,1,fast\n", "line 6: the time 'fast' is not a number"),
        ("t.csv", TABLE + '1,1,a,1,1,1,"1,234"\n', "line 6: the time 1,234 is ambiguous"),
        ("t.csv", TABLE + "1,1,a,1,1,1,2,5\n", "line 6: the row has a cell under no heading"),
        ("t.csv", TABLE + "1,1,Triton,1,1,1,2\n", "line 6: the column backend has both 'triton' and 'Triton'"),
        ("t.csv", TABLE + "1,1,a,32 rows,1,1,2\n", "line 6: BLOCK_M=32 rows has a unit"),
        ("t.csv", TABLE + "0,1,a,1,1,1,2\n", "line 6: M=0 is not a size"),
        ("t.csv", TABLE + '1,1,"a,1,1,1,2\n', "line 6: it is not valid CSV"),
        ("t.csv", "M;K;us\n1;1;1,5\n1;2;1.200\n", "mix a decimal point and a decimal comma"),
        ("t.csv", "M,K,us,ms\n", "say which column is the time"),
        ("t.csv", "M,K,a,A,us\n", "two columns are called A"),
        ("t.csv", "rows,K,us\n", "has the columns M, K; it begins 'rows,K,us'"),
        ("t.csv", TABLE.encode("utf-16"), "save it as UTF-8"),
        ("t.csv", "", "it is empty"),
        ("t.csv.gz", gzip.compress(TABLE.encode(), mtime=0)[:-20], "gzip data is cut short"),
        ("t.csv.gz", gzip.compress(TABLE.encode() + b"," * (2 << 20), mtime=0), "line 6: the line is over 1 MiB"),
        ("E=8,N=8,device_name=X.json.gz", gzip.compress(b" " * (40 << 20), mtime=0), "expands to over 200 times"),
        ("E=8,N=8,device_name=X.json", '{\n"1": {"a": ', "json, line 2, column 12: .* cut short"),
        ("E=8,N=8,device_name=X.json", '{"1": {}, "1": {}}', "'1' is given twice"),
        ("E=8,N=8,device_name=X.json", '{"many": {}}', "key 'many': M=many is not a size"),
        ("E=8,N=8,device_name=X.json", '{"1": {"a": ' + "[" * 20 + "]" * 20 + "}}", "nested over 8 deep"),
        ("E=8,N=8,device_name=X.json", "[" * 100_000, "nested too deeply"),
        ("renamed.json", '{"1": {"BLOCK_SIZE_M": 16}}', "Give it its name back"),
        ("k.autotune.json", '{"key": []}', "'configs_timings' is missing"),
        ("other.json", '{"hello": 1}', "this is none of"),
        ("w.jsonl", '{"op": "linear", "shape": {}}', "this is a workload"),
        ("r.csv", "Validator,PT_VERSION,2\nGemmTunableOp_Half_TN,tn_1_2", "line 2: the row is cut short"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_file_is_named_with_the_place_and_changes_nothing(load, db, name, content, message):
    with pytest.raises(UsageError, match=message) as raised:
        load(name, content, **GEMM)
    assert name in str(raised.value)
    assert [path.name for path in db.parent.iterdir()] == ["in"]
    load("good.csv", TABLE, **GEMM)
    before = db.read_bytes()
    with pytest.raises(UsageError):
        load(name, content, **GEMM)
    assert db.read_bytes() == before


def test_a_document_over_the_limit_is_refused_also_behind_gzip(load, monkeypatch):
    monkeypatch.setattr(input_file, "MAX_DOCUMENT", 1 << 20)
    body = b'{"1": {}}' + b" " * (2 << 20)
    for suffix, content in (("", body), (".gz", gzip.compress(body))):
        with pytest.raises(UsageError, match="over the limit of 1 MiB"):
            load(f"E=8,N=8,device_name=X.json{suffix}", content)


def test_importing_again_changes_nothing_and_a_newer_file_wins(load, db):
    load("t.csv", TABLE, **GEMM)
    first = digest_of(db)
    load("t.csv", TABLE, **GEMM)
    assert digest_of(db) == first
    assert load("t.csv", TABLE.replace("13.25", "99"), **GEMM)[0].backend == "cublas"


CONFIGS = {"1": {"BLOCK_SIZE_M": 16, "USE_TMA": True}, "512": {"BLOCK_SIZE_M": 64, "num_warps": 8}}


@pytest.mark.parametrize(
    ("kind", "name", "body"),
    [
        ("vllm", "E=8,N=64,device_name=NVIDIA_H100_80GB_HBM3.json", CONFIGS),
        (
            "vllm",
            "E=8,N=64,device_name=NVIDIA_H100,dtype=int4_w4a16,backend=x.json",
            CONFIGS | {"triton_version": "3.5.0"},
        ),
        ("vllm", "N=64,K=32,device_name=AMD_Instinct_MI325_OAM,dtype=fp8_w8a8,block_shape=[128,128].json", CONFIGS),
        ("sglang", "configs/triton_3_4_0/E=8,N=64,device_name=NVIDIA_H20-3e_down.json", CONFIGS),
        ("sglang", "configs/triton_3_4_0/E=8,N=64,device_name=,dtype=a,block_shape=[1, 2]_down.json", CONFIGS),
        ("sglang", "configs/triton_3_5_1/E=8,N=64,device_name=B,dtype=a,per_channel_quant=True.json", CONFIGS),
        ("sglang", "N=64,K=32,device_name=NVIDIA_L40S,dtype=fp8_w8a8_channelwise.json", CONFIGS | {"80": None}),
    ],
)
def test_a_vllm_or_sglang_file_goes_back_under_its_name(load, db, tmp_path, kind, name, body):
    load(name, {"7": {}})  # an older version of the file
    assert {r.time_us for r in load(name, body)} == {None}
    export(tmp_path / "copy.db", db=db)
    assert export(tmp_path / "out", db=tmp_path / "copy.db", kind=kind).files == [tmp_path / "out" / name]
    assert json.loads((tmp_path / "out" / name).read_text()) == body


def test_each_tool_gets_its_own_spelling_and_untimed_winners_interpolate(load, db, tmp_path):
    load("E=8,N=64,device_name=NVIDIA_H200,block_shape=[1,2].json", CONFIGS | {"triton_version": "3.5.0"})
    [file] = export(tmp_path / "out", db=db, kind="sglang").files
    assert file == tmp_path / "out/configs/triton_3_5_0/E=8,N=64,device_name=NVIDIA_H200,block_shape=[1, 2].json"
    assert json.loads(file.read_text()) == CONFIGS
    choice = Database(db).lookup("vllm_fused_moe", "M=400,E=8,N=64,block_shape=1x2", "H200")
    assert (choice.config, choice.match) == (CONFIGS["512"], "nearest")


def test_a_sweep_becomes_a_vllm_file_whose_name_stays_in_the_folder(load, db, tmp_path):
    hints = {"op": "vllm_fused_moe", "sizes": ["M", "E", "N"], "traits": ["dtype"], "gpu": "H100"}
    load("t.csv", "M,E,N,dtype,BLOCK_SIZE_M,us\n1,8,64,../../x,16,2\n1,8,64,../../x,32,1\n", **hints)
    [file] = export(tmp_path / "out", db=db, kind="vllm").files
    assert file == tmp_path / "out/E=8,N=64,device_name=NVIDIA_H100_80GB_HBM3,dtype=.._.._x.json"
    assert json.loads(file.read_text()) == {"1": {"BLOCK_SIZE_M": 32}}


def test_tritons_cache(load):
    def config(block):
        return {"kwargs": {"B": block}, "num_warps": 4, "maxnreg": None, "pre_hook": None, "ir_override": None}

    timings = [[config(16), [0.002, 0.001, 0.003]], [config(32), [float("inf")] * 3], [config(64), 0.004]]
    body = {"key": [64, True, "torch.float16", "torch.float16"], "configs_timings": timings}
    with pytest.raises(UsageError, match="add, say, --gpu"):
        load("ABC/add.autotune.json", body)
    [row] = load("ABC/add.autotune.json", body, gpu="H200", keys=["n", "CAUSAL"])
    assert brief([row]) == [({"n": 64, "CAUSAL": True, "dtype": "float16"}, "triton", {"B": 16, "num_warps": 4}, 2)]
    assert (row.op.partition(".")[0], row.failed) == ("add", 1)


def test_dejavus_cache(load):
    keys = "('128', 'True', 'torch.float16')", "(256, False, 'torch.float16')"
    body = {
        "signature": "JITFunction(some.module:scan)",
        "keys": ["n", "FLAG"],
        "cache": dict.fromkeys(keys, "B: 8, PRE: False, num_warps: 2, maxnreg: None"),
        "timings": {keys[0]: [0.005, 0.004, 0.006]},
    }
    rows = load("dejavu_0.7/triton_3.3.0/cuda_12.4/gpu_NVIDIA_A100-SXM4-80GB/scan/a/default/cache.json", body)
    config = {"B": 8, "PRE": False, "num_warps": 2}
    assert brief(rows) == [
        ({"n": 256, "FLAG": False, "dtype": "float16"}, "triton", config, None),
        ({"n": 128, "FLAG": True, "dtype": "float16"}, "triton", config, 5),
    ]
    assert rows[0].gpu == "A100 SXM 80GB"


@pytest.mark.parametrize("ending", ["}}", ",\n"])
def test_kernel_tuners_cache_even_if_left_open(load, db, ending):
    cache = {
        "1": {"b": 1, "time": "CompilationFailedConfig"},
        "2": {"b": 2, "time": 0.001, "__error__": "RuntimeFailedConfig"},
        "3": {"b": 3, "time": 0.25, "times": [0.2, 0.25, 0.3], "power": 3},
    }
    body = {"device_name": "NVIDIA L4", "kernel_name": "blur", "problem_size": [8, 4], "tune_params_keys": ["b"]}
    rows = load("any.json", json.dumps(body | {"cache": cache})[:-2] + ending)
    assert brief(rows) == [({"x": 8, "y": 4}, "kernel", {"b": 3}, 250)]
    assert [row["failure"] for row in query(db, "SELECT failure FROM timings ORDER BY config")] == [
        "compile",
        "error",
        None,
    ]


def test_tunableops_results_are_in_torchs_terms(load):
    text = """Validator,PT_VERSION,2.9.1
Validator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-
GemmAndBiasTunableOp_Half_TN,tn_30_2_10_ld_10_10_30,Gemm_Rocblas_-9,0.5
GemmStridedBatchedTunableOp_float_NN,nn_3_2_1_B_7_ld_8_8_8,Default
ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_BFloat16_TN,tn_4_5_6_ld_6_6_4_rw_1_bias_None,Default,inf
"""
    batched, plain, scaled = sorted(load("r.csv", text, gpu="MI300X"), key=lambda row: (row.op, row.shape["M"]))
    assert plain.shape == {"M": 2, "N": 30, "K": 10, "bias": True, "dtype": "float16", "layout": "tn"}
    assert (plain.gpu, plain.config, plain.time_us) == ("MI300X", {"solution": "Gemm_Rocblas_-9"}, 500)
    assert (batched.shape["B"], batched.shape["ld"], batched.backend, batched.time_us) == (7, "8_8_8", "blas", None)
    assert (scaled.shape["rowwise"], scaled.backend) == (True, None)


def test_tunableops_untuned_file_becomes_a_workload(tmp_path, db):
    rows = ["GemmTunableOp_BFloat16_TN,tn_30_2_10_ld_10_10_30"] * 2 + ["GemmTunableOp_double_TN,tn_1_1_1_ld_1_1_1"]
    (tmp_path / "untuned.csv").write_text("\n".join(rows))
    assert "1 products are left out" in cli("import", tmp_path / "untuned.csv", "-o", tmp_path / "w", "--db", db).stderr
    shape = {"M": 2, "N": 30, "K": 10, "dtype": "bfloat16", "bias": False, "layout": "rows"}
    assert json.loads((tmp_path / "w").read_text()) == {"op": "linear", "shape": shape, "count": 2}
    assert not db.exists()
    (tmp_path / "untuned.csv").write_text("GemmTunableOp_tf32_TN,tn_30_2_10_ld_10_10_30")
    [line] = import_files([tmp_path / "untuned.csv"], db, Hints()).workload
    assert line["shape"] == shape | {"dtype": "float32", "tf32": True}


def test_a_folder_is_read_whole_or_not_at_all(tmp_path, db):
    (folder := tmp_path / "configs/deep").mkdir(parents=True)
    for name, text in {"E=1,N=1,device_name=A.json": '{"1": {}}', "meta.json": "{}", "README": "a, b"}.items():
        (folder / name).write_text(text)
    (broken := folder / "E=2,N=1,device_name=A.json").write_text("{")
    assert broken.name in cli("import", folder.parent, "--db", db, expect=2).stderr
    assert not db.exists()
    broken.unlink()
    assert "skipped 1 files" in cli("import", folder.parent, "--db", db).stderr
    assert len(cli_json("list", "--db", db)) == 1


def test_a_gzip_past_the_ratio_is_refused_before_a_row_is_parsed(load, monkeypatch):
    monkeypatch.setattr("tunedb.formats.table._collect", None)
    with pytest.raises(UsageError, match="expands to over 200 times"):
        load("t.csv.gz", gzip.compress(b"M,K,us\n" + b"1,1,1\n" * 5_000_000, 6), **GEMM)


REPEATS = [(16, 9), (16, 30), (16, 31), (32, 20), (32, 21), (32, 22)]  # 16 has one lucky time, and 32 is faster


def repeated(header, cell):
    rows = (f"8,8,{block},{time},{cell(row, time)}\n" for row, (block, time) in enumerate(REPEATS))
    return f"M,K,BLOCK_M,us,{header}\n" + "".join(rows)


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("tflops", lambda row, time: 1000 / time),
        ("Perf (GB/s)", lambda row, time: 9000 // time),
        ("Remarks", lambda row, time: "" if row else "rerun"),
        ("Unnamed: 0", lambda row, time: row),
    ],
)
def test_a_column_that_is_plainly_no_knob_is_left_out_and_said_to_be(tmp_path, db, header, cell):
    (file := tmp_path / "t.csv").write_text(repeated(header, cell))
    said = cli("import", file, "--op", "gemm", "--sizes", "M,K", "--gpu", "H100", "--db", db).stdout
    assert f"sizes: M, K; time: us; knobs: BLOCK_M; ignored: {header.replace(' ', '_')}" in said
    assert brief(listing(Catalog(db))) == [({"M": 8, "K": 8}, "kernel", {"BLOCK_M": 32}, 21)]


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("score", lambda row, time: 1000 / time),
        ("rate", lambda row, time: 90000 // time),
        ("line", lambda row, time: row + 2),
        ("trial", lambda row, time: row % 3),
        ("who", lambda row, time: "" if row else "me"),
        ("when", lambda row, time: f"2026-01-0{row + 1}"),
        ("input", lambda row, time: ["bf16", "fp16", "fp32"][row % 3]),
    ],
)
def test_an_unknown_column_is_asked_about(load, db, header, cell):
    with pytest.raises(UsageError, match=f"what the column {header} is.* --knobs {header} .* --ignore {header}"):
        load("t.csv", repeated(header, cell), **GEMM)
    assert not db.exists()
    assert [row.config for row in load("t.csv", repeated(header, cell), **GEMM, ignore=[header])] == [{"BLOCK_M": 32}]
    [row] = load("t.csv", repeated(header, cell), **GEMM, knobs=[header])
    assert (row.config["BLOCK_M"], row.time_us) == (16, 9)


@pytest.mark.parametrize(
    ("header", "good", "bad"),
    [
        ("gpu", "H100", "A100"),
        ("correct", "True", "False"),
        ("status", "PASS", "FAIL"),
        ("OK", "1", "0"),
        ("host", "a", "b"),
        ("group_id", "1", "2"),
        ("input_mb", "8", "4"),
        ("Unnamed: 4", "", "wrong"),
        ("Notes", "", "wrong result"),
    ],
)
def test_a_row_that_a_column_sets_apart_never_wins_in_silence(load, db, header, good, bad):
    text = f"M,K,BLOCK_M,{header},us\n8,8,16,{bad},1\n8,8,32,{good},20\n8,8,64,{good},30\n"
    with pytest.raises(UsageError, match=f"what the column {header.replace(' ', '.')} is.* --where"):
        load("t.csv", text, **GEMM)
    assert not db.exists()
    [row] = load("t.csv", text, **GEMM, where={header: good.lower()})
    assert (row.config, row.time_us) == ({"BLOCK_M": 32}, 20)


def test_one_table_gives_each_gpu_its_own_rows(tmp_path, db):
    (file := tmp_path / "t.csv").write_text("M,B,gpu,us\n1,16,H100,10\n1,32,H100,20\n1,16,L4,50\n1,32,L4,9\n")
    words = "import", file, "--op", "g", "--sizes", "M", "--knobs", "B", "--db", db
    for gpu in ("H100", "L4"):
        assert f"only rows with: gpu={gpu}" in cli(*words, "--gpu", gpu, "--where", f"gpu={gpu}").stdout
    assert {r.gpu: r.config for r in listing(Catalog(db))} == {"H100 SXM": {"B": 16}, "L4": {"B": 32}}
    assert "no row has gpu=T4" in cli(*words, "--gpu", "T4", "--where", "gpu=T4", expect=2).stderr
    assert "as in status=PASS" in cli(*words, "--gpu", "T4", "--where", "gpu", expect=2).stderr


def test_knobs_with_any_name_are_named_once_for_an_op(load):
    configs = [(unroll, order) for unroll in (1, 2, 4) for order in ("row", "column")]
    text = "M,K,unroll,order,us\n" + "".join(f"8,8,{u},{order},{8 / u + len(order)}\n" for u, order in configs)
    with pytest.raises(UsageError, match="what the columns unroll, order are"):
        load("t.csv", text, **GEMM)
    load("t.csv", text, **GEMM, knobs=["unroll", "order"])
    assert [r.config for r in load("u.csv", text.replace("\n8,", "\n9,"), **GEMM)] == [
        {"unroll": 4, "order": "row"}
    ] * 2


def test_numbers_that_an_editor_made_text_are_numbers_in_an_engines_file(load, db, tmp_path):
    name = "E=8,N=64,device_name=NVIDIA_H200.json"
    typed = {"BLOCK_SIZE_M": "128", "BLOCK_SIZE_N": 64.0, "num_warps": " 4", "USE_TMA": "FALSE", "grf_mode": "256"}
    [row] = load(name, {"1": typed})
    right = '{"BLOCK_SIZE_M": 128, "BLOCK_SIZE_N": 64, "USE_TMA": false, "grf_mode": "256", "num_warps": 4}'
    assert json.dumps(row.config, sort_keys=True) == right
    [file] = export(tmp_path / "in", db=db, kind="vllm").files
    assert json.dumps(json.loads(file.read_text())["1"], sort_keys=True) == right
    for body, message in [
        ({"1": {"BLOCK_SIZE_M": "big"}}, "key '1': BLOCK_SIZE_M='big' must be a whole number"),
        ({"1": {"USE_TMA": "maybe"}}, "must be true or false"),
        ({"1": {}, "1.0": {}}, "M=1 is given twice"),
    ]:
        with pytest.raises(UsageError, match=message):
            load(name, body)


@pytest.mark.parametrize("traits", [[], ["dtype"]])
def test_a_dtype_in_any_spelling_is_one_trait(load, db, traits):
    rows = "8,8,bf16,16,3\n8,8,BF16,32,1\n8,8,torch.bfloat16,64,2\n8,8,half,64,0.5\n"
    found = load("t.csv", "M,K,DType,BLOCK_M,us\n" + rows, **GEMM, traits=traits)
    assert {r.shape["dtype"]: r.config for r in found} == {"bfloat16": {"BLOCK_M": 32}, "float16": {"BLOCK_M": 64}}
    assert Database(db).lookup("gemm", "M=8,K=8,dtype=bf16", "H100").time_us == 1


def test_a_knob_is_spelt_as_the_ops_other_rows_or_its_neighbours_spell_it(load):
    named = ["UNROLL", "stages"]
    first = load("a.csv", "M,K,block_m,SPLIT_K,UNROLL,Stages,us\n1,8,16,2,4,3,1\n", **GEMM, knobs=named)[0].config
    assert first == {"BLOCK_M": 16, "SPLIT_K": 2, "UNROLL": 4, "stages": 3}
    assert load("b.csv", "M,K,block_m,split_k,unroll,STAGES,us\n2,8,16,2,4,3,1\n", **GEMM)[1].config == first


def test_spaces_and_accents_that_look_the_same_are_the_same(load):
    rows = "1,1,caf\xe9 noir,1\n1,1,cafe\u0301\xa0noir,3\n\xa01,1,caf\xe9 noir\u202f,5\n"
    assert brief(load("t.csv", "M,K,backend,us\n" + rows, **GEMM)) == [({"M": 1, "K": 1}, "caf\xe9 noir", {}, 3)]


def test_a_table_serves_a_built_in_op_whatever_its_capitals(load, db):
    import torch

    import tunedb
    from tunedb_kernels import linear

    text = "M,N,K,dtype,Backend,block_n,SWAP,Upcast,us\n8,48,64,BF16,Torch_Blocked,256,FALSE,TRUE,1\n"
    load("t.csv", text, op="linear", sizes=["M", "N", "K"], gpu=hardware.cpu_target().gpu)
    tunedb.configure(db=db, on_miss="error")
    assert linear(torch.ones(8, 64).bfloat16(), torch.ones(48, 64).bfloat16()).eq(64).all()


def test_dejavus_older_form_and_options_that_triton_has_dropped(load):
    key, config = (
        "(64, 'torch.float16')",
        "B: 8, num_warps: 2, num_ctas: 1, num_buffers_warp_spec: 0, reg_dec_producer: 0",
    )
    body = {"signature": "<triton.runtime.autotuner.Heuristics object at 0x7f>", "total_bench_time_s": 1}
    body |= {"cache": {key: config}, "timings": {key: {"values": [0.005, 0.004, 0.006], "lables": ["ms"]}}}
    [row] = load("dejavu_0.5/cuda_12.1/torch_2.3.0/triton_2.3.0/gpu_NVIDIA_L4/scan-3fa9/default/cache.json", body)
    assert (row.op[:5], row.gpu, row.config, row.time_us) == ("scan.", "L4", {"B": 8, "num_warps": 2, "num_ctas": 1}, 5)


DRIVERS = """NVIDIA GeForce RTX 5090, NVIDIA GeForce RTX 4070 Ti SUPER, NVIDIA RTX 5880 Ada Generation,
    NVIDIA RTX A6000, NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition, NVIDIA A800-SXM4-80GB, NVIDIA H20-3e,
    NVIDIA A100-PCIE-40GB, NVIDIA A100 80GB PCIe, NVIDIA H100 PCIe, NVIDIA H200 NVL, NVIDIA GH200 480GB,
    NVIDIA B300 SXM6 AC, Tesla T4, Tesla V100-SXM2-32GB, AMD Instinct MI355 OAM, AMD Radeon R9700"""


@pytest.mark.parametrize("gpu", [name.strip() for name in DRIVERS.split(",")])
def test_an_export_has_the_name_that_the_engine_opens(load, db, tmp_path, gpu):
    rows = "M,E,N,dtype,block_shape,block_size_m,us\n1,8,64,bf16,,16,1\n1,8,32,fp8_w8a8,128x128,16,1\n"
    load("t.csv", rows, op="vllm_fused_moe", sizes=["M", "E", "N"], traits=["dtype", "block_shape"], gpu=gpu)
    device = gpu.replace(" ", "_")
    for kind, name, comma in (("vllm", device.replace("H200_NVL", "H200"), ","), ("sglang", device, ", ")):
        files = export(tmp_path / kind, db=db, kind=kind).files
        assert [file.name for file in files] == [
            f"E=8,N=32,device_name={name},dtype=fp8_w8a8,block_shape=[128{comma}128].json",
            f"E=8,N=64,device_name={name}.json",
        ]
        assert json.loads(files[0].read_text()) == {"1": {"BLOCK_SIZE_M": 16}}


def test_tunableops_blas_log_untimed_defaults_and_repeats(tmp_path, db):
    log = ",BLAS_PARAMS: - { function: matmul, M: 30, N: 2, K: 10, transA: t }"
    row = "GemmTunableOp_BFloat16_TN,tn_30_{}_10_ld_10_10_30"
    (tmp_path / "untuned.csv").write_text(row.format(2) + log + "\n")
    assert json.loads(cli("import", tmp_path / "untuned.csv", "--db", db).stdout)["shape"]["N"] == 30
    results = [row.format(2) + ",Default,0" + log, row.format(3) + ",Gemm_Hipblaslt_7,0.5"] * 2
    (tmp_path / "results.csv").write_text("\n".join(["Validator,PT_VERSION,2.11.0", *results]))
    [file] = cli_json("import", tmp_path / "results.csv", "--gpu", "H100", "--db", db)["files"]
    assert (file["problems"], file["measurements"]) == (2, len(query(db, "SELECT * FROM measurements"))) == (2, 2)
    choice = Database(db).lookup("tunableop_gemm", "M=2,N=30,K=10,dtype=bfloat16,layout=tn", "H100")
    assert (choice.config, choice.match, choice.time_us) == ({"solution": "Default"}, "exact", None)


def test_an_engines_files_for_other_kernels_and_other_programs_databases_do_not_stop_a_folder(tmp_path, db):
    (folder := tmp_path / "configs").mkdir()
    (folder / "E=8,N=64,device_name=NVIDIA_H200.json").write_text(json.dumps(CONFIGS))
    other = folder / "headdim=64,dstate=128,device_name=NVIDIA_H200,cache_dtype=float16.json"
    other.write_text(json.dumps({"triton_version": "3.6.0"} | CONFIGS))
    query(folder / "notes.db", "CREATE TABLE notes (text)")
    assert "skipped 2 files" in cli("import", folder, "--db", db).stderr
    assert len(listing(Catalog(db))) == 2
    assert "only those of fused MoE and block fp8" in cli("import", other, "--db", db, expect=2).stderr


@pytest.mark.gpu
def test_the_files_that_tunableop_itself_writes(tmp_path, db):
    program = "import torch; torch.nn.functional.linear(*(torch.ones(n, 64).bfloat16().cuda() for n in (8, 32)))"
    on = {"PYTORCH_TUNABLEOP_ENABLED": 1, "PYTORCH_TUNABLEOP_BLAS_LOG": 1}
    for more in ({"PYTORCH_TUNABLEOP_TUNING": 0, "PYTORCH_TUNABLEOP_RECORD_UNTUNED": 1}, {}):
        run("-c", program, env=on | more, cwd=tmp_path)
    done = cli_json("import", tmp_path, "--gpu", "H100", "--db", db)
    assert [[line["shape"][size] for size in "MNK"] for line in done["workload"]] == [[8, 32, 64]]
    assert Database(db).lookup("tunableop_gemm", "M=8,N=32,K=64,dtype=bfloat16,layout=tn", "H100").match == "exact"
