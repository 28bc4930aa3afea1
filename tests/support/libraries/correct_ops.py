"""Ops that are correct, and that look like faults: host copies, own generators, NaN that is meant."""

import functools
import itertools
import random

import numpy as np
import torch
from torch import Tensor, nn

_calls = itertools.count()


def to_host(image: Tensor):
    """Return a copy of `image` (B, C, H, W) on the CPU."""
    return image.cpu()


def for_plot(image: Tensor):
    """Return `image` (B, C, H, W) in host memory, ready for matplotlib."""
    return image.detach().cpu().permute(0, 2, 3, 1)


def exact_mean(image: Tensor):
    """Mean of `image` (B, C, H, W), summed in float64 on the CPU, since MPS has no float64."""
    return image.cpu().double().mean((2, 3)).to(image.dtype).to(image.device)


def exact_cumsum(image: Tensor):
    """Integral of `image` (B, C, H, W). Deliberately computed in float64 on the CPU, which has it."""
    return image.cpu().double().cumsum(-1).to(image.dtype).to(image.device)


def guarded_double(image: Tensor):
    """`image` is (B, C, H, W)."""
    try:
        wide = image.double()
    except TypeError:
        wide = image.float()
    return wide.sum(-1).to(image.dtype)


def chunked(image: Tensor):
    """`image` is (B, C, H, W). Works in 256-row chunks to bound memory."""
    return torch.cat([c.sin() for c in image.split(256, dim=2)], 2)


@functools.lru_cache
def _ramp(n, device, dtype):
    return torch.linspace(0, 1, n, device=device, dtype=dtype)


def cached(image: Tensor):
    """`image` is (B, C, H, W)."""
    return image * _ramp(image.shape[-1], image.device, image.dtype)


class LazyRamp(nn.Module):
    """Keeps a ramp, and builds it again when the device changes."""

    def __init__(self):
        super().__init__()
        self._ramp = torch.linspace(0, 1, 2)

    def forward(self, image: Tensor):
        r = self._ramp
        if r.device != image.device or r.dtype != image.dtype or len(r) != image.shape[-1]:
            self._ramp = r = torch.linspace(0, 1, image.shape[-1], device=image.device, dtype=image.dtype)
        return image * r


def noise(image: Tensor):
    """`image` is (B, C, H, W)."""
    return image + torch.randn_like(image)


def python_random(image: Tensor):
    """Random gain. `image` is (B, C, H, W)."""
    return image * random.uniform(0.5, 2)


def numpy_rng(image: Tensor):
    """Random gain. `image` is (B, C, H, W)."""
    return image * float(np.random.default_rng().uniform(0.5, 2))


_RNG = random.Random(0)


def own_rng(image: Tensor):
    """Random gain, from the library's own stream. `image` is (B, C, H, W)."""
    return image * _RNG.uniform(0.5, 2)


def own_generator(image: Tensor, seed: int = 0):
    """Seeded noise that leaves the global generator alone. `image` is (B, C, H, W)."""
    g = torch.Generator(image.device).manual_seed(seed)
    return image + torch.randn(image.shape, generator=g, device=image.device, dtype=image.dtype)


def portable_noise(image: Tensor):
    """Noise is drawn on the CPU, so that a seed gives the same on every device. `image` is (B, C, H, W)."""
    return image + torch.randn(image.shape).to(image)


def scratch_like(image: Tensor):
    """Return an uninitialised buffer like `image` (B, C, H, W)."""
    return torch.empty_like(image)


def stamp(image: Tensor):
    """Return `image` (B, C, H, W) with a running frame number."""
    return image + 0, torch.tensor(next(_calls), device=image.device)


def double_(image: Tensor):
    """In place. `image` is (B, C, H, W)."""
    return image.mul_(2)


def relu_sigmoid_(image: Tensor):
    """In place, for inference. `image` is (B, C, H, W)."""
    return image.sigmoid_().mul_(2)


def rows(image: Tensor):
    """Yield the channels of `image` (B, C, H, W)."""
    yield from image.unbind(1)


def to_uint8(image: Tensor):
    """`image` is (B, C, H, W), in [0, 1]."""
    return (image * 255).round().clamp(0, 255).to(torch.uint8)


def invert_bits(image: Tensor):
    """Example:
    >>> invert_bits(torch.randint(0, 255, (2, 3, 4, 5), dtype=torch.uint8))
    """
    return ~image


def log_image(image: Tensor):
    """Natural log of `image` (B, C, H, W); zero gives -inf."""
    return image.log()


def nan_mask(image: Tensor):
    """NaN marks pixels of `image` (B, C, H, W) below one half."""
    return image.masked_fill(image < 0.5, float("nan"))


def lengths(image: Tensor):
    """Return `image` (B, C, H, W) packed as a sequence."""
    x = image.flatten(2).transpose(1, 2)
    return nn.utils.rnn.pack_padded_sequence(x, [x.shape[1]] * x.shape[0], batch_first=True)


def smallest_step(image: Tensor):
    """Return 1 where `image` (B, C, H, W) has its dtype's largest finite value, else that value."""
    return image.masked_fill(image < 0.5, torch.finfo(image.dtype).min)
