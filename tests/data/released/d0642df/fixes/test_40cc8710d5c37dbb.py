import pytest
import torch
import kornia

device = "mps"
pytestmark = pytest.mark.skipif(not getattr(torch, device).is_available(), reason=f"needs {device}")


def run(device):
    torch.manual_seed(0)
    input = torch.randn(1, 3, 32, 32).to(device)
    module = kornia.augmentation.RandomShear((-15.0, 20.0), p=1.0).to(device)
    result = module(input)
    return result


def test_randomshear():
    result, expected = run(device), run("cpu")
    assert result.dim() == expected.dim()
    assert result.isfinite().all()
