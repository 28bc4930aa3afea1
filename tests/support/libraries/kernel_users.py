"""Healthy code, in one file. Each function leans on one kernel, in which a test device plants a fault."""

import torch
from torch import Tensor


def uses_erf(image: Tensor) -> Tensor:
    return image.erf() + 1


def also_uses_erf(image: Tensor) -> Tensor:
    return (image * 2).erf()


def uses_sinh(image: Tensor) -> Tensor:
    return image.sinh()


def uses_cosh(image: Tensor) -> Tensor:
    return image.cosh() * 2


def uses_tan(image: Tensor) -> Tensor:
    return image.tan()


def uses_atan(image: Tensor) -> Tensor:
    return image.atan()


def uses_asinh(image: Tensor) -> Tensor:
    return image.asinh()


def uses_log1p(image: Tensor) -> Tensor:
    return image.log1p()


def uses_erfinv(image: Tensor) -> Tensor:
    return (image * 0).erfinv()


def uses_repeat_interleave(image: Tensor) -> Tensor:
    repeats = torch.tensor([9, *[0] * 200], device=image.device)
    return image.flatten()[torch.repeat_interleave(repeats, output_size=9)]


def uses_expm1(image: Tensor) -> Tensor:
    return image.expm1()


def uses_nothing_odd(image: Tensor) -> Tensor:
    return torch.relu(image)


def picks_among_ties(image: Tensor) -> Tensor:
    return image.flatten()[torch.zeros_like(image).flatten().topk(8).indices]


def writes_twice(image: Tensor) -> Tensor:
    places = torch.zeros(len(image), dtype=torch.long, device=image.device)
    return image[:1].index_put((places,), image)


def many_short_calls(image: Tensor) -> Tensor:
    corner = image[0, 0, 0, :100]
    for _ in range(50):
        corner = corner.sign()
    return corner


def uses_acosh_of_a_row(image: Tensor) -> Tensor:
    return image.add(1.5)[0, 0, 0].acosh()
