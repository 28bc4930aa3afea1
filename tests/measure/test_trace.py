"""The lineage of tensors, on real aten calls."""

import pytest
import torch

from auditbot.worker.bench import Refused
from auditbot.worker.trace import Lineage, Trace, WorkLimit


def test_a_mark_goes_to_views_and_to_what_is_computed_from_them():
    lineage = Lineage(lambda tensor: tensor.is_floating_point())
    with Trace(lambda call: lineage.follow(call, lambda _: call.name)):
        ones, zeros = torch.ones(4), torch.zeros(4)
        total = ones[1:].sum() + zeros
        counted = total.long().float()
    assert [lineage.first_mark([each]) for each in (total, zeros, counted)] == ["ones", "zeros", "_to_copy"]
    assert lineage.ancestors([total]) >= set(lineage.nodes([ones, zeros]))
    assert lineage.ancestors([counted]) == {lineage.node(counted)}


def test_a_later_tensor_at_the_same_address_has_no_mark():
    lineage, memory = Lineage(), bytearray(16)
    first = torch.frombuffer(memory, dtype=torch.float32)
    lineage.node(first).mark = "first"
    assert lineage.first_mark([first[2:]]) == "first"
    del first
    assert lineage.first_mark([torch.frombuffer(memory, dtype=torch.float32)]) is None


def test_a_call_runs_once_whether_or_not_the_listener_runs_it():
    total = torch.zeros(())
    for listener in (lambda call: None, lambda call: [call.run(), call.run()]):
        with Trace(listener):
            total.add_(1)
    assert total == 2


def test_a_wide_window_over_a_large_image_is_refused_before_it_runs():
    def convolve(size):
        with WorkLimit(1.5):
            return torch.conv2d(torch.rand(1, 3, size, size), torch.rand(15, 1, 33, 33), groups=3).shape

    assert convolve(64) == (1, 15, 32, 32)
    with pytest.raises(Refused, match="GB of work"):
        convolve(256)
