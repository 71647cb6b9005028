"""Pinning and banning: a person's word over the measurements."""

from collections.abc import Iterable
from pathlib import Path

from ..core import registry, settings
from ..core.errors import UsageError
from ..core.records import Candidate, Config, OpSpec, Override, Problem, Target
from ..core.shapes import Shape, parse_pairs, problem_of
from ..store.writer import Writer
from .catalog import Catalog


def pin(
    op: str, shape: Shape, backend: str | None = None, config: str = "", gpu: str | None = None, db: Path | None = None
) -> Override:
    """Serve this problem with the best candidate of `backend` whose knobs include `config`."""
    backend, knobs = backend or None, parse_pairs(config)
    with Catalog(db) as catalog:
        spec, target = catalog.spec(op), catalog.target(gpu)
        problem = problem_of(spec, shape)
        offered = (offer.candidate for offer in catalog.ladder(problem, target).offers(problem))
        found = _first(offered, backend, knobs) or _first(_legal(problem, target), backend, knobs)
        if found is None:
            wanted = Candidate.of(backend or "", knobs)
            raise UsageError(f"{problem} has no legal candidate like {wanted} on {target.gpu}")
        override = Override("pin", spec.name, target.gpu, problem, *found)
        if any(other.bans(found, problem, target) for other in catalog.overrides(op)):
            raise UsageError(f"{found} is banned; lift that first, with `tunedb ban --remove`")
    return _store(spec, override, db)


def ban(
    op: str,
    shape: Shape | None = None,
    backend: str | None = None,
    config: str = "",
    gpu: str | None = None,
    db: Path | None = None,
) -> Override:
    """Never serve the candidates of `backend` whose knobs include `config`. With none, ban the shape's choice."""
    with Catalog(db) as catalog:
        spec = catalog.spec(op)
        problem = None if shape is None else problem_of(spec, shape)
        model = gpu and catalog.target(gpu).gpu
        if backend is not None:
            if backend not in spec.backends:
                raise UsageError(f"{op} has no back end {backend!r}; it has {', '.join(spec.backends)}")
            knobs = parse_pairs(config)
            override = Override("ban", spec.name, model, problem, *Candidate.of(backend, knobs))
            if config and not _first(catalog.stored_candidates(op), backend, knobs):
                raise UsageError(f"no stored candidate of {op} is like {override.candidate}; check the knobs' spelling")
        elif problem is None or config:
            raise UsageError("say what to ban: --backend, perhaps with --config; or only --shape, to ban its choice")
        else:
            target = catalog.target(gpu)
            offer = next(catalog.offers(problem, target))
            if offer.match == "default":
                raise UsageError(f"{problem} gets the default on {target.gpu}, and the last resort cannot be banned")
            override = Override("ban", spec.name, target.gpu, problem, *offer.candidate)
    return _store(spec, override, db)


def listing(kind: str, op: str | None, db: Path | None) -> list[Override]:
    with Catalog(db) as catalog:
        return [o for name in ([op] if op else catalog.op_names()) for o in catalog.overrides(name) if o.kind == kind]


def lift(
    kind: str, op: str, shape: Shape | None, backend: str | None, config: str, gpu: str | None, db: Path | None
) -> list[Override]:
    """Remove the op's pins or bans that agree with whatever else is given."""
    path, knobs = db or settings.writable_database(), parse_pairs(config)
    with Catalog(path) as catalog:
        problem = None if shape is None else problem_of(catalog.spec(op), shape)
        model = gpu and catalog.target(gpu).gpu
        found = [
            override
            for override in catalog.overrides(op)
            if override.kind == kind
            and problem in (None, override.problem)
            and override.candidate.is_like(backend, knobs)
            and model in (None, override.gpu)
        ]
    if not found:
        raise UsageError(f"{path} holds no such {kind}; `tunedb {kind}` alone lists them")
    with Writer(path) as writer:
        writer.remove_overrides(found)
    return found


def _store(spec: OpSpec, override: Override, db: Path | None) -> Override:
    with Writer(db or settings.writable_database()) as writer:
        writer.declare(spec)
        writer.set_override(override)
    return override


def _first(candidates: Iterable[Candidate], backend: str | None, knobs: Config) -> Candidate | None:
    return next((candidate for candidate in candidates if candidate.is_like(backend, knobs)), None)


def _legal(problem: Problem, target: Target) -> list[Candidate]:
    return registry.load(problem.op).candidates(problem, target) if problem.op in registry.names() else []
