"""A suite to replay. No call has an unusual layout, and only the signal is large."""

import ordinary_layers as layers
import torch

torch.manual_seed(0)
IMAGE, VOLUME, MATRIX = torch.rand(2, 3, 5, 5), torch.rand(2, 1, 4, 4, 4), torch.randn(4, 4)
KERNEL, POINTS = torch.rand(2, 3, 3, 3), torch.randn(24, 4)
LOUD_THEN_SILENT = torch.cat([3.4e6 * torch.rand(18_000), torch.zeros(64)]).reshape(1, 1, -1)


def test_images():
    layers.halve(IMAGE)
    layers.normalize(IMAGE)
    layers.blur(IMAGE, KERNEL)
    layers.thumbnail(IMAGE)
    layers.to_unit_range(IMAGE)


def test_volumes():
    layers.pool_volume(VOLUME)
    layers.pad_depth(VOLUME)
    layers.column_sums(VOLUME)


def test_matrices():
    layers.project(POINTS, MATRIX)
    layers.dense(POINTS, MATRIX)
    layers.spectrum(IMAGE)
    layers.denoise(MATRIX)
    layers.positive_part(MATRIX)
    layers.safe_log(MATRIX)


def test_signals():
    layers.smooth(LOUD_THEN_SILENT)
