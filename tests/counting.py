"""Counting calls in a process that has no torch, and so starts at once."""

from tunedb.core.records import Problem
from tunedb.workloads.tally import Call, Tally

COUNTING = "from counting import call\n"  # the first line of such a program


def call(op, times=1, match="default", **shape):
    sizes = tuple((name, value) for name, value in shape.items() if type(value) is int)
    traits = tuple((name, value) for name, value in shape.items() if type(value) is not int)
    count = Tally({Call(Problem(op, sizes, traits), match): 1}).count
    for _ in range(times):
        count()
