"""Small image ops."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__version__ = "1"


def add_grain(image: Tensor, seed: int = -1):
    """Adds noise; a seed of 0 or more makes it repeatable. `image` is (B, C, H, W)."""
    generator = torch.Generator().manual_seed(seed) if seed >= 0 else None
    noise = torch.randn(image.shape, generator=generator)
    if generator is not None:
        noise = noise.to(image)
    return image + 0.1 * noise


def row_moment(image: Tensor):
    """First moment of each row. `image` is (B, C, H, W)."""
    columns = torch.arange(image.shape[-1], dtype=torch.float32, device=image.device)
    if image.shape[-1] > 512:
        return (image * columns).sum(-1)
    return image @ columns


def frame_times(image: Tensor, start: float = 0.0):
    """Seconds since the first frame, at 25 fps. `image` is (B, C, H, W)."""
    times = torch.arange(image.shape[0], dtype=torch.float64) / 25
    if start:
        stamps = times + start
        times = (stamps - stamps[0]).float()
    return times.to(image.device)


def expose(image: Tensor, gain: Tensor):
    """Multiplies by a gain, one in all or one per column. `image` is (B, C, H, W).

    Example:
        >>> expose(torch.rand(2, 3, 4, 5), torch.ones(5))
    """
    return image * gain


def subtract_black(image: Tensor, level: Tensor):
    """Subtracts the black level. `image` is (B, C, H, W).

    Example:
        >>> subtract_black(torch.rand(2, 3, 4, 5), torch.zeros(5))
    """
    return (image - level).clamp(min=0)


def mask_rows(image: Tensor, lengths: Tensor):
    """Hides rows past each length; long scans are packed. `image` is (B, C, H, W).

    Example:
        >>> mask_rows(torch.rand(2, 3, 4, 5), torch.tensor([4, 2]))
    """
    rows = image.mean(1)
    if rows.shape[1] > 256:
        return nn.utils.rnn.pack_padded_sequence(rows, lengths, batch_first=True).data
    keep = torch.arange(rows.shape[1], device=image.device) < lengths[:, None]
    return rows * keep[..., None]


_WINDOWS = {}


def _window(image):
    width = image.shape[-1]
    if width not in _WINDOWS:
        _WINDOWS[width] = torch.hann_window(width)
    return _WINDOWS[width]


def taper(image: Tensor, strength: float = 1.0):
    """Fades the left and right edges. `image` is (B, C, H, W)."""
    window = _window(image)
    if strength == 0:
        return image
    return image * (1 - strength + strength * window)


def vignette(image: Tensor):
    """Darkens the left side. `image` is (B, C, H, W), a tensor or nested lists."""
    falloff = torch.linspace(0.5, 1.0, len(image[0][0][0]))
    return torch.as_tensor(image) * falloff


def mix_columns(image: Tensor):
    """Averages the columns. `image` is (B, C, H, W); label maps are counted."""
    weights = torch.ones(image.shape[-1], device=image.device)
    if image.dtype in (torch.bool, torch.uint8):
        return (image * weights.cumsum(0)).sum(-1)
    return image @ weights / image.shape[-1]


def _flat(image):
    return image.view(image.shape[0], -1)


def peak(image: Tensor):
    """Largest value of each image. `image` is (B, C, H, W)."""
    return _flat(image).amax(1)


def clip_(image: Tensor, limit: float = 10.0):
    """Clips in place. `image` is (B, C, H, W)."""
    try:
        _flat(image).clamp_(max=limit)
    except RuntimeError:
        image.clamp_(max=limit)
    return image


def gamma_curve(image: Tensor, points: int = 8):
    """Scales by the mean of a gamma curve. `image` is (B, C, H, W)."""
    knots = torch.linspace(0, 1, points)
    if points > 64:
        return image * torch.dot(knots, knots**1.2).div(points).expand(image.shape[-1])
    return image * float((knots.numpy() ** 2.2).mean())


class Saturate(nn.Module):
    """Converts to a share of the sensor's full well."""

    def __init__(self, electrons: float = 100.0):
        super().__init__()
        self.well = torch.full((1, 1, 1, 1), electrons)

    def forward(self, image: Tensor):
        """`image` is (B, C, H, W)."""
        return image / self.well


class RunningLevel(nn.Module):
    """Weights an image and counts the calls."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))
        self.weights = torch.full((1, 1, 1, 1), 0.5)

    def __enter__(self):
        # Each session starts with fresh statistics.
        for stat in self.buffers():
            stat.zero_()
        return self

    def __exit__(self, *exc):
        return False

    def forward(self, image: Tensor):
        """`image` is (B, C, H, W)."""
        self.calls += 1
        return image * self.weights


class Contrast(nn.Module):
    """Stretches about a pivot."""

    def __init__(self, amount: float = 2.0):
        super().__init__()
        self.amount = amount
        self.pivot = torch.full((1, 1, 1, 1), 0.5)

    def get_config(self):
        return {k: v for k, v in vars(self).items() if not k.startswith("_") and k != "training"}

    def forward(self, image: Tensor):
        """`image` is (B, C, H, W)."""
        return (image - self.pivot) * self.amount + self.pivot


class Fade(nn.Module):
    """Fades by a level that a scheduler may update in place."""

    def __init__(self, level: Tensor | None = None):
        super().__init__()
        self.level = torch.ones(1, 1, 1, 1) if level is None else level

    def forward(self, image: Tensor):
        """`image` is (B, C, H, W)."""
        return image * self.level


class Smooth(nn.Module):
    """Box blur."""

    def __init__(self):
        super().__init__()
        self.kernel = torch.full((1, 1, 3, 3), 1 / 9)

    def forward(self, image: Tensor):
        """`image` is (B, C, H, W)."""
        channels = image.shape[1]
        return F.conv2d(image, self.kernel.expand(channels, 1, 3, 3), padding=1, groups=channels)


def column_profile(image: Tensor, history: Tensor):
    """Appends the column means to a history. `image` is (B, C, H, W).

    Example:
        >>> column_profile(torch.rand(2, 3, 4, 5), torch.zeros(1, 5))
    """
    row = image.mean((0, 1, 2))[None]
    if len(history) >= 100:
        # Long histories stay on the host.
        row = row.cpu()
    return torch.cat([history, row])


class _Camera:
    def __init__(self, response=None):
        self.response = torch.ones(1, 1, 1, 1) if response is None else response


class Develop(nn.Module):
    """Applies a camera's response, a tensor or a number."""

    def __init__(self, response=None):
        super().__init__()
        self.camera = _Camera(response)

    def forward(self, image: Tensor):
        """`image` is (B, C, H, W)."""
        return image * self.camera.response


def checksum(image: Tensor, modulus: int = 0):
    """Sum of the 8-bit pixel values, exact with a modulus. `image` is (B, C, H, W)."""
    pixels = (image * 255).round()
    if modulus:
        pixels = pixels.cpu()
    total = pixels.to(torch.float64).sum()
    return total % modulus if modulus else total


def random_flip(image: Tensor, p: float = 0.5):
    """Flips each image with chance `p`. `image` is (B, C, H, W)."""
    draws = torch.rand(image.shape[0])
    if image.shape[0] >= 32:
        # Large batches flip only the chosen images.
        out = image.clone()
        chosen = torch.arange(image.shape[0])[draws < p]
        out[chosen] = image[chosen].flip(-1)
        return out
    return torch.where((draws < p).view(-1, 1, 1, 1), image.flip(-1), image)
