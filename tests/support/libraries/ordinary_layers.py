"""A library of everyday calls, on small contiguous tensors."""

import torch
from torch.nn import functional as F


def halve(image):
    return F.avg_pool2d(image, 2, ceil_mode=True)


def smooth(signal):
    return F.avg_pool1d(signal, 8, stride=1)


def project(points, matrix):
    return points @ matrix


def pool_volume(volume):
    return F.max_pool3d(volume, 2)


def denoise(x):
    return F.hardshrink(x)


def positive_part(x):
    return torch.where(x > 0, x, -torch.ones_like(x))


def dense(x, weight):
    return F.linear(x, weight)


def normalize(image):
    channels = image.shape[1]
    return F.batch_norm(image, torch.zeros(channels), torch.ones(channels))


def blur(image, kernel):
    return F.conv2d(image, kernel)


def to_unit_range(x):
    return x / x.max()


def pad_depth(volume):
    return F.pad(volume, (0, 0, 0, 0, 1, 1))


def column_sums(volume):
    return volume.sum(-2)


def safe_log(x):
    return x.clamp(min=0.0).clamp(min=1e-7).log()


def spectrum(matrices):
    return torch.linalg.svdvals(matrices)


def thumbnail(image):
    return F.adaptive_max_pool2d(image, 3)
