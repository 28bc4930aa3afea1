"""The MPS path, against stand-ins for `torch.mps` and the macOS commands."""

import pytest

from auditbot.devices import macos
from tests.support.sweeping import auditbot, selecting, sweep

ANSWERS = {
    "sw_vers": {"-productVersion": "15.3"},
    "sysctl": {"-n machdep.cpu.brand_string": "Apple M2", "-n kern.hv_vmm_present": "0"},
    "pmset": {"-g batt": "Now drawing from 'Battery Power'", "-g": " lowpowermode         1"},
    "notifyutil": {"-g com.apple.system.thermalpressurelevel": "com.apple.system.thermalpressurelevel 2"},
}


@pytest.fixture
def commands(tmp_path):
    folder = tmp_path / "bin"
    folder.mkdir()
    for name, answers in ANSWERS.items():
        cases = "".join(f'"{question}") echo "{answer}";;\n' for question, answer in answers.items())
        (folder / name).write_text(f'#!/bin/sh\ncase "$*" in\n{cases}*) exit 1;;\nesac\n')
        (folder / name).chmod(0o755)
    return str(folder)


def options(tmp_path, backend, *ops):
    config = tmp_path / "config.yaml"
    config.write_text(f"devices: {{mps: {{backend: 'mac_stand_in:{backend}'}}}}\ntiming: {{max_s: 0.01}}")
    return ("--config", config, "--library", "planted", *selecting(*ops))


def test_auto_picks_the_mac_and_records_its_state(tmp_path, commands):
    audit = sweep(
        tmp_path / "out", *options(tmp_path, "StandInMac", "exact_mean", "gather_rows"), PATH=commands
    )
    seen = audit.run["environment"]
    assert (seen["device"], seen["chip"], seen["predicted"], seen["virtual"]) == (
        "mps",
        "Apple M2",
        False,
        False,
    )
    assert seen["flags"]["PYTORCH_MPS_HIGH_WATERMARK_RATIO"] == "1.0"
    assert (seen["machine"]["macos"], seen["machine"]["model"]) == ("15.3", "unknown")
    assert audit.run["launch_cost"]["with_sync"] > 0
    for hazard in ("battery", "Low Power Mode", "thermal pressure"):
        assert any(hazard in note for note in audit.run["notes"])
    assert not audit.finding("unsupported-dtype", "exact_mean")["predicted"]
    checked = {line["case"]["shape"] for line in audit.journal if line.get("values_checked")}
    assert checked == {"base", "256x256", "1024x1024", "batch 8"}
    assert sum(line["step"] == "time" and not line.get("confirms") for line in audit.journal) == 3


def test_a_virtual_gpu_is_marked_and_not_timed(tmp_path, commands):
    audit = sweep(tmp_path / "out", *options(tmp_path, "VirtualMac", "brighten"), PATH=commands)
    assert audit.run["environment"]["virtual"]
    assert audit.run["launch_cost"] is None
    assert "time" not in {line["step"] for line in audit.journal}


def test_a_gpu_that_only_claims_to_be_available_fails_the_preflight(tmp_path):
    done = auditbot(
        "sweep", "--out", tmp_path, "--device", "mps", *options(tmp_path, "MacThatCannotAllocate")
    )
    assert done.returncode == 3
    assert "failed a test calculation" in done.stderr


def test_a_missing_command_means_unknown(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert set(macos.machine_state().values()) == {"unknown"}
    assert macos.timing_hazards() == []
