"""The pytest plugin of replay.py. It seeds and repeats tests, and has the mode that only counts calls."""

import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from auditbot.protocol.isolation import refuse_other_hosts
from auditbot.worker.aten import Watcher


class Counter(Watcher):
    calls = 0

    def on_call(self, op, args, kwargs):
        self.calls += 1
        return op(*args, **kwargs)


def pytest_addoption(parser):
    refuse_other_hosts()
    parser.addoption("--repeats", type=int, default=1)
    parser.addoption("--seconds-to")
    parser.addoption("--count-calls", action="store_true")


def pytest_generate_tests(metafunc):
    metafunc.parametrize("repeat", range(metafunc.config.getoption("repeats")), indirect=True)


@pytest.fixture(autouse=True)
def repeat(request):
    # So that outcomes can be compared. Each repeat draws other numbers, as a longer suite would.
    torch.manual_seed(getattr(request, "param", 0))


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    started = time.process_time()
    result = yield
    Path(session.config.getoption("seconds_to")).write_text(str(time.process_time() - started))
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with Counter() if item.config.getoption("count_calls") else nullcontext():
        return (yield)
