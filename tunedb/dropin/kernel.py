"""A kernel under `tunedb.autotune`: a config for each key, chosen at its first call and then kept."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

from triton import knobs
from triton.runtime.autotuner import Autotuner

from ..core import callbacks, settings
from ..core.checks import Overrule
from ..core.errors import UsageError
from ..core.records import Candidate, Target, now
from ..runtime import devices, dynamo, serving, triton_adapter
from ..runtime.vetting import Vetting, seen_wrong
from . import tracing
from .call import Checking, KernelCall, overrule_of
from .identity import Identity, Naming, candidates_of
from .launcher import Launch, Launcher
from .replay import recorder
from .widened_kernel import WidenedKernel, has_widened_rows
from .widened_tuning import Author, is_wanted
from .widening.call import Listing
from .widening.space import combinations, config_of

log = logging.getLogger("tunedb")

STARTED = now()  # about when the process did


class KernelOptions(NamedTuple):
    """The arguments that `tunedb.autotune` adds to Triton's."""

    naming: Naming = Naming()
    default: Mapping[str, Any] = {}
    checking: Checking = Checking()
    overrules: Mapping[str, Overrule] = {}
    is_patched: bool = False
    widen: bool = False


class Chosen(NamedTuple):
    config: Any
    launch: Launch
    tally: Callable[[], None] | None
    stock_key: Any
    filed: Sequence[Any]  # holds what `cache` had under that key. Once a program changes that, the choice is void


class Kernel(Autotuner):  # type: ignore[misc]
    """Triton's autotuner with another `run`. Its pruning, hooks and `warmup` are Triton's own."""

    tunedb_options = KernelOptions()

    def __init__(self, *args: Any, **keywords: Any) -> None:
        self._begin()
        Autotuner.__init__(self, *args, **keywords)

    @staticmethod
    @dynamo.hidden_from_dynamo
    def adopt(autotuner: Any, kind: type, options: KernelOptions) -> bool:
        """Make one of Triton's a `kind` of ours, if it has widened rows or is to get them. It is asked only once."""
        with serving.lock:
            if not isinstance(autotuner, Kernel):
                if is_wanted(False) or has_widened_rows(autotuner.base_fn.__name__):
                    Kernel._begin(autotuner)
                    autotuner._configs, autotuner.__class__ = autotuner.configs, kind
                autotuner.tunedb_options = options
            return isinstance(autotuner, Kernel)

    def _begin(self) -> None:
        self._chosen: dict[Any, Chosen] = {}
        self._provisional: dict[Any, Chosen] = {}  # while a database is locked
        self._said: set[str] = set()
        self._filed: dict[Any, list[Any]] = {}  # our own entries in `cache`; several of our keys may share one

    @property
    def configs(self) -> Any:
        dynamo.steer_traced_launches()  # a tracer reads this before it comes to the launch
        if not dynamo.is_compiling():
            return self._configs
        with serving.lock:
            target = devices.target_at(self._launcher.current_device()())
            suspects = self._identity.ever_unsafe(serving.stored(), target)
        return [config for c, config in candidates_of(self._configs).items() if c not in suspects] or self._configs

    @configs.setter
    def configs(self, configs: Any) -> None:
        self._configs = configs
        self._chosen, self._provisional = {}, {}  # new dicts, since a tracer sets these on a shallow copy
        self.clear()

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if type(self) is not Kernel:  # a library's subclass may have its own `run`
            return partial(self.run, grid=grid, warmup=False)
        return partial(self._run, grid, False)

    @dynamo.hidden_from_dynamo
    def run(self, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
        return self._run(grid, warmup, *args, **keywords)

    @dynamo.hidden_from_dynamo
    def _run(self, grid: Any, warmup: bool, /, *args: Any, **keywords: Any) -> Any:
        key = self._identity.key(*args, **keywords)
        if (chosen := self._chosen.get(key)) and self.cache.get(chosen[3]) is chosen[4][0]:
            self.best_config, launch, tally, _, _ = chosen
            try:
                compiled = launch(args, keywords, grid, warmup)
            except triton_adapter.UNFIT:  # with another value of a constexpr that is not in the key
                pass
            else:
                if tally and not warmup:
                    tally()
                return compiled
        with serving.lock:
            return self._choose_and_launch(key, args, keywords, grid, warmup)

    def tunedb_traced(
        self, args: Sequence[Any], keywords: dict[str, Any], traced: Sequence[Any], grids: Sequence[Any]
    ) -> tuple[Sequence[int], dict[str, Any]]:
        """For a tracer, whose arguments hold no data: the places of the configs to keep, and other options."""
        places = self._narrowed(args, keywords, traced, grids)
        if places[1:] or not self._is_widened():
            return places, {}
        knobs, index = traced[places[0]].all_kwargs().items(), self._launcher.current_device()()
        config = next((config for config in self._configs if config.all_kwargs().items() <= knobs), None)
        return places, self._widened.traced(index, config, args, keywords, grids[places[0]]) if config else {}

    def _narrowed(
        self, args: Sequence[Any], keywords: dict[str, Any], traced: Sequence[Any], grids: Sequence[Any]
    ) -> Sequence[int]:
        with serving.lock:
            serving.catch_up()
            if not self._configs[1:] and not self._may_have_been_wrong():
                return range(len(traced))
            launch = tracing.TracedLaunch(args, keywords, traced, grids, self._launcher.current_device()())
            call = self._call(*launch.stand_ins(), None, self._configs)
            places, is_chosen = launch.narrowed(call, self._configs)
        if places[1:] and not (is_chosen or settings.policy().job or settings.policy().disabled):
            way = serving.how_to_tune(call.problem)
            self._say_once(f"is not tuned, so torch.compile benchmarks its configs. Run: {way}")
        return places

    def clear(self) -> None:
        """Forget which config each key got."""
        self._chosen.clear()
        self._provisional.clear()
        if "_identity" in vars(self):
            self._identity.clear()

    @cached_property
    def _launcher(self) -> Launcher:
        return Launcher(self.fn)

    @cached_property
    def _identity(self) -> Identity:
        serving.remember_to_forget(self)
        naming = self.tunedb_options.naming._replace(keys=[*(self.keys or ())])
        return Identity(self.base_fn, naming, self._launcher.current_device())

    @cached_property
    def _widened(self) -> WidenedKernel:
        def listed_call(args: Sequence[Any], keywords: dict[str, Any], grid: Any) -> KernelCall | None:
            if not self._configs[1:]:
                return None
            return self._call(args, keywords, grid, self._pruned(args, keywords | {"grid": grid, "warmup": False}))

        author = Author(self, self._checking, self.tunedb_options.widen, True, self._listing, listed_call)
        return WidenedKernel(self._launcher, self._identity, author)

    def _prepare(self, index: int, config: Any) -> Launch:
        """With the config that its list gives, or with whatever was found to beat that."""
        return (self._widened if self._is_widened() else self._launcher).prepare(index, config)

    def _is_widened(self) -> bool:
        name = self.tunedb_options.naming.name or self.base_fn.__name__
        is_widened = is_wanted(self.tunedb_options.widen) or has_widened_rows(name)
        return is_widened and triton_adapter.is_plain(self._launcher.kernel)

    def _listing(self, args: Sequence[Any], keywords: dict[str, Any], grid: Any) -> Listing:
        def kept(configs: Mapping[Candidate, Any]) -> list[Candidate]:
            """Pruning gets copies, since some change the configs that they keep."""
            if not self.early_config_prune:
                return [*configs]
            copies = [config_of(config.all_kwargs(), config.pre_hook) for config in configs.values()]
            named = dict(zip(self.arg_names, args, strict=False))
            left = self.early_config_prune([*self._configs, *copies], named, **keywords, grid=grid, warmup=False)
            knobs = {frozenset(config.all_kwargs().items()) for config in left}
            return [c for c, config in configs.items() if frozenset(config.all_kwargs().items()) in knobs]

        def completed(candidate: Candidate, config: Any) -> tuple[dict[str, Any], Any]:
            return self._launcher.completed(args, keywords | config.all_kwargs(), grid, False, None), grid

        return Listing(partial(combinations, self._configs), kept, completed)

    def _pruned(self, args: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        self.nargs: dict[str, Any] | None = dict(zip(self.arg_names, args, strict=False))
        try:
            configs = list(self.prune_configs(keywords))
        finally:
            self.nargs = None
        if not configs:
            raise UsageError(f"pruning left {self.base_fn.__name__} no config; `top_k` must keep at least one")
        return configs

    def _choose_and_launch(
        self, key: Sequence[Any], args: Sequence[Any], keywords: dict[str, Any], grid: Any, warmup: bool
    ) -> Any:
        serving.catch_up()
        if (chosen := self._provisional.get(key)) and self.cache.get(chosen.stock_key) is chosen.filed[0]:
            self.best_config = chosen.config
            with suppress(*triton_adapter.UNFIT):
                compiled = chosen.launch(args, keywords, grid, warmup)
                if chosen.tally and not warmup:
                    chosen.tally()
                return compiled
        stock_key = self._identity.stock_key(args, keywords) if self._configs[1:] else None
        if (given := self.cache.get(stock_key)) is self._filed.get(stock_key, [None])[0]:
            given = None
        # As in Triton, there is nothing to prune or to choose with one config, or where the program has filled `cache`.
        config = given if self._configs[1:] else self._configs[0]
        if config and not self._was_wrong(config, key[0], args, keywords):
            self.best_config, launch = config, self._prepare(key[0], config)
            tally = serving.counter(self._call(args, keywords, grid, [config]).problem) if given else None
            self._keep(key, Chosen(config, launch, tally, stock_key, [given]))
            compiled = launch(args, keywords, grid, warmup)
            if tally and not warmup:
                tally()
            return compiled
        return self._look_up_and_launch(key, stock_key, args, keywords, grid, warmup)

    def _may_have_been_wrong(self) -> bool:
        return bool(self._identity.stored_ops(serving.stored())) or any(seen_wrong.values())

    def _was_wrong(self, config: Any, index: int, args: Sequence[Any], keywords: dict[str, Any]) -> bool:
        """For any key."""
        if not self._may_have_been_wrong():
            return False
        suspects = self._vetting(self._call(args, keywords, None, self._configs), index).evidence.suspects
        return any(candidate in suspects for candidate in candidates_of([config]))

    def _vetting(self, call: KernelCall, index: int) -> Vetting:
        check = partial(callbacks.check_now, call, devices.device_at(index))
        return call.vetting(devices.target_at(index), self._configs, check)

    def _look_up_and_launch(
        self, key: Sequence[Any], stock_key: Any, args: Sequence[Any], keywords: dict[str, Any], grid: Any, warmup: bool
    ) -> Any:
        started, is_new = time.monotonic(), not warmup and stock_key not in self.cache
        call = self._call(args, keywords, grid, self._pruned(args, keywords | {"grid": grid, "warmup": warmup}))
        problem, target, policy = call.problem, devices.target_at(key[0]), settings.policy()
        is_due = not warmup and self._is_due(call, target)
        ladder, device = call.offers(target, serving.databases()), devices.device_at(key[0])
        tuned = not warmup and serving.tune_if_asked(problem, target, ladder, call, device, is_due=is_due)
        if policy.replay and not warmup:
            recorder.record(call, self, policy.replay)
        if is_due and (match := next(call.offers(target, serving.databases())).match) in serving.MISSES:
            # Nothing was stored. What this check finds wrong is held back below too.
            contenders = [call.configs[candidate] for candidate in self._vetting(call, key[0]).contenders()]
            if contenders[1:] and match == "default" and _triton_can_tune(call, key[0]):
                self.cache.pop(stock_key, None)  # or Triton would launch that
                serving.counter(problem)()
                return self._let_triton_tune(contenders, args, keywords, grid)

        def use(candidate: Candidate) -> tuple[Launch, Any]:
            self.best_config = config = call.configs[candidate]
            if is_new:
                self._reset(self._launcher.named(args, keywords | config.all_kwargs(), grid))
            launch = self._prepare(key[0], config)
            return launch, launch(args, keywords, grid, warmup)

        if warmup:
            ladder = call.offers(target, serving.databases())
            offer, (launch, compiled) = serving.first_usable(problem, target, ladder, use, triton_adapter.UNFIT)
        else:
            ladder = self._vetting(call, key[0]).vetted(call.offers(target, serving.databases()))
            offer, (launch, compiled) = serving.serve(problem, target, ladder, use, triton_adapter.UNFIT)
            tally = serving.counter(problem, offer)
            tally()
            filed = self._filed.setdefault(stock_key, [None])
            self.cache[stock_key] = filed[0] = call.configs[offer.candidate]
            self._keep(key, Chosen(filed[0], launch, tally, stock_key, filed))
        if is_new:
            self._announce(
                stock_key, call.timings(offer, target, serving.databases()), time.monotonic() - started, bool(tuned)
            )
        quiet = tuned or policy.disabled or policy.replay or offer.match != "default" or serving.is_provisional()
        if not quiet and not any(ladder.points for ladder, _ in call.ladders(target, serving.databases())):
            self._say_once(f"is not tuned, and runs its default config. Run: {serving.how_to_tune(problem)}")
        return compiled

    def _let_triton_tune(self, configs: list[Any], args: Sequence[Any], keywords: dict[str, Any], grid: Any) -> Any:
        """Among these configs. It fills `cache`."""
        listed, self._configs = self._configs, configs
        try:
            with triton_adapter.own_launches:
                return Autotuner.run(self, *args, grid=grid, warmup=False, **keywords)
        finally:
            self._configs = listed

    def _is_due(self, call: KernelCall, target: Target) -> bool:
        """Whether it is patched, and has no usable row.

        A process that began with none tunes each key, as Triton would. So do the other ranks of its job.
        """
        if not (self.tunedb_options.is_patched and settings.policy().tunes_patched):
            return False
        offer = next(call.offers(target, serving.databases()))
        if serving.is_provisional():
            return False
        is_fresh = all(tuning.run.is_since(STARTED) and not tuning.run.origin for tuning in offer.basis)
        return offer.match == "default" or (offer.match == "nearest" and is_fresh)

    def _announce(self, stock_key: Any, timings: dict[Any, list[float]], seconds: float, tuned: bool) -> None:
        """What Triton sets, prints and tells its listener at a key's first call."""
        self.configs_timings, self.bench_time = timings, seconds
        if listener := getattr(knobs.autotuning, "listener", None):
            found = {"key": stock_key, "best_config": self.best_config, "configs_timings": timings}
            listener(fn=self._launcher.kernel, **found, duration=seconds if tuned else None, cache_hit=not tuned)
        if knobs.autotuning.print:
            print(
                f"Triton autotuning for function {self.base_fn.__name__},\nwith key as {stock_key},\n"
                f"finished after {seconds:.2f}s,\nbest config selected: {self.best_config};"
            )

    def _call(self, args: Sequence[Any], keywords: dict[str, Any], grid: Any, pruned: Sequence[Any]) -> KernelCall:
        default, legal = self.tunedb_options.default, candidates_of(pruned)
        for config in legal.values():
            if both := keywords.keys() & config.all_kwargs().keys():
                raise UsageError(f"Conflicting meta-parameters: {', '.join(sorted(both))} is set by the configs too")
        configs = dict(sorted(legal.items(), key=lambda item: not default.items() <= item[1].all_kwargs().items()))
        op, problem = self._identity.problem(args, keywords, next(iter(configs)), serving.stored())
        grids, checking = dict.fromkeys(configs, grid), self._checking(problem.op)
        return KernelCall(self._identity, op, problem, self._launcher, args, keywords, configs, grids, checking)

    def _checking(self, op: str) -> Checking:
        """The tuner restores the arguments itself, so Triton's own hooks are needed only inside another's benchmark."""
        do_bench = triton_adapter.own_benchmark(self)
        return self.tunedb_options.checking._replace(
            overrule=overrule_of(op, self.tunedb_options.overrules),
            zeroed=() if self.user_defined_pre_hook else self.reset_to_zero,
            pre_hook=self.pre_hook if do_bench or self.user_defined_pre_hook else None,
            post_hook=self.post_hook if do_bench or self.user_defined_post_hook else None,
            do_bench=do_bench,
        )

    def _keep(self, key: Sequence[Any], chosen: Chosen) -> None:
        kept = self._provisional if serving.is_provisional() else self._chosen
        if len(kept) >= serving.MAX_PLANS:
            del kept[next(iter(kept))]
        kept[key] = chosen

    def _reset(self, named: dict[str, Any]) -> None:
        """What Triton does to the real arguments at a key's first call, once it has tuned."""
        if self.user_defined_pre_hook:
            self.pre_hook(named, reset_only=True)
        else:
            for name in self.reset_to_zero:
                if named.get(name) is not None:
                    named[name].zero_()

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("the kernel %s %s", self.base_fn.__name__, message)


def _triton_can_tune(call: KernelCall, index: int) -> bool:
    """It needs no copy of the arguments and no database, but cannot restore what is written through addresses."""
    has_clock = not devices.is_capturing() if index >= 0 else bool(call.checking.do_bench)
    return has_clock and not call.reaches_other_memory()
