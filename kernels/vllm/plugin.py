"""Installing the hooks, and what happens once a model has loaded."""

import hashlib
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.config import CompilationConfig, set_current_vllm_config
from vllm.logger import init_logger

import tunedb

from . import (
    attention,
    experts,
    gating,
    hooks,
    int4,
    markers,
    norms,
    products,
    races,
    rewrites,
    rotation,
    sampling,
    survey,
)
from .hooks import Hook
from .metrics import loaded_digests, publish_metrics
from .server import Part, differs, reason_to_stay_out, up_to

log = init_logger("vllm.tunedb")  # so that it shows wherever vLLM's own lines do

_FUSIONS = gating.KIND, norms.KIND, rotation.KIND


def install() -> list[str]:
    """Changes nothing, and gives what differs, unless every hook is as it is known."""
    if found := [*hooks.differences(HOOKS)]:
        return found
    for hook in HOOKS:
        hooks.install(hook)
    if not (envs.VLLM_BATCH_INVARIANT or envs.VLLM_TRITON_FORCE_FIRST_CONFIG or tunedb.is_batch_invariant()):
        tunedb.patch_triton()
    publish_metrics()
    return []


def _load(stock: Callable[..., Any], loader: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
    races.read_afresh()
    loading = int4.loading.set(vllm_config)
    try:
        model = stock(loader, vllm_config, model_config, prefix)
    finally:
        int4.loading.reset(loading)
    for module in (*model.modules(), sampling.sampler):
        module.tunedb_rows = 0
    try:
        reason = reason_to_stay_out(vllm_config)
        with set_current_vllm_config(vllm_config):
            parts = [] if reason else survey.parts_of(model, vllm_config)
    except AttributeError as error:
        reason, parts = differs(error), []
    taken = [part for part in parts if not part.reason]
    _take(taken, vllm_config.compilation_config)
    if taken and next(model.parameters()).is_cuda:
        _compile(taken, str(next(model.parameters()).device), model_config.model)
    log.info("tunedb %s took: %s", tunedb.__version__, f"nothing, since {reason}" if reason else _summary(parts))
    return model


def _compile(parts: Sequence[Part], device: str, model: str) -> None:
    uncaptured = [_as_served(part) for part in parts if part.kind != attention.KIND]  # a capture compiles that
    try:
        tunedb.warmup(survey.lines_of(uncaptured), device)
    except tunedb.MissError as error:
        error.add_note(
            f"To tune all that this model calls, run: tunedb tune --engine vllm --model {shlex.quote(model)}"
        )
        raise


def _as_served(part: Part) -> Part:
    """Tuning covers every size at which it could come to win."""
    if not part.shape or "M" not in part.shape or part.kind == int4.KIND:
        return part
    return part._replace(shape=part.shape | {"M": up_to(part.rows)})


def _take(parts: Sequence[Part], compilation: Any) -> None:
    for part in parts:
        part.module.tunedb_rows = part.rows
    is_draft = hasattr(compilation, "tunedb_choices")
    attention.is_wanted = any(part.kind == attention.KIND for part in parts) or (is_draft and attention.is_wanted)
    choices = repr([(part.kind, part.shape, part.rows) for part in parts])
    compilation.tunedb_choices = _hash(getattr(compilation, "tunedb_choices", "") + choices)
    if not parts:
        return
    if compilation.cache_dir:  # the user's own, whose name has no hash
        compilation.cache_dir = str(Path(compilation.cache_dir, f"tunedb-{_hash(_code() + choices)}"))
    if "vllm::unified_kv_cache_update" in (compilation.splitting_ops or ()):
        compilation.splitting_ops = [*dict.fromkeys([*compilation.splitting_ops, rotation.ROTATE.name()])]
    limits = [part.rows for part in parts if part.op in ("linear", "quant_linear")]
    if limits and compilation.compile_ranges_endpoints:
        compilation.compile_ranges_endpoints = sorted({*compilation.compile_ranges_endpoints, min(limits)})


def _key(stock: Callable[..., Any], compilation: Any) -> Any:
    """vLLM's cache of compiled graphs must tell apart all that changes what we put into them."""
    theirs, ours = stock(compilation), _code() + getattr(compilation, "tunedb_choices", "")
    return _hash(theirs + ours) if isinstance(theirs, str) else theirs | {"tunedb": ours}


@cache
def _code() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return _hash(tunedb.__version__ + "".join(file.read_text(encoding="utf-8") for file in files))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _summary(parts: Sequence[Part]) -> str:
    """A fusion has no count, since only the graph, which comes later, shows each place that it fits."""
    taken = Counter(_described(part) for part in parts if not part.reason and part.kind not in _FUSIONS)
    fused = {_described(part): None for part in parts if not part.reason and part.kind in _FUSIONS}
    left = Counter((part.kind, part.reason) for part in parts if part.reason)
    took = ", ".join(f"{count} {what}" for what, count in taken.items()) or "nothing"
    if fused:
        took += f". Fuses, where the graph has them: {', '.join(fused)}"
    leaves = ", ".join(
        [*(f"{count} {kind} ({reason})" for (kind, reason), count in left.items()), "all that is not named"]
    )
    digests = ", ".join(f"{Path(path).name} {digest}" for path, digest in loaded_digests().items())
    return f"{took}. Left: {leaves}. Databases: {digests or 'none'}"


def _described(part: Part) -> str:
    if part.kind == attention.KIND:
        return f"{part.kind} (decoding)"
    return part.kind if part.kind in (int4.KIND, rotation.KIND) else f"{part.kind} (to {part.rows} tokens)"


KEY = "compile_factors" if hasattr(CompilationConfig, "compile_factors") else "compute_hash"  # in 0.36, and in 0.26
_LOADER = "vllm.model_executor.model_loader.base_loader:BaseModelLoader"
_HOOKING = markers, products, int4, experts, attention, rotation, rewrites, sampling
HOOKS = [
    *(hook for module in _HOOKING for hook in module.HOOKS),
    Hook(_LOADER, "load_model", "self, vllm_config, model_config, prefix", _load),
    Hook("vllm.config:CompilationConfig", KEY, "self", _key),
]
