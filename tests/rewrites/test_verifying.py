"""No rewrite is shown unless it was checked."""

import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from auditbot.records.explanations import Edit, Gain, edited
from tests.support.sweeping import config_with_device, needs_a_missing_kernel, old_kornia, selecting, sweep

PATTERNS = ("aborting", "hanging", "wrong_gradients", "wrong_values", "wrong_for_one_rank", "sound")


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewrites")
    patterns = [f"planted_patterns:{name}" for name in PATTERNS]
    config = config_with_device(
        folder, "planted_devices:FakeClock", explain={"patterns": patterns}, timing={"cpu_threads": 1}
    )
    return sweep(
        folder / "out",
        "--library",
        "kernel_users",
        "--config",
        config,
        "--timeout",
        8,
        "--setting=plain",
        *selecting("uses_expm1"),
    )


def test_only_the_sound_rewrite_is_shown(audit):
    fixes = audit.finding("slow-path", "uses_expm1")["evidence"]["fixes"]
    assert [fix["rewrite"]["summary"] for fix in fixes] == ["sound"]
    assert "+    return (image.exp() - 1)" in fixes[0]["rewrite"]["diff"]
    assert fixes[0]["on_a_copy"]


def test_each_other_is_dropped_for_its_own_reason(audit):
    reasons = [line.get("reason", "") for line in audit.journal if line["step"] == "verify"]
    expected = ("SIGABRT", "hangs", "the gradients differ", "the values differ", "one dim fewer", "")
    for reason, words in zip(reasons, expected, strict=True):
        assert words in reason or (words == "hangs" and "no result in 8 s" in reason)


def test_two_stalls_before_a_rewrite_are_no_gain():
    stalled = Gain("cpu", before=(0.143, 0.333, 0.301), after=(0.146, 0.123, 0.148))
    assert stalled.sure_factor < 1 < 2 < stalled.factor


@needs_a_missing_kernel
def test_a_missing_kernel_gets_a_round_trip_at_every_place(tmp_path):
    (tmp_path / "shuffles.py").write_text(
        "import torch\n"
        "def both(image):\n"
        "    first = torch.channel_shuffle(image + 1, 1).abs()\n"
        "    return first - torch.channel_shuffle(-image, 1).abs()\n"
    )
    audit = sweep(tmp_path / "out", "--library", "shuffles", path=[tmp_path])
    [fix] = audit.finding("missing-op", "both")["evidence"]["fixes"]
    assert fix["rewrite"]["diff"].count(".is_mps") == 2
    assert "a real MPS device" in fix["unchecked"]


@pytest.mark.slow
def test_the_waste_in_mkd_is_found_with_a_contraction_and_is_gone_later(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        "{device: emulated-mps, timing: {cpu_threads: 1, max_samples: 3}, explain: {min_gain: 0.001}}"
    )  # No timed test.
    only_mkd = (*selecting("MKDDescriptor"), "--setting", "plain")
    old = sweep(tmp_path / "old", "--config", config, *only_mkd, path=[old_kornia()])
    finding = old.finding("inefficient", "ExplicitSpacialEncoding.forward")
    assert finding["location"].startswith("kornia/feature/mkd.py")
    contractions = [fix for fix in finding["evidence"]["fixes"] if "einsum" in fix["rewrite"]["diff"]]
    assert len(contractions) == 2
    assert {gain["device_type"] for fix in contractions for gain in fix["gains"]} == {"cpu"}
    assert sweep(tmp_path / "new", *only_mkd).findings == []

    # kornia's own tests script this module.
    scripts = "import kornia, torch; torch.jit.script(kornia.feature.mkd.ExplicitSpacialEncoding())"
    for number, fix in enumerate(contractions):
        copy = shutil.copytree(old_kornia(), tmp_path / f"copy{number}")
        subprocess.run(["git", "apply"], input=fix["rewrite"]["diff"] + "\n", text=True, cwd=copy, check=True)
        subprocess.run([sys.executable, "-c", scripts], cwd=copy, check=True)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.text("aé€ ", max_size=4), min_size=1, max_size=5), st.data())
def test_edits_replace_their_spans_and_nothing_else(words, data):
    chosen = data.draw(st.sets(st.integers(0, len(words) - 1)))
    source = "".join(f"é({word})\n" for word in words)
    edits = [Edit(i + 1, 3, i + 1, 3 + len(words[i].encode()), "new\n") for i in chosen]
    assert edited(source, edits) == "".join(
        f"é({'new' + chr(10) if i in chosen else word})\n" for i, word in enumerate(words)
    )
