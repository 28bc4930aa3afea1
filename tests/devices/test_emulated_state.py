"""Checkpoints and seeds on the emulator, which test suites use and sweeps do not."""

import io

import pytest
import torch
from torch import nn

from auditbot.devices.emulated.device import EmulatedMps


@pytest.fixture(autouse=True)
def emulated():
    with EmulatedMps().active():
        yield


@pytest.mark.parametrize(
    ("saved_on", "map_location", "expected"),
    [("cpu", "mps", "mps"), ("cpu", torch.device("mps"), "mps"), ("mps", "cpu", "cpu"), ("mps", None, "mps")],
)
def test_a_checkpoint_loads_where_it_is_asked_to(saved_on, map_location, expected):
    module, file = nn.Linear(2, 2).to(saved_on), io.BytesIO()
    torch.save({"model": module.state_dict(), "more": [module.bias, 3]}, file)
    file.seek(0)
    loaded = torch.load(file, map_location=map_location)
    assert loaded["model"]["weight"].device.type == loaded["more"][0].device.type == expected
    assert loaded["model"]["weight"].tolist() == module.weight.tolist()
    assert loaded["more"][0].requires_grad


def test_the_device_can_be_seeded():
    def draw(seed):
        torch.mps.manual_seed(seed)
        return torch.rand(3, device="mps").tolist()

    assert draw(1) == draw(1) != draw(2)
