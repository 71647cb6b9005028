"""Pinning and banning: a person's word over the measurements."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ..core import registry, settings
from ..core.errors import UsageError
from ..core.records import Candidate, Config, OpSpec, Override, Problem, Target
from ..core.shapes import Shape, parse_pairs, ranged_problem_of
from ..core.stamps import stamp_after
from ..store.writer import Writer
from .catalog import Catalog
from .coverage import covers, spans_of
from .rejections import Viewpoint, listed


def pin(
    op: str, shape: Shape, backend: str | None = None, config: str = "", gpu: str | None = None, db: Path | None = None
) -> Override:
    """Serve this shape's bucket, or its ranges, with the best candidate of `backend` whose knobs include `config`.

    That is the best for the largest problem that the shape names. It replaces the file's pin of the same shape and GPU.
    """
    backend, knobs, path = backend or None, parse_pairs(config), db or settings.writable_database()
    with Catalog(db) as catalog:
        spec, target = catalog.spec(op), catalog.target(gpu)
        place = _place("pin", catalog, spec, shape, target.gpu)
        problem = place.ends[-1]
        offered = (offer.candidate for offer in catalog.ladder(problem, target).offers(problem))
        found = _first(offered, backend, knobs) or _first(_legal(problem, target), backend, knobs)
        if found is None:
            wanted = str(Candidate.of(backend or "", knobs)).strip()
            rejected = catalog.rejections.at(problem, Viewpoint(target))
            reasons = {c: rejection.reason for c, rejection in rejected.items() if c.is_like(backend, knobs)}
            why = f". It was rejected there: {listed(reasons)}" if reasons else ""
            raise UsageError(f"{problem} has no legal candidate like {wanted} on {target.gpu}{why}")
        if catalog.ladder(problem, target).is_banned([found], problem):
            raise UsageError(f"{found} is banned; lift that first, with `tunedb ban --remove`")
    with Catalog([*filter(Path.exists, [path])]) as own:
        pins = [o for o in own.overrides(spec) if o.kind == "pin" and (o.gpu, o.shape) == (place.gpu, place.shape)]
    replaced = [replace(other, stamp=place.stamp, lifted=True) for other in pins if other.candidate != found]
    override = _of(found, place)
    _store(spec, [*replaced, override], path)
    return override


def ban(
    op: str,
    shape: Shape | None = None,
    backend: str | None = None,
    config: str = "",
    gpu: str | None = None,
    db: Path | None = None,
) -> list[Override]:
    """Never serve the candidates of `backend` whose knobs include `config`. With none, ban the shape's choices."""
    with Catalog(db) as catalog:
        spec = catalog.spec(op)
        place = _place("ban", catalog, spec, shape, gpu and catalog.target(gpu).gpu)
        if backend is not None:
            if backend not in spec.backends:
                raise UsageError(f"{op} has no back end {backend!r}; it has {', '.join(spec.backends)}")
            knobs = parse_pairs(config)
            candidates = [Candidate.of(backend, knobs)]
            if config and not _first(catalog.stored_candidates(op), backend, knobs):
                raise UsageError(f"no stored candidate of {op} is like {candidates[0]}; check the knobs' spelling")
        elif shape is None or config:
            raise UsageError("say what to ban: --backend, perhaps with --config; or only --shape, to ban its choice")
        else:
            place = replace(place, gpu=catalog.target(gpu).gpu)
            candidates = _choices(catalog, spec, place, catalog.target(gpu))
    bans = [_of(candidate, place) for candidate in candidates]
    _store(spec, bans, db or settings.writable_database())
    return bans


def listing(kind: str, op: str | None, db: Path | None) -> list[Override]:
    with Catalog(db) as catalog:
        return [o for name in ([op] if op else catalog.op_names()) for o in catalog.overrides(name) if o.kind == kind]


def lift(
    kind: str, op: str, shape: Shape | None, backend: str | None, config: str, gpu: str | None, db: Path | None
) -> list[Override]:
    """Remove the op's pins or bans that agree with whatever else is given. The removal is a row, and travels."""
    path, knobs = db or settings.writable_database(), parse_pairs(config)
    with Catalog(path) as own:
        spec, model = own.spec(op), gpu and own.target(gpu).gpu
        found = [o for o in own.overrides(op) if o.kind == kind and o.candidate.is_like(backend, knobs)]
    with Catalog(db) as catalog:
        place = _place(kind, catalog, spec, shape, model)
    found = [override for override in found if model in (None, override.gpu)]
    if shape is not None:
        found = _at(place, found, spec)
    if not found:
        raise UsageError(f"{path} holds no such {kind}; `tunedb {kind}` alone lists them")
    with Writer(path) as writer:
        writer.decide(replace(override, stamp=place.stamp, lifted=True) for override in found)
    return found


def _place(kind: str, catalog: Catalog, spec: OpSpec, shape: Shape | None, gpu: str | None) -> Override:
    """A new override that lacks only its candidate."""
    problem, up_to = (None, ()) if shape is None else ranged_problem_of(spec, shape)
    stamp = stamp_after(override.stamp for reader in catalog.readers for override in reader.overrides(spec))
    return Override("pin" if kind == "pin" else "ban", spec.name, gpu, problem, "", "{}", up_to, stamp)


def _of(candidate: Candidate, place: Override) -> Override:
    return replace(place, backend=candidate.backend, config_json=candidate.config_json)


def _at(place: Override, overrides: Sequence[Override], spec: OpSpec) -> list[Override]:
    """Those that cover the same problems. Pins of one bucket may differ, so one of this very shape is meant alone."""
    named = [override for override in overrides if override.shape == place.shape]
    if named and place.kind == "pin":
        return named

    def extent(override: Override) -> object:
        return override.problem and (override.problem.traits, spans_of(spec, override))

    return [override for override in overrides if extent(override) == extent(place)]


def _choices(catalog: Catalog, spec: OpSpec, place: Override, target: Target) -> list[Candidate]:
    """That of its shape. For ranges, those of the tuned problems inside, if there are any."""
    largest = place.ends[-1]
    tuned = [tuning.problem for tuning in catalog.ladder(largest, target).points if place.up_to]
    inside = [problem for problem in tuned if covers(spec, place, problem, target)]
    offers = [next(catalog.offers(problem, target)) for problem in inside or [largest]]
    if not (candidates := sorted({offer.candidate for offer in offers if offer.match != "default"})):
        raise UsageError(f"{largest} gets the default on {target.gpu}, and the last resort cannot be banned")
    return candidates


def _store(spec: OpSpec, overrides: Sequence[Override], path: Path) -> None:
    with Writer(path) as writer:
        writer.declare(spec)
        writer.decide(overrides)


def _first(candidates: Iterable[Candidate], backend: str | None, knobs: Config) -> Candidate | None:
    return next((candidate for candidate in candidates if candidate.is_like(backend, knobs)), None)


def _legal(problem: Problem, target: Target) -> list[Candidate]:
    return registry.load(problem.op).candidates(problem, target) if problem.op in registry.names() else []
