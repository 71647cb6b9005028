import atexit
import gc
import os
import sys
from dataclasses import replace

import pytest
import torch
import warm

import tunedb
from tunedb.core import registry, settings
from tunedb.tuner.notices import warn_once
from tunedb.workloads import tally

os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # finding the CPU's vector units takes several compiles
if "PYTEST_XDIST_WORKER" in os.environ:  # PyTorch's threads spin while they wait, on cores that other tests need
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if not torch.cuda.is_available():  # where no test watches a GPU's memory, garbage can wait
    gc.set_threshold(50_000)


def pytest_collection_modifyitems(config, items):
    if config.option.markexpr not in ("release", "vllm or sglang"):
        for item in (item for item in items if "release" in item.keywords):
            item.add_marker(pytest.mark.skip(reason="is for `make release-check`"))
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords and not ("interpretable" in item.keywords and os.environ.get("TRITON_INTERPRET")):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True, scope="session")
def warm_python():
    gc.freeze()  # what has been imported by now stays, and need not be looked through again and again
    atexit.register(gc.unfreeze)  # after pytest's last collections
    with warm.serving():
        yield


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """Most of the interpreter's time goes to work that changes no result."""
    interpreter = sys.modules.get("triton.runtime.interpreter")
    if not hasattr(interpreter, "_patch_lang"):
        return
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}
    convert, converted = interpreter._get_np_dtype, {}

    def once_for_each_module(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def once_for_each_type(dtype):
        if (name := dtype.scalar.name) not in converted:
            converted[name] = convert(dtype)
        return converted[name]

    monkeypatch.setattr(interpreter, "_patch_lang", once_for_each_module)
    monkeypatch.setattr(interpreter, "_get_np_dtype", once_for_each_type)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", lambda *a, **k: scopes.clear() or launch(*a, **k))
    # It repeats each integer operation in 64 bits, for an assertion that it makes only when debugging.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the user's database, their settings, or another test's plans."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    for name in ("TUNEDB_DB", "TUNEDB_ON_MISS", "TUNEDB_DISABLE", "TUNEDB_BATCH_INVARIANT", "TUNEDB_RECORD"):
        monkeypatch.delenv(name, raising=False)
    yield
    settings.change({"db": None, "on_miss": None, "batch_invariant": None})
    if serving := sys.modules.get("tunedb.runtime.serving"):
        serving.forget()
        serving._tried_tuning.clear()
    tally.reset()
    warn_once.cache_clear()
    torch.cuda.empty_cache()  # the tests' processes share one GPU


@pytest.fixture
def db(tmp_path):
    return tmp_path / "tuned.db"


@pytest.fixture
def tuning(db):
    tunedb.configure(db=db, on_miss="tune")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def formulas(monkeypatch):
    """Gradients come from each op's own formula, even where the reference is chosen."""
    for op in map(registry.load, registry.announced()):
        for name, backend in op.backends.items():
            monkeypatch.setitem(op.backends, name, replace(backend, is_reference=False))


@pytest.fixture
def smol():
    """The name of a small real model."""
    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        pytest.importorskip("transformers").AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip(f"cannot download {name}")
    return name
