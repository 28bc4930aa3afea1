import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from auditbot.protocol import error_kinds
from auditbot.records.verdicts import Reason

SAMPLES = json.loads((Path(__file__).parent.parent / "data" / "device-errors.json").read_text())
OUR_KIND = {
    "unsupported-argument": "missing-op",
    "out-of-memory": Reason.OUT_OF_MEMORY,
    "not-a-finding": Reason.MACHINE,
}
# Their text reads like any other error. We meet one only where the CPU passed, and then it is a crash.
TOLD_ONLY_FROM_CONTEXT = (
    "Expected dim to be between 0 and 2",
    "view size is not compatible",
    "Input type (MPSFloatType) and weight type (MPSHalfType)",
    "gather: index 410 is out of bounds",
    "CUDA error: device-side assert triggered",
    "Failed to created pipeline state object",  # It is excused only on a virtual GPU.
)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample["text"][:40])
def test_real_texts_get_their_labelled_kinds(sample):
    text = sample["text"]
    if sample.get("signal"):
        kind = error_kinds.excuse_for_death(text) or "crash"
    elif sample["exception"] is None:
        kind = error_kinds.silent_gpu_fault(text) and "crash"
    else:
        kind = error_kinds.classify(f"{sample['exception']}: {text}")
    labelled = OUR_KIND.get(sample["kind"], sample["kind"])
    assert kind == ("crash" if text.startswith(TOLD_ONLY_FROM_CONTEXT) else labelled)
    if "'aten::" in text:
        assert error_kinds.named_kernel(text) == sample["aten_op"]


def test_only_a_fallback_warning_is_a_fallback():
    assert error_kinds.is_fallback(
        "linalg_qr: MPS implementation is limited to min(m,n) <= 512, falling back to CPU."
    )
    assert [s["exception"] for s in SAMPLES if error_kinds.is_fallback(s["text"])] == ["UserWarning"]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.sampled_from([s for s in SAMPLES if s.get("exception")]), st.sampled_from(["\n", "\r\n", " "]))
def test_the_kind_does_not_hang_on_a_trailing_hint(sample, separator):
    hint = "For debugging consider passing CUDA_LAUNCH_BLOCKING=1"
    assert error_kinds.classify(sample["text"] + separator + hint) == error_kinds.classify(sample["text"])


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("TypeError: unsupported operand type(s) for *: 'NoneType' and 'float'", "crash"),
        ("TypeError: 'NoneType' object does not support item assignment", "crash"),
        ("TypeError: unsupported operand type(s) for *: 'NoneType' and 'Tensor'", "crash"),
        ("UnsupportedOperation: not writable", "crash"),
        ("ShapeError: 3D input is not supported", "crash"),
        ("RuntimeError: [enforce fail at inline_container.cc:672] . unexpected pos 64 vs 0", Reason.MACHINE),
        ("ValueError: unsupported mode 'half'", "crash"),
        ("TypeError: the MPS backend does not have support for that dtype", "unsupported-dtype"),
        ("OSError: [Errno 28] No space left on device", Reason.MACHINE),
        ("OSError: [Errno 122] Disk quota exceeded", Reason.MACHINE),
        ("OSError: [Errno 24] Too many open files", Reason.MACHINE),
        ("BufferError: Cannot pack tensors on lazy:0", Reason.NOT_EMULATED),
    ],
)
def test_pythons_own_errors_and_the_machines_are_not_blamed_on_a_kernel(text, kind):
    assert error_kinds.classify(text) == kind


def test_nearly_all_texts_of_a_newer_torch_get_their_kinds():
    """The rules were written with these texts in view, so this is no accuracy."""
    samples = json.loads((Path(__file__).parent.parent / "data" / "mps-errors-2.16.json").read_text())[
        "errors"
    ]
    codes = {"out of memory": Reason.OUT_OF_MEMORY, "a fault of this machine": Reason.MACHINE}
    wrong = [s["text"] for s in samples if error_kinds.classify(s["text"]) != codes.get(s["kind"], s["kind"])]
    assert len(samples) - len(wrong) >= 90, wrong
