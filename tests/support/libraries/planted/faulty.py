import os
import time

import torch
from torch import Tensor, nn

from planted.healthy import blend, brighten


def blend_with_ramp(image: Tensor) -> Tensor:
    ramp = torch.linspace(0, 1, image.shape[-1])
    return blend(image, ramp)


def mirror(image: Tensor) -> Tensor:
    return blend_with_ramp(image)


class Tint(nn.Module):
    """
    >>> Tint(torch.tensor([[[0.5]], [[0.2]], [[0.1]]]))(torch.rand(1, 3, 4, 4)).shape
    """

    def __init__(self, color: Tensor):
        super().__init__()
        self.color = color

    def forward(self, image: Tensor) -> Tensor:
        return blend(image, self.color)


def silent_check(image: Tensor) -> Tensor:
    offset = torch.ones(1)
    if offset.device != image.device:
        raise ValueError("bad input")
    return image + offset


def exact_mean(image: Tensor) -> Tensor:
    return image.double().mean().float()


def shuffle(image: Tensor) -> Tensor:
    return torch.channel_shuffle(image, 1).abs()


def singular_vectors(matrix: Tensor) -> Tensor:
    return torch.linalg.svd(matrix)[0]


def brighten_each(image: Tensor) -> Tensor:
    return torch.stack([torch.stack([_brighten_one(plane) for plane in sample]) for sample in image])


def _brighten_one(plane: Tensor) -> Tensor:
    low = plane.min()
    return ((plane - low) / (plane.max() - low)).clamp(0, 1)


def wrong_on_device(image: Tensor) -> Tensor:
    return _halve(image) + 1


def _halve(image: Tensor) -> Tensor:
    return image / (3 if image.device.type == "mps" else 2)


def drifts(image: Tensor) -> Tensor:
    return brighten(image * (0.5 if image.device.type == "mps" else 0.25))


def refuses(image: Tensor) -> Tensor:
    if image.device.type != "cpu":
        raise NotImplementedError("this op is not supported on mps")
    return image


def aborts(image: Tensor) -> Tensor:
    if image.device.type != "cpu":
        os.abort()
    return image


class Aborting(nn.Module):
    def forward(self, image: Tensor) -> Tensor:
        return aborts(image)


def hangs(image: Tensor) -> Tensor:
    if image.device.type != "cpu":
        time.sleep(3600)
    return image


class DoubleBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(1, dtype=torch.float64, device="cpu"))

    def forward(self, image: Tensor) -> Tensor:
        return image * self.gain.float()


def peaks(image: Tensor) -> Tensor:
    return torch.tensor([sample.max().item() for sample in image], device=image.device)
