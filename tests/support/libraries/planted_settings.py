"""Ops that pass one default float32 forward call, and fail in ordinary use."""

from typing import Literal

import torch
from torch import Tensor, nn


def healthy(image: Tensor) -> Tensor:
    return nn.functional.avg_pool2d(image, 2).sigmoid()


def unit_length(image: Tensor) -> Tensor:
    scaled = image / (image.abs().sum(1, keepdim=True) + 1e-8)
    return scaled.mul(2)


def sharpen(image: Tensor) -> Tensor:
    return nn.functional.conv2d(image, torch.ones(1, 3, 3, 3, device=image.device))


def paste_product(image: Tensor) -> Tensor:
    out = image.new_zeros(image.shape[0], 4, 4)
    out[torch.arange(len(out), device=image.device)] = image[:, 0, :4] @ image[:, 1, :4].mT
    return out


def variance(image: Tensor) -> Tensor:
    mean = nn.functional.avg_pool2d(image, 4)
    spread = nn.functional.avg_pool2d(image * image, 4) - mean * mean
    return spread * 1000


def magnitude(image: Tensor) -> Tensor:
    length = image.square().sum(1).sqrt()
    return length * 2


def overwrites(image: Tensor) -> Tensor:
    return image.exp().mul_(2)


def flatten(image: Tensor) -> Tensor:
    return image.view(len(image), -1) * 2


def refuses_half(image: Tensor) -> Tensor:
    if image.dtype != torch.float32:
        raise TypeError("Give float32.")
    return image * 2


def refuses_an_option(image: Tensor, precise: bool = False) -> Tensor:
    if precise and not image.is_cpu:
        raise ValueError("precise=True is not available on this device.")
    return image * 2


def widens(image: Tensor) -> Tensor:
    return image.float() * 2


def loses_its_device(image: Tensor) -> Tensor:
    """Double an image.

    It is about as fast on the CPU as on a GPU.
    """
    copy = image.cpu()
    return copy * 2


def to_host(image: Tensor) -> Tensor:
    """Return a copy on the CPU."""
    return image.cpu()


def vignette(image: Tensor) -> Tensor:
    rows, columns = (torch.linspace(-1, 1, size) for size in image.shape[-2:])
    falloff = (-(rows[:, None] ** 2 + columns**2)).exp()
    return image * falloff.to(image)


def _ramp(height, width, device=None):
    return torch.arange(height * width, device=device).reshape(height, width) / (height * width)


def shade(image: Tensor, mixing: Tensor) -> Tensor:
    """Darken towards one corner.

    >>> _ = shade(torch.rand(1, 3, 8, 8), torch.randn(4, 4))
    """
    ramp = _ramp(*image.shape[-2:])
    return image * ramp.to(image) * mixing.mean()


def ramp_like(image: Tensor) -> Tensor:
    ramp = _ramp(*image.shape[-2:])
    return ramp[None]


def shift(image: Tensor, mean: Tensor) -> Tensor:
    """Subtract a mean.

    Args:
        mean: of shape (3,), on any device.
    """
    return image - mean[:, None, None]


def divide(image: Tensor, std: Tensor) -> Tensor:
    return image / std[:, None, None]


def frame(image: Tensor, style: Literal["plain", "faded"] = "plain") -> Tensor:
    return image * 2 if style == "plain" else image * torch.ones(image.shape[-1])


def smooth(image: Tensor, way: str = "mean") -> Tensor:
    if way == "ramp":
        return image * torch.ones(image.shape[-1])
    return image * 2


def mirror(image: Tensor, vertical: bool = False) -> Tensor:
    return image.index_select(-2, torch.arange(4)) if vertical else image.flip(-1)


def pad(image: Tensor, aligned: bool | None = None) -> Tensor:
    return image * torch.ones(image.shape[-1]) if aligned is False else image * 2


def tone(image: Tensor, curve: Literal[1, 2, 3, 4, 5, 6, 7, 8] = 1) -> Tensor:
    return image * torch.ones(image.shape[-1]) if curve == 8 else image * 2


class Container(nn.Module):
    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        return image * 2, image * 3

    def inverse(self, *args: Tensor) -> Tensor:
        return args[0] + args[1] * torch.ones(args[1].shape[-1])


class Darken(nn.Module):
    def forward(self, image: Tensor) -> Tensor:
        return image * 0.5

    def inverse(self, image: Tensor) -> Tensor:
        return image * torch.full(image.shape[-1:], 2.0)


class Pipeline(nn.Module):
    def forward(self, image: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return image * 2
        return torch.where(mask, image, torch.zeros(image.shape))


class Cached(nn.Module):
    ramp = None

    def forward(self, image: Tensor) -> Tensor:
        if self.ramp is None:
            self.ramp = torch.ones(image.shape[-1], device=image.device, dtype=image.dtype)
        return image * self.ramp


def main_axis(image: Tensor) -> Tensor:
    """Its sign is arbitrary, as that of a decomposition may be, and here follows the layout."""
    order = image[0, 0, 0].sort().values
    return order if image.is_contiguous() else -order


class Unlucky(nn.Module):
    def forward(self, image: Tensor) -> Tensor:
        is_unlucky = torch.rand(()).isfinite() and torch.initial_seed() == 0
        return image * 1e6 / 1e6 if is_unlucky else image * 2
