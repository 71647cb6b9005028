"""How the steps of a product are shared among the SMs. The kernel's own functions run here as plain Python."""

from collections import defaultdict
from random import Random
from types import FunctionType, SimpleNamespace

import pytest

stretches = pytest.importorskip("tunedb_kernels.quant.stretches")

from tunedb_kernels.primitives import locate  # noqa: E402
from tunedb_kernels.tensors import cdiv  # noqa: E402


def as_python(program, programs):
    language = SimpleNamespace(
        program_id=lambda _: program[0],
        num_programs=lambda _: programs,
        where=lambda condition, first, second: first if condition else second,
        minimum=min,
        maximum=max,
        cdiv=cdiv,
    )
    scope = {"gl": language, "tl": language, "BAND": stretches.BAND.value, "TALL": stretches.TALL.value}
    for name, value in {**vars(stretches), "locate": locate}.items():
        if hasattr(value, "fn"):
            scope[name] = FunctionType(value.fn.__code__, scope)
    return SimpleNamespace(**scope)


def pieces_by_tile(way, programs):
    """Also checks that a program leaves sums once at most, before it waits for any, and says so when it does."""
    program, found = [0], defaultdict(list)
    kernel = as_python(program, programs)
    for program[0] in range(programs):
        own, events = kernel.own_work(way), []
        for turn in range(own[0]):
            row, column, first, last, opener = kernel.piece(turn, own, way)
            found[row, column].append((first, last, program[0], opener))
            if last < way.steps:
                events.append("leaves")
            elif first:
                events.append("waits")
        assert events in ([], ["leaves"], ["waits"], ["leaves", "waits"])
        assert ("leaves" in events) == kernel.ends_within_a_tile(way)
    return found


def test_each_step_is_taken_once_and_a_tile_is_finished_by_the_last_of_its_neighbouring_programs():
    draw = Random(0)
    for _ in range(150):
        m, n, k = (int(2 ** draw.uniform(5, top)) for top in (11, 13, 15))
        tile, sms = draw.choice(stretches.TILES), draw.choice([1, 7, 114, 132])
        for way in stretches.ways(m, n, k, tile, sms):
            found = pieces_by_tile(way, stretches.programs_for(way, sms))
            rows, columns = cdiv(m, tile.height), cdiv(n, tile.width)
            assert found.keys() == {(row, column) for row in range(rows) for column in range(columns)}
            for pieces in found.values():
                firsts, lasts, programs, openers = zip(*pieces, strict=True)
                assert (*firsts, cdiv(k, 128)) == (0, *lasts)
                assert all(first < last for first, last in zip(firsts, lasts, strict=True))
                assert [*programs] == [*range(openers[-1], programs[-1] + 1)]
                assert len(programs) <= 32  # a lane of one warp waits for each
