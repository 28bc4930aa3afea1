"""Ops that pass on small arrays between 0 and 1, each beside one that does the same and is right."""

import torch
from torch import Tensor, nn


def project(points_3d: Tensor, camera_matrix: Tensor) -> Tensor:
    """`points_3d` is (B, N, 3).

    >>> _ = project(torch.rand(2, 16, 3) + 1, torch.eye(3).repeat(2, 1, 1))
    """
    scaled = (points_3d[..., None, :] * camera_matrix[:, None]).sum(-1)
    return scaled[..., :2] / scaled[..., 2:]


def project_well(points_3d: Tensor, camera_matrix: Tensor) -> Tensor:
    """>>> _ = project_well(torch.rand(2, 16, 3) + 1, torch.eye(3).repeat(2, 1, 1))"""
    return project(points_3d.float(), camera_matrix.float()).to(points_3d.dtype)


def compose(K: Tensor, R: Tensor) -> Tensor:
    """>>> _ = compose(torch.eye(3)[None], torch.eye(3)[None])"""
    return K @ R


def move(points: Tensor, R: Tensor) -> Tensor:
    """>>> _ = move(torch.rand(1, 8, 3), torch.eye(3)[None])"""
    return points @ R.to(points).mT


def chain(R1: Tensor, R2: Tensor) -> Tensor:
    """>>> _ = chain(torch.eye(3)[None], torch.eye(3)[None])"""
    return R1 @ R2  # The result has the dtype that autocast gives it.


def blur(image: Tensor) -> Tensor:
    """Autocast moves it by as much as it moves `compose`."""
    return nn.functional.conv2d(image, image.new_full((1, image.shape[1], 3, 3), 0.037))


def centre_on(points: Tensor, camera_matrix: Tensor) -> Tensor:
    """>>> _ = centre_on(torch.rand(1, 8, 2), torch.eye(3)[None])"""
    narrowed = points.to(camera_matrix.dtype)
    return (narrowed - camera_matrix[:, None, :2, 2]).to(points.dtype)


def right_half(image: Tensor) -> Tensor:
    columns = torch.arange(image.shape[-1] // 2, image.shape[-1] - 1, device=image.device).to(image.dtype)
    return image[..., columns.long().clamp(max=image.shape[-1] - 1)]


def relative_contrast(image: Tensor) -> Tensor:
    row_mean = image.mean(-1, keepdim=True).clamp(min=0.01)
    level = torch.where(image > 0, image / row_mean, 1) * row_mean
    energy = level.pow(4)
    return energy / energy.sqrt()


def detached_gain(image: Tensor) -> Tensor:
    frozen = image.detach()
    return frozen * 2


def scale_by(image: Tensor, factor: Tensor) -> Tensor:
    """>>> _ = scale_by(torch.rand(1, 3, 8, 8), torch.tensor(0.5))"""
    gain = factor.item()
    return image * gain


def preview(image: Tensor) -> Tensor:
    """The result has no gradient."""
    return image.detach() * 2


def quantize(image: Tensor) -> Tensor:
    return (image * 255).round() / 255


def distance_to(image: Tensor, target: Tensor) -> Tensor:
    return (image - target.detach()).square().mean()


def late_nan(image: Tensor) -> Tensor:
    brightness = image.mean(1)
    return _root(brightness * brightness)


def _root(values):
    root = values.sqrt()
    return root + 1


def keep_bright(image: Tensor) -> tuple[Tensor, ...]:
    red = image[:, 0][image[:, 0] > 0.5]
    green = image[:, 1][image[:, 0] > 0.5]
    blue = image[:, 2][image[:, 0] > 0.5]
    return red.sum(), green.sum(), blue.sum()


def keep_each(image: Tensor) -> tuple[Tensor, ...]:
    return tuple(plane[plane > 0.5].sum() for plane in image.unbind(1))


def flood(image: Tensor) -> Tensor:
    """Grow the bright pixels to the right, through all that are not nearly black."""
    found, grown = None, image > 0.6
    while found is None or not torch.equal(found, grown):
        found = grown
        grown = found | (
            nn.functional.pad(found, (1, 0))[..., :-1] & (image > 0.01) & (image < 0.6) & _even(image)
        )
    return found


def _even(image):
    return (image - image.roll(1, -1)).abs() < 0.2


def through_numpy(image: Tensor) -> Tensor:
    """Its helper tensor is meant for the CPU, and a default device takes it along."""
    return image * float(torch.linspace(0, 1, 4).numpy().sum())


def add_ramp(image: Tensor, device: torch.device | None = None) -> Tensor:
    return image + torch.arange(image.shape[-1], device=device, dtype=image.dtype) / image.shape[-1]


def create_random_images(camera_matrix: Tensor) -> Tensor:
    """>>> _ = create_random_images(torch.eye(3)[None])"""
    return torch.rand(len(camera_matrix), 3, 16, 16)
