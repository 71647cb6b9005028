"""Ops that write into an argument."""

import pytest
import torch
import writing_ops
from helpers import query
from writing_ops import add_into, append, sneaky

import tunedb
from tunedb import TunedbError, UsageError

pytestmark = pytest.mark.torch


def operands(device="cpu", n=8):
    return (
        torch.ones(16, n, device=device),
        torch.arange(2.0 * n, device=device).view(2, n),
        torch.tensor([5, 3], device=device),
    )


def test_the_schema_says_what_is_written():
    assert [arg.name for arg in append.overload._schema.arguments if arg.is_write] == ["cache"]
    torch.library.opcheck(append.overload, operands())
    torch.library.opcheck(add_into.overload, (torch.ones(8), torch.ones(8)))


def test_every_call_writes_once_and_autograd_hears_of_it(device):
    total, x = torch.zeros(100, device=device), torch.ones(100, device=device)
    for call in [add_into] * 4 + [torch.ops.toy.add_into] * 4:
        version = total._version
        assert call(total, x) is None
        assert total._version > version
    assert total.eq(8).all()
    with torch.inference_mode():
        add_into(fresh := torch.zeros(100, device=device), x)
    assert fresh.eq(1).all()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_graph_keeps_the_writes_and_their_order(device, backend):
    def step(cache, rows, places):
        before = cache.sum()
        append(cache, rows, places)  # its result is not used
        add_into(cache[5], rows[1])
        return before, append(cache[8:], rows, places), cache.sum()

    compiled = torch.compile(step, backend=backend, fullgraph=True, dynamic=True)
    ours, theirs = operands(device), operands(device)
    torch.testing.assert_close(compiled(*ours), step(*theirs))
    assert torch.equal(ours[0], theirs[0])
    assert not ours[0].eq(1).all()


@pytest.mark.parametrize("op", [sneaky, writing_ops.sneaky_with_a_fake])
def test_an_undeclared_write_works_in_eager_and_is_an_error_when_compiled(op):
    op(total := torch.zeros(8), torch.ones(8))
    assert total.eq(1).all()
    with pytest.raises(Exception, match=r"writes into total without declaring it.*mutates=\["):
        torch.compile(lambda total, x: op(total, x), backend="aot_eager", dynamic=True)(total, torch.ones(8))


def test_candidates_are_checked_and_timed_on_restored_inputs(db, device):
    [result] = tunedb.tune("add_into", "n=1000", db=db, device=device).results
    rows = query(db, "SELECT json_extract(config, '$.fault') AS fault, failure FROM timings WHERE failure NOT NULL")
    assert {row["fault"]: row["failure"] for row in rows} == {
        "twice": "wrong",
        "nothing": "wrong",
        "into x": "overrun",
        "past the end": "overrun",
    }
    assert result.time_us > 0


def test_a_result_is_checked_beside_the_write(db, device):
    [result] = tunedb.tune("append", "n=64", db=db, device=device).results
    assert (result.config, result.failed) == ({"sign": 1}, 1)


def test_the_tuner_names_the_way_out_of_an_undeclared_write(db):
    assert tunedb.tune("sneaky", "n=8", db=db, device="cpu").results[0].backend is None
    assert "`mutates`" in query(db, "SELECT reason FROM timings")[0]["reason"]


def test_autocast_leaves_the_written_argument_in_place():
    total = torch.zeros(8)
    with torch.autocast("cpu"):
        add_into(total, torch.full((8,), 1.001))
    assert total.eq(1).all()  # x was rounded to bfloat16


def test_no_gradient_passes_through_a_write_in_silence():
    cache, rows, places = operands()
    cache = 2 * cache.requires_grad_()
    assert torch.equal(append(cache, rows, places), rows.sum(1))
    with pytest.raises(TunedbError, match="writes into an argument"):
        cache.sum().backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"mutates": ["y"]}, "its tensor parameters are total, x"), ({"mutates": "total", "backward": print}, "both")],
)
def test_a_wrong_declaration_is_explained(options, message):
    with pytest.raises(UsageError, match=message):
        writing_ops.adding("refused", **options)(add_into.reference)
