import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from auditbot.protocol import error_kinds

SAMPLES = json.loads((Path(__file__).parent.parent / "data" / "device-errors.json").read_text())
OUR_KIND = {
    "unsupported-argument": "missing-op",
    "out-of-memory": "out of memory",
    "not-a-finding": "a fault of this machine",
}
# Their text reads like any other error. We meet one only where the CPU passed, and then it is a crash.
TOLD_ONLY_FROM_CONTEXT = (
    "Expected dim to be between 0 and 2",
    "view size is not compatible",
    "Input type (MPSFloatType) and weight type (MPSHalfType)",
    "gather: index 410 is out of bounds",
    "CUDA error: device-side assert triggered",
)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample["text"][:40])
def test_real_texts_get_their_labelled_kinds(sample):
    text = sample["text"]
    if sample.get("signal"):
        kind = error_kinds.classify_death(text)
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
