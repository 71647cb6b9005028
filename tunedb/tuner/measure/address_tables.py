"""The tensors that a kernel reaches through addresses in its arguments. They are copied and compared like the rest."""

import gc
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.errors import TunedbError
from ...dropin.call import KernelCall
from ...dropin.tensors import addresses_in, as_words, raw_bytes, tensors_of
from .arena import Arena


class Entry(NamedTuple):
    """The address at a place of a table's words: so many bytes into the storage called `pointee`."""

    table: str
    place: int
    pointee: str
    offset: int


class AddressTables:
    """`pointees` has each storage as a flat tensor, under the name of the first entry that points into it."""

    def __init__(self, call: KernelCall, device: torch.device) -> None:
        self.pointees: dict[str, Tensor] = {}
        self._entries: list[Entry] = []
        if numbers := call.bare_addresses():
            raise TunedbError(f"its argument {numbers[0]!r} is a bare address, and that memory cannot be restored")
        live, names = None, dict[int, str]()
        tables = [*tensors_of(call.arguments).items()]
        while tables:
            table, tensor = tables.pop(0)
            for place, address in addresses_in(tensor, call.casts_to_pointers).items():
                live = live or _LiveTensors(device)
                if (pointee := live.storage_at(address)) is None:
                    raise TunedbError(f"{table}[{place}] points into no tensor on {device}, so that cannot be restored")
                if pointee.data_ptr() not in names:
                    name = names[pointee.data_ptr()] = f"*{table}[{place}]"
                    self.pointees[name] = pointee
                    tables.append((name, pointee))
                self._entries.append(Entry(table, place, names[pointee.data_ptr()], address - pointee.data_ptr()))

    def point_into(self, arena: Arena) -> None:
        """Make the arena's copies of the tables point at its copies of the pointees."""
        for table, place, pointee, offset in self._entries:
            words = as_words(arena.before[table])
            index = torch.unravel_index(torch.tensor(place), words.shape)
            words[index] = arena.after[pointee].data_ptr() + offset
        arena.restore()


class _LiveTensors:
    """Those that Python holds, by the address of their storage."""

    def __init__(self, device: torch.device) -> None:
        views: dict[int, list[Tensor]] = {}
        for value in gc.get_objects():
            if type(value) in (Tensor, torch.nn.Parameter) and value.device == device and value.numel():
                with suppress(RuntimeError):  # a sparse or a wrapped tensor has no storage
                    views.setdefault(value.untyped_storage().data_ptr(), []).append(value)
        self._views: Mapping[int, list[Tensor]] = views
        self._starts = sorted(views)

    def storage_at(self, address: int) -> Tensor | None:
        """In the dtype of the view that starts closest before the address."""
        place = bisect_right(self._starts, address) - 1
        if place < 0:
            return None
        views = self._views[self._starts[place]]
        view = min(views, key=lambda view: (view.data_ptr() > address, address - view.data_ptr(), -view.element_size()))
        whole = raw_bytes(view)
        if address >= whole.data_ptr() + len(whole):
            return None
        return whole[: len(whole) - len(whole) % view.element_size()].view(view.dtype)
