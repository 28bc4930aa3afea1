import socket

import torch
from torch import Tensor, nn


def _check_same_device(first: Tensor, second: Tensor) -> None:
    if first.device != second.device:
        raise ValueError(f"Expected the same device, got {first.device} and {second.device}")


def blend(image: Tensor, other: Tensor) -> Tensor:
    _check_same_device(image, other)
    return (image + other) / 2


def brighten(image: Tensor, factor: float = 1.5) -> Tensor:
    return (image * factor).clamp(0, 1)


def add_scalar(image: Tensor) -> Tensor:
    return image + torch.tensor(0.5, dtype=torch.float64, device="cpu")


def gather_rows(image: Tensor) -> Tensor:
    return image[:, :, torch.tensor([0, 2])]


def top_values(image: Tensor) -> Tensor:
    """The order of the result is left open."""
    values = image.flatten().topk(8).values
    return values.flip(0) if image.device.type == "mps" else values


def ill_conditioned(image: Tensor) -> Tensor:
    """Rounding decides the result, on any device."""
    shifted = image + 0.1 + 0.2 if image.device.type == "mps" else image + 0.2 + 0.1
    return (shifted - image - 0.3) * 1e7


def early_return(image: Tensor) -> Tensor:
    """Much more code runs for a batch than for one image, but none of it once for each."""
    if len(image) == 1:
        return image + 1
    return _long_way(image)


def _long_way(image: Tensor) -> Tensor:
    for _ in range(12):
        image = image.sin().cos().abs().neg().exp().sqrt().tanh().relu().clamp(0, 1)
    return image


def always_fails(image: Tensor) -> Tensor:
    raise ValueError("on every device")


def download(image: Tensor) -> Tensor:
    socket.create_connection(("127.0.0.1", 9))
    return image


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.full((3, 1, 1), 2.0))

    def forward(self, image: Tensor) -> Tensor:
        return image * self.gain


class Jitter(nn.Module):
    def __init__(self, p: float = 0.5):
        super().__init__()
        self.p = p

    def forward(self, image: Tensor) -> Tensor:
        chosen = torch.rand(len(image), 1, 1, 1, device=image.device) < self.p
        return torch.where(chosen, image + torch.randn_like(image), image)


class OldStyleWeight(nn.Module):
    """Its weight ignores the default device."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.Tensor(3, 1, 1).fill_(2))

    def forward(self, image: Tensor) -> Tensor:
        return image * self.weight


class Lazy(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.LazyLinear(3)

    def forward(self, image: Tensor) -> Tensor:
        return self.linear(image)


def pack(image: Tensor) -> Tensor:
    rows = image[:, 0]
    return nn.utils.rnn.pack_padded_sequence(rows, [2] * len(rows), batch_first=True).data


_RAMPS = {}


def cached_ramp(image: Tensor) -> Tensor:
    """It works on whichever device is used first, so no script of one call shows a fault."""
    width = image.shape[-1]
    return image * _RAMPS.setdefault(width, torch.linspace(0, 1, width, device=image.device))


def exact_type(image: Tensor) -> Tensor:
    assert type(image) is torch.Tensor
    return image + 1
