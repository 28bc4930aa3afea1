"""The emulator's rules, on real torch."""

import copy
import operator
import pickle
import subprocess
import sys
import warnings

import kornia
import pytest
import torch
from torch import nn

from auditbot.devices.emulated import kernels
from auditbot.devices.emulated.device import EmulatedMps
from auditbot.protocol.error_kinds import classify_error
from auditbot.records.verdicts import Reason
from tests.support.sweeping import needs_a_missing_kernel


@pytest.fixture(autouse=True)
def emulated():
    with EmulatedMps().active():
        yield


def on_device(*shape):
    return torch.rand(*shape, device="mps")


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.arange(3, device="mps"),
        lambda: torch.tensor([on_device(1)[0], 2.0], device=torch.device("mps")),
        lambda: torch.tensor(on_device(2)),
        lambda: on_device(2).new_ones(3),
        lambda: on_device(2) * torch.tensor(2.0, dtype=torch.float64),
        lambda: on_device(3, 3)[torch.tensor([0, 2])],
        lambda: on_device(3, 3)[:, (torch.tensor(0, device="mps"), torch.tensor(1, device="mps"))],
        lambda: on_device(2).copy_(torch.ones(2)),
        lambda: torch.rand(2, device="mps", generator=torch.Generator("mps")),
        lambda: torch.distributions.Uniform(on_device(1), on_device(1) + 2).sample((2,)),
        lambda: pickle.loads(pickle.dumps(on_device(2))),
        lambda: copy.deepcopy(nn.Linear(2, 2).to("mps")).weight,
        lambda: torch.linalg.pinv(on_device(3, 3)),
        lambda: torch.cat([torch.empty(0), on_device(2, 2)]),
        lambda: torch.bincount(on_device(3).long(), on_device(3).int()),
        lambda: torch.bincount(on_device(3).long(), on_device(3).half()),
        lambda: on_device(2).clamp_min(torch.tensor(0.5)),
        lambda: torch.lerp(on_device(2), on_device(2), torch.tensor(0.5)),
        lambda: torch.where(on_device(2) > 0, torch.tensor(1.0), torch.tensor(0.0)),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_mps_allows_stays_on_the_device(make):
    assert make().device == torch.device("mps:0")


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: on_device(3) + torch.ones(3), "same device"),
        (lambda: torch.stack([on_device(1)[0], torch.tensor(1.0)]), "same device"),
        (lambda: torch.tensor(1.0).add_(on_device(1)[0]), "same device"),
        (lambda: on_device(2).clamp(min=torch.tensor(0.5)), "same device"),
        (lambda: on_device(2).clamp_(max=torch.tensor(0.5)), "same device"),
        (lambda: torch.addcdiv(on_device(2), on_device(2), torch.tensor(2.0)), "same device"),
        (lambda: torch.lerp(on_device(2), torch.tensor(1.0), torch.tensor(0.5)), "same device"),
        (lambda: torch.cat([torch.empty(0, 2), on_device(2, 2)]), "same device"),
        (
            lambda: nn.functional.scaled_dot_product_attention(*on_device(3, 1, 2, 4, 8), dropout_p=0.5),
            "dropout",
        ),
        (lambda: torch.ones(3)[torch.tensor([0], device="mps")], "indices should be"),
        (lambda: nn.Conv2d(1, 1, 1)(on_device(1, 1, 2, 2)), "same device"),
        (lambda: torch.rand(2, device="mps", generator=torch.Generator()), "for generator"),
        (lambda: on_device(2).numpy(), "to numpy"),
        (lambda: on_device(2).double(), "float64"),
        (lambda: on_device(2).sum(dtype=torch.float64), "float64"),
        pytest.param(
            lambda: torch.channel_shuffle(on_device(1, 2, 2), 2),
            "'aten::channel_shuffle' is not currently implemented",
            marks=needs_a_missing_kernel,
        ),
    ],
)
def test_what_mps_refuses_is_refused(call, text):
    with pytest.raises((RuntimeError, TypeError), match=text):
        call()


@pytest.mark.parametrize(
    "make",
    [
        lambda: on_device(2, 2).to_sparse(),
        lambda: on_device(2, 2).to_sparse_csr(),
        lambda: torch.eye(2).to_sparse().to("mps"),
        lambda: torch.sparse_coo_tensor(on_device(1, 2).long(), on_device(2), (3,)),
        lambda: torch.sparse_coo_tensor([[0]], [1.0], (3,), device="mps"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_sparse_tensor_is_no_missing_kernel(make):
    with pytest.raises(NotImplementedError) as raised:
        make()
    assert classify_error(raised.value) == Reason.NOT_EMULATED


def test_the_lengths_of_a_ctc_loss_may_stay_on_the_cpu(monkeypatch):
    monkeypatch.setenv("PYTORCH_ENABLE_MPS_FALLBACK", "1")  # Before torch 2.14 there is no kernel.
    scores, targets = on_device(5, 2, 4).log_softmax(-1).requires_grad_(), on_device(2, 2).long() + 1
    with warnings.catch_warnings(action="ignore"):
        nn.functional.ctc_loss(scores, targets, torch.tensor([5, 5]), torch.tensor([2, 2])).backward()
    assert scores.grad.is_mps


def test_a_program_may_ask_about_its_mac():
    torch.mps.seed()
    torch.accelerator.empty_cache()
    assert torch.backends.mps.get_name().startswith("Apple")
    assert [torch.backends.mps.is_macos_or_newer(major, 0) for major in (14, 99)] == [True, False]


LIKE_A_MACOS_BUILD = """
import warnings, torch
from auditbot.devices.emulated import device, kernels
own = torch.library.Library("aten", "FRAGMENT")
with warnings.catch_warnings(action="ignore"):
    for name in ("empty.memory_format", "embedding_renorm_"):
        own.impl(name, torch.library.fallthrough_kernel, "MPS")
torch.library._impls.clear()  # There, C++ has registered them.
torch.set_warn_always(True)
warnings.simplefilter("error")
with device.EmulatedMps().active():
    assert torch.empty(1, device="mps").is_mps
assert kernels.falls_back("embedding_renorm_")
"""


def test_the_kernels_of_a_macos_build_cause_no_warning_and_hide_no_fallback():
    done = subprocess.run([sys.executable, "-c", LIKE_A_MACOS_BUILD], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_views_and_in_place_changes_of_shape():
    tensor = torch.zeros(2, 3, device="mps")
    tensor[0].add_(1)
    tensor.unsqueeze_(0)
    assert tensor.shape == (1, 2, 3)
    assert tensor.tolist() == [[[1, 1, 1], [0, 0, 0]]]


def test_a_network_trains_as_on_the_cpu():
    on_cpu = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 1))
    moved, image = copy.deepcopy(on_cpu), torch.rand(2, 1, 4, 4)
    weight = moved[0].weight
    moved.to("mps")(image.to("mps")).sum().backward()
    on_cpu(image).sum().backward()
    assert moved[0].weight is weight
    torch.testing.assert_close(weight.grad.cpu(), on_cpu[0].weight.grad)


def test_a_module_moves_although_something_holds_its_weight():
    module = nn.Linear(2, 2)
    module.doubled = module.weight * module.weight
    assert module.to("mps").weight.is_mps


def test_the_default_device():
    torch.set_default_device("mps")
    try:
        assert torch.tensor([1.0]).is_mps
        assert nn.Linear(2, 2).weight.is_mps
    finally:
        torch.set_default_device(None)


def test_svd_falls_back_only_while_its_kernel_is_missing():
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert torch.linalg.svd(on_device(3, 3))[0].is_mps
    assert bool(caught) == (kernels.support("_linalg_svd.U")[0] == "missing")


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="other FFT libraries word it otherwise")
def test_what_only_the_cpus_fft_refuses_is_no_fault_of_mps():
    spectrum = torch.view_as_complex(on_device(5, 2).half())
    with pytest.raises(NotImplementedError) as raised:
        torch.fft.irfft(spectrum)
    assert classify_error(raised.value) == Reason.NOT_EMULATED


def test_the_table_is_read_by_whole_keys_and_through_delegates():
    assert kernels.support("add.Tensor")[0] == "native"
    assert kernels.support("any.dims")[0] != "missing"
    assert kernels.support("linear_backward")[0] == "native"
    assert kernels.support("mkldnn_linear")[0] == "missing"
    assert kernels.support("reshape")[0] == "implicit"


def test_a_library_that_picks_the_best_device_gets_mps():
    assert kornia.core.utils.get_cuda_or_mps_device_if_available().type == "mps"
    assert torch.accelerator.current_accelerator().type == "mps"


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"])
@pytest.mark.parametrize("order", [1, -1])
def test_an_operator_that_would_give_float64_is_a_fault_of_the_dtype(name, order):
    operands = [on_device(1)[0], torch.tensor(2.0, dtype=torch.float64)]
    with pytest.raises(TypeError) as raised:
        getattr(operator, name)(*operands[::order])
    assert "DeviceTensor" not in str(raised.value)
    assert classify_error(raised.value) == "unsupported-dtype"


def test_quantiles_need_no_float64():
    assert on_device(9).quantile(0.5).is_mps
    assert torch.nanquantile(on_device(9), 0.25).is_mps


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (
            lambda: nn.functional.conv2d(on_device(1, 1, 4, 4).long(), on_device(1, 1, 2, 2).long()),
            "Floating",
        ),
        (lambda: nn.functional.linear(on_device(2, 2).int(), on_device(2, 2).int()), "non-float"),
        (lambda: on_device(1).view([1] * 17), "dimensions <= 16"),
    ],
)
def test_the_limits_inside_kernels_hold(make, words):
    with pytest.raises(RuntimeError, match=words):
        make()


def test_a_copy_into_float64_on_the_cpu_goes_as_in_the_installed_torch():
    ones = torch.ones(2, device="mps")
    if torch.__version__ >= "2.15":
        with pytest.raises(RuntimeError, match="Undefined type Double"):
            ones.to("cpu", torch.float64)
    else:
        assert ones.to("cpu", torch.float64).sum() == (0 if torch.__version__ >= "2.14" else 2)


def test_autocast_casts_as_on_mps_and_not_as_a_composite_does_inside():
    wide, half = on_device(1, 2, 4, 8), on_device(1, 2, 4, 8).half()
    attend = nn.functional.scaled_dot_product_attention
    with torch.autocast("mps", dtype=torch.float16):
        results = [attend(wide, wide, half), attend(half, half, half), wide @ half.mT, half.exp()]
    assert [result.dtype for result in results] == [*[torch.float16] * 3, torch.float32]
