"""A kernel under `tunedb.autotune`: a config for each key, chosen at its first call and then kept."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from triton.runtime.autotuner import Autotuner

from ...core import settings
from ...core.errors import UsageError
from ...core.records import Candidate
from ...workloads import call_counts
from .. import devices, serving, torch_adapter, triton_adapter
from .call import Checking, KernelCall
from .identity import Identity, Naming, candidates_of
from .launcher import Launch, Launcher
from .replay import recorder

log = logging.getLogger("tunedb")


class Options(NamedTuple):
    """The arguments that `tunedb.autotune` adds to Triton's."""

    naming: Naming = Naming()
    default: Mapping[str, Any] = {}
    checking: Checking = Checking()


class Chosen(NamedTuple):
    config: Any
    launch: Launch
    tally: Callable[[], None] | None


class Kernel(Autotuner):  # type: ignore[misc]
    """Triton's autotuner with another `run`. Its pruning, hooks and `warmup` are Triton's own."""

    tunedb_options = Options()

    def __init__(self, *args: Any, **keywords: Any) -> None:
        self._chosen: dict[Any, Chosen] = {}
        self._said: set[str] = set()
        Autotuner.__init__(self, *args, **keywords)

    @property
    def configs(self) -> Any:
        if torch_adapter.is_compiling():
            self._say_once(
                "is traced by torch.compile, which benchmarks its configs and reads no database. "
                "Launch it inside a torch.library.custom_op to have it looked up at run time"
            )
        return self._configs

    @configs.setter
    def configs(self, configs: Any) -> None:
        self._configs = configs
        self.clear()

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if type(self) is not Kernel:  # a library's subclass may have its own `run`
            return partial(self.run, grid=grid, warmup=False)
        return partial(self._run, grid, False)

    @torch_adapter.hidden_from_dynamo
    def run(self, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
        return self._run(grid, warmup, *args, **keywords)

    @torch_adapter.hidden_from_dynamo
    def _run(self, grid: Any, warmup: bool, /, *args: Any, **keywords: Any) -> Any:
        key = self._identity.key(*args, **keywords)
        if chosen := self._chosen.get(key):
            self.best_config, launch, tally = chosen
            try:
                compiled = launch(args, keywords, grid, warmup)
            except triton_adapter.UNFIT:  # with another value of a constexpr that is not in the key
                pass
            else:
                if tally:
                    tally()
                return compiled
        with serving.lock:
            return self._choose_and_launch(key, args, keywords, grid, warmup)

    def clear(self) -> None:
        """Forget which config each key got."""
        self._chosen.clear()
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
        if len(self._configs) == 1:  # as in Triton, there is then nothing to prune or to choose
            self.best_config = config = self._configs[0]
            self._keep(key, only := Chosen(config, self._launcher.prepare(key[0], config), None))
            return only.launch(args, keywords, grid, warmup)
        call = self._call(key, args, keywords, grid, warmup)
        problem, target, policy = call.problem, devices.target_at(key[0]), settings.policy()
        tuned = not warmup and serving.tune_if_asked(problem, target, call.offers(target, serving.rows()), call, key[0])
        if policy.replay and not warmup:
            recorder.record(call, self, policy.replay)

        def use(candidate: Candidate) -> tuple[Launch, Any]:
            self.best_config = config = call.configs[candidate]
            if tuned:
                self._reset(self._launcher.named(args, keywords | config.all_kwargs(), grid))
            launch = self._launcher.prepare(key[0], config)
            return launch, launch(args, keywords, grid, warmup)

        choose = serving.first_usable if warmup else serving.serve
        offer, (launch, compiled) = choose(
            problem, target, call.offers(target, serving.rows()), use, triton_adapter.UNFIT
        )
        if not warmup:
            if tally := call_counts.counter(problem):
                tally()
            self._keep(key, Chosen(call.configs[offer.candidate], launch, tally))
        quiet = tuned or policy.disabled or policy.replay or offer.match != "default"
        if not quiet and not any(ladder.points for ladder, _ in call.ladders(target, serving.rows())):
            self._say_once(f"is not tuned, and runs its default config. Run: {serving.how_to_tune(problem)}")
        return compiled

    def _call(
        self, key: Sequence[Any], args: Sequence[Any], keywords: dict[str, Any], grid: Any, warmup: bool
    ) -> KernelCall:
        _, default, checking = self.tunedb_options
        legal = candidates_of(self._pruned(args, keywords | {"grid": grid, "warmup": warmup}))
        for config in legal.values():
            if both := keywords.keys() & config.all_kwargs().keys():
                raise UsageError(f"Conflicting meta-parameters: {', '.join(sorted(both))} is set by the configs too")
        configs = dict(sorted(legal.items(), key=lambda item: not default.items() <= item[1].all_kwargs().items()))
        op, problem = self._identity.problem(key, next(iter(configs)), serving.rows())
        # The tuner restores the arguments itself, so Triton's own hooks are needed only inside another's benchmark.
        do_bench = triton_adapter.own_benchmark(self)
        checking = checking._replace(
            zeroed=() if self.user_defined_pre_hook else self.reset_to_zero,
            pre_hook=self.pre_hook if do_bench or self.user_defined_pre_hook else None,
            post_hook=self.post_hook if do_bench or self.user_defined_post_hook else None,
            do_bench=do_bench,
        )
        grids = dict.fromkeys(configs, grid)
        return KernelCall(self._identity, op, problem, self._launcher, args, keywords, configs, grids, checking)

    def _keep(self, key: Sequence[Any], chosen: Chosen) -> None:
        if len(self._chosen) >= serving.MAX_PLANS:
            del self._chosen[next(iter(self._chosen))]
        self._chosen[key] = chosen

    def _reset(self, named: dict[str, Any]) -> None:
        """What Triton does to the real arguments once it has tuned."""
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
