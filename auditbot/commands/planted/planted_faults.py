"""A small library with one known fault in each op. `auditbot doctor` sweeps it, to check a machine."""

import torch
from torch import Tensor


def healthy(image: Tensor) -> Tensor:
    return torch.nn.functional.avg_pool2d(image, 2).sigmoid()


def adds_a_cpu_tensor(image: Tensor) -> Tensor:
    return image + torch.ones(image.shape[-1])


def multiplies_by_a_cpu_matrix(image: Tensor) -> Tensor:
    planes = image[:, 0, :4, :4]
    return torch.baddbmm(planes, planes, torch.ones(planes.shape))


def returns_elsewhere(image: Tensor) -> Tensor:
    return image.cpu() * 2


def widens_to_float64(image: Tensor) -> Tensor:
    return image.double().mean().float()


def has_a_wrong_branch(image: Tensor) -> Tensor:
    return image * (2 if image.is_cpu else 3)


def reads_each_row(image: Tensor) -> Tensor:
    return image * sum(float(row[0]) for row in image[0, 0])


def overflows_in_half(image: Tensor) -> Tensor:
    return (image * 1000).square().sqrt()


def needs_one_layout(image: Tensor) -> Tensor:
    return image.view(-1) * 2
