"""Standing in for vLLM's functions, and checking first that they are the ones that the plug-in was written for."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from pkgutil import resolve_name
from typing import Any, NamedTuple


class Hook(NamedTuple):
    """`owner.name` takes these `parameters`. `wrapper` is called in its place, with it and then its arguments.

    With no wrapper, the plug-in only calls it. With no parameters, any will do.
    """

    owner: str
    name: str
    parameters: str | None
    wrapper: Callable[..., Any] | None = None

    def __str__(self) -> str:
        return f"{self.owner.replace(':', '.')}.{self.name}"


def differences(hooks: Iterable[Hook]) -> Iterator[str]:
    for hook in hooks:
        try:
            function = getattr(resolve_name(hook.owner), hook.name)
        except (ImportError, AttributeError):
            yield f"{hook} is missing"
            continue
        if hook.parameters is None:
            continue
        found = ", ".join(inspect.signature(function).parameters)
        if found != hook.parameters:
            yield f"{hook} takes ({found})"


def install(hook: Hook) -> None:
    if hook.wrapper is None:
        return
    owner, wrapper = resolve_name(hook.owner), hook.wrapper
    stock = getattr(owner, hook.name)

    @wraps(stock)
    def hooked(*args: Any, **named: Any) -> Any:
        return wrapper(stock, *args, **named)

    is_static = isinstance(inspect.getattr_static(owner, hook.name), staticmethod)
    setattr(owner, hook.name, staticmethod(hooked) if is_static else hooked)
