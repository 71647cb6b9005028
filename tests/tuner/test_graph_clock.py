"""The graph clock, on a made-up queue in which the host's calls take time too."""

import pytest
import torch

from tunedb.tuner.measure import clocks

FLUSH_US, GRAPH_US = 50, 500


class Queue:
    """The GPU starts each piece of work once the host has sent it and the one before has ended."""

    def __init__(self, call_us):
        self.call_us, self.host_us, self.gpu_us = call_us, 0, 0

    def send(self, work_us):
        self.host_us += self.call_us
        self.gpu_us = max(self.gpu_us, self.host_us) + work_us


class Graph:
    def __init__(self, queue, work_us):
        self.queue, self.work_us, self.replays = queue, work_us, 0

    def replay(self):
        self.replays += 1
        self.queue.send(self.work_us)


class Event:
    def __init__(self, queue):
        self.queue = queue

    def record(self):
        self.queue.send(0)
        self.at_us = self.queue.gpu_us

    def query(self):
        return self.queue.host_us >= self.at_us

    def synchronize(self):
        self.queue.host_us = max(self.queue.host_us, self.at_us)

    def elapsed_time(self, end):
        return (end.at_us - self.at_us) / 1e3


@pytest.mark.parametrize(("call_us", "replays"), [(5, 2), (80, 5)])
def test_no_host_time_is_timed_and_only_a_slow_host_costs_an_untimed_replay(monkeypatch, call_us, replays):
    queue = Queue(call_us)
    graph, events = Graph(queue, GRAPH_US), [[Event(queue), Event(queue)] for _ in range(2)]
    monkeypatch.setattr(clocks, "_graph_tools", lambda device: (Graph(queue, FLUSH_US), None, events))
    monkeypatch.setattr(clocks, "captured", lambda work, device: graph)
    sample = clocks.GraphClock(torch.device("cuda"), [()]).sampler(lambda: None, 10)
    assert sample(2) == [GRAPH_US / 10] * 2
    assert graph.replays == 3
    assert sample(2) == [GRAPH_US / 10] * 2
    assert graph.replays == 3 + replays
