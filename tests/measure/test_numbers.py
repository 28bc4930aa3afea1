"""The rules that turn raw values and times into verdicts."""

import pytest
import torch

from auditbot.config import load_config
from auditbot.records.verdicts import PASS
from auditbot.worker.judge.numbers import judge
from auditbot.worker.measure.timing import verdict

CONFIG = load_config()
REFERENCE = torch.linspace(0, 1, 1000, dtype=torch.float64)
CPU = REFERENCE.float()


def judged(device, *noisy):
    return judge("result", device, CPU, CONFIG.values, lambda: [REFERENCE, *noisy])


def test_a_gross_error_is_wrong_and_rounding_is_not():
    assert judged(CPU + 0.01).wrong.device_error == pytest.approx(0.01, rel=1e-3)
    assert judged(CPU + 1e-5) == PASS


def test_an_error_that_input_noise_also_makes_is_not_wrong():
    assert judged(CPU + 0.01, CPU + 0.001) == PASS


def test_one_value_on_a_threshold_is_unknown():
    assert "threshold" in judged(CPU.index_fill(0, torch.tensor([3]), 1)).unknown.detail


@pytest.mark.parametrize("device", [CPU * torch.nan, CPU[:-1], CPU.half()])
def test_nan_and_another_shape_or_dtype_are_wrong(device):
    assert judged(device).wrong.device_error is None


@pytest.mark.parametrize(
    ("cpu", "device", "expected"),
    [
        ([1.0], [2.0], "slower"),
        ([1, 1, 1, 1, 1, 9], [2, 2, 2, 2, 2, 2], "slower"),
        ([1, 1, 1], [1.2, 1.2, 1.3], "not slower"),
        ([1, 1.5, 2], [1.5, 2, 3], "unclear"),
    ],
)
def test_the_verdict_of_a_timing(cpu, device, expected):
    assert verdict(cpu, device, CONFIG.timing) == expected
