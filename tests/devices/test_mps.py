"""The MPS path, against stand-ins for `torch.mps` and the macOS commands."""

import struct
from types import SimpleNamespace

import psutil
import pytest
import torch
from msgspec.structs import replace

from auditbot.config import load_config
from auditbot.devices.mps import Mps
from auditbot.engine.process import Source
from auditbot.engine.sides import Side
from auditbot.errors import AuditError
from auditbot.protocol import isolation
from auditbot.protocol.messages import FindCalls
from auditbot.records.base import GB
from auditbot.worker.session import open_device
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
    config.write_text(
        f"devices: {{mps: {{backend: 'mac_stand_in:{backend}'}}}}\ntiming: {{max_s: 0.01, warm_ms: 0}}"
    )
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
    high, low = (float(seen["flags"][f"PYTORCH_MPS_{level}_WATERMARK_RATIO"]) for level in ("HIGH", "LOW"))
    assert 0 < low < high <= 1
    assert (seen["machine"]["macos"], seen["machine"]["model"]) == ("15.3", "unknown")
    assert audit.run["launch_cost"]["with_sync"] > 0
    for hazard in ("battery", "Low Power Mode", "thermal pressure"):
        assert any(hazard in note for note in audit.run["notes"])
    assert not audit.finding("unsupported-dtype", "exact_mean")["predicted"]
    checked = {
        line["case"]["shape"] for line in audit.journal if line["step"] == "probe" and "code" not in line
    }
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
    assert set(Mps().machine_state().values()) == {"unknown"}
    assert Mps().timing_hazards() == []


def test_on_a_mac_auto_says_why_it_takes_the_emulator(tmp_path, commands):
    done = auditbot("sweep", "--out", tmp_path, "--library", "planted", *selecting("brighten"), PATH=commands)
    if "on emulated-mps" not in done.stderr:
        pytest.skip("this machine has a GPU")
    assert "mps: torch" in done.stderr


@pytest.mark.parametrize(
    ("release", "system", "is_refused"),
    [("2.15.0", "14.7", True), ("2.14.0", "14.7", False), ("2.16.0", "15.0", False)],
)
def test_a_macos_that_torch_has_dropped_is_refused(monkeypatch, release, system, is_refused):
    monkeypatch.setattr(torch, "__version__", release)
    monkeypatch.setattr("auditbot.devices.mps._ask", lambda _: system)
    for question in ("is_built", "is_available"):
        monkeypatch.setattr(torch.backends.mps, question, lambda: True)
    assert ("needs macOS 15" in (Mps().absence() or "")) == is_refused


@pytest.mark.parametrize(
    ("release", "system", "is_there", "works"),
    [
        ("2.14.0", "15.7", True, True),
        ("2.14.0", "14.8", True, False),
        ("2.14.1", "26.1", True, False),
        ("2.15.0", "15.7", False, False),
    ],
)
def test_a_hosted_mac_that_does_not_work_is_told_what_does(monkeypatch, release, system, is_there, works):
    monkeypatch.setattr(torch, "__version__", release)
    monkeypatch.setattr(
        "auditbot.devices.mps._ask", lambda question: "1" if question == "hypervisor" else system
    )
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: is_there)
    assert (Mps().absence() is None) == works
    if not works:
        with pytest.raises(AuditError, match=r"`runs-on: macos-15` with `torch: 2\.14\.0`"):
            open_device(replace(load_config(), device="mps"))


def test_both_watermarks_follow_from_the_machines_memory(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16 * GB))
    monkeypatch.setattr("os.environ", variables := {})
    Mps().limit_memory(6 * GB)
    assert [float(ratio) for ratio in variables.values()] == [0.375, 0.188]


@pytest.mark.parametrize("count", [1, 2])
def test_only_a_lone_worker_keeps_all_threads(tmp_path, monkeypatch, count):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    (tmp_path / "threads.py").write_text(
        "import torch\ndef count(image): raise ValueError(torch.get_num_threads())"
    )
    config = load_config()
    config = replace(
        config, library="threads", device="emulated-mps", workers=replace(config.workers, count=count)
    )
    with Side(config, Source(tmp_path)) as side:
        assert (
            f"ValueError: {2 if count == 1 else 1}" in side.run(FindCalls(side.ops["threads.count"])).reason
        )


@pytest.mark.parametrize(("memory_gb", "count", "limit_gb"), [(8, 0, 4.8), (64, 0, 6), (16, 2, 4.8)])
def test_a_mac_has_one_worker_and_a_limit_from_its_memory(monkeypatch, memory_gb, count, limit_gb):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=memory_gb * GB))
    config = load_config()
    config = replace(config, device="mps", workers=replace(config.workers, count=count))
    assert isolation.worker_count(config) == (count or 1)
    assert isolation.memory_limit(config) == pytest.approx(limit_gb * GB)


def test_on_macos_a_worker_is_measured_by_its_footprint_and_metals_folders_go(monkeypatch, tmp_path):
    def proc_pid_rusage(pid, flavor, buffer):
        # A UUID, six counters and the resident size come before the footprint.
        struct.pack_into("16s6QQQ", buffer, 0, b"", *[0] * 6, 2 * GB, 13 * GB)
        return 0

    monkeypatch.setattr(isolation, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(isolation.ctypes, "CDLL", lambda _: SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
    monkeypatch.setattr(isolation.os, "confstr", lambda _: str(tmp_path))
    assert isolation.footprint(1) == 13 * GB
    for name in ("mpsgraph-12-a", "mpsgraph-123-a"):
        (tmp_path / name).mkdir()
    isolation.remove_metal_leftovers(12)
    assert [path.name for path in tmp_path.iterdir()] == ["mpsgraph-123-a"]
