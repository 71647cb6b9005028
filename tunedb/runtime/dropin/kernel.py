"""A kernel under `tunedb.autotune`: a config for each key, chosen at its first call and then kept."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from triton.runtime.autotuner import Autotuner

from ... import recording, settings
from ...errors import UsageError
from ...records import Buckets
from .. import serving, torch_adapter, triton_adapter
from .call import Call
from .identity import Identity
from .launcher import Launch, Launcher

log = logging.getLogger("tunedb")

Reference = Callable[[dict[str, Any]], Mapping[str, torch.Tensor]]


class Chosen(NamedTuple):
    config: Any
    launch: Launch
    tally: Callable[[], None] | None


class Kernel(Autotuner):  # type: ignore[misc]
    """Triton's autotuner with another `run`. Its pruning, hooks and `warmup` are Triton's own."""

    _name: str | None = None
    _buckets: Mapping[str, Buckets] = {}
    _interpolate = True
    _default: Mapping[str, Any] = {}
    _reference: Reference | None = None
    _tolerance: float | None = None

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

    @cached_property
    def _launcher(self) -> Launcher:
        return Launcher(self.fn)

    @cached_property
    def _identity(self) -> Identity:
        serving.remember_to_forget(self)
        options = self._name, self._buckets, self._interpolate
        return Identity(self.base_fn, self.keys or (), *options, self._launcher.device_index)

    def _named(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments as hooks take them."""
        return {**dict(zip(self.arg_names, args, strict=False)), **keywords}

    def _is_default(self, config: Any) -> bool:
        return bool(self._default.items() <= config.all_kwargs().items())

    def _pruned(self, args: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        self.nargs: dict[str, Any] | None = self._named(args, {})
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
        call = Call(self, key, args, keywords | {"grid": grid, "warmup": warmup})
        tuned, errors = not warmup and self._tune(call), []
        for offer in call.offers():
            serving.refuse_miss(call.problem, call.target, offer)
            self.best_config = config = call.configs[offer.candidate]
            if tuned:
                self._reset(self._named(args, call.keywords | config.all_kwargs()))
            launch, compiles = self._launcher.prepare(call.index, config), triton_adapter.Binary.compiles
            try:
                compiled = launch(args, keywords, grid, warmup)
            except triton_adapter.UNFIT as error:
                log.info("%s: cannot use %s, trying the next: %s", call.problem, offer.candidate, error)
                errors.append(error)
                continue
            finally:
                serving.count(call.problem.op, "compiles", triton_adapter.Binary.compiles - compiles)
            if not warmup:
                serving.announce(call.problem, offer)
                if tally := recording.counter(call.problem):
                    tally()
                self._keep(key, Chosen(config, launch, tally))
            if offer.match == "default" and not call.has_rows and not tuned and not settings.policy().disabled:
                self._say_once(f"is not tuned, and runs its default config. Run: {serving.how_to_tune(call.problem)}")
            return compiled
        raise errors[0]

    def _keep(self, key: Sequence[Any], chosen: Chosen) -> None:
        if len(self._chosen) >= serving.MAX_PLANS:
            del self._chosen[next(iter(self._chosen))]
        self._chosen[key] = chosen

    def _tune(self, call: Call) -> bool:
        """Whether any config was tried."""
        if not serving.first_try_at_tuning(call.problem, call.target):
            return False
        if not settings.policy().job and next(call.offers()).match not in serving.MISSES:
            return False
        from ...tuner import on_demand  # the one call back up the layers

        timed = on_demand.tune_kernel(call)
        serving.count(call.problem.op, "benchmarks", timed)
        serving.reread()
        return timed > 0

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
