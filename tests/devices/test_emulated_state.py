"""Checkpoints and seeds on the emulator, which test suites use and sweeps do not."""

import copy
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


def test_a_parameter_is_one_on_the_device_too():
    layer = nn.Linear(2, 2)
    weight, expected = layer.weight, layer.weight.tolist()
    layer.to("mps")
    file = io.BytesIO()
    torch.save(layer.weight, file)
    file.seek(0)
    made = nn.Parameter(torch.ones(2, device="mps"))
    for each in (weight, made, nn.Parameter(made), copy.deepcopy(layer).weight, torch.load(file)):
        assert (type(each), each.device.type, each.requires_grad) == (nn.Parameter, "mps", True)
    layer(made).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=1).step()
    assert layer.cpu().weight is weight
    torch.testing.assert_close(weight, torch.tensor(expected) - 1)
    assert type(weight) is nn.Parameter


@pytest.mark.parametrize("make", [nn.Parameter, torch.Tensor.requires_grad_])
def test_assigning_data_moves_a_tensor_both_ways(make):
    tensor = make(torch.ones(2))
    tensor.note, kind = "kept", type(tensor)
    tensor.data = tensor.data.to("mps")
    assert (tensor.device.type, tensor.note, isinstance(tensor, kind)) == ("mps", "kept", True)
    (tensor * torch.full((2,), 3.0, device="mps")).sum().backward()
    assert (tensor.grad.device.type, tensor.grad.tolist()) == ("mps", [3, 3])
    with pytest.raises(RuntimeError, match="two devices"):
        tensor + torch.ones(2)
    tensor.data = tensor.data.cpu()
    assert (type(tensor), (tensor + torch.ones(2)).tolist(), tensor.grad.is_cpu) == (kind, [2, 2], True)


def test_a_subclass_stays_on_the_device():
    class Image(torch.Tensor):
        def doubled(self):
            return self * 2

    plain = torch.ones(2, device="mps", requires_grad=True)
    for image in (plain.as_subclass(Image), torch.ones(2).as_subclass(Image).to("mps")):
        doubled = image.doubled()
        assert (type(doubled), doubled.device.type, doubled.tolist()) == (Image, "mps", [2, 2])
        assert (type(doubled.cpu()), doubled.cpu().is_cpu) == (Image, True)
        assert not isinstance(image.as_subclass(torch.Tensor), Image)
        with pytest.raises(RuntimeError, match="two devices"):
            image + torch.ones(2)
    plain.as_subclass(Image).sum().backward()
    assert plain.grad.tolist() == [1, 1]


def test_its_own_stream_gives_other_numbers_and_leaves_those_of_the_cpu():
    def draws(*devices):
        torch.manual_seed(1)
        return [torch.rand(3, device=device).tolist() for device in devices]

    with EmulatedMps(has_own_stream=True).active():
        on_device, on_cpu = draws("mps", "cpu")
        assert [on_cpu, on_device] == draws("cpu", "mps")
        assert on_device != on_cpu
        state, first = torch.mps.get_rng_state(), torch.rand(3, device="mps").tolist()
        torch.mps.set_rng_state(state)
        assert torch.rand(3, device="mps").tolist() == first != on_device
