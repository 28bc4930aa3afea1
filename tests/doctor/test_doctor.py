"""`auditbot doctor`: real workers for the machine, and the stand-in for GitHub."""

import os

import pytest
from msgspec.structs import replace

from auditbot.commands.doctor import check_access, check_device, check_power, check_variables, check_versions
from auditbot.config import load_config
from tests.support.github.story import story
from tests.support.github.sweeps import sweep
from tests.support.github.world import HOME, TOKEN
from tests.support.sweeping import auditbot

__all__ = ["story"]


def doctor(tmp_path, settings, *arguments, **variables):
    (tmp_path / "doctor.yaml").write_text(settings)
    done = auditbot("doctor", "--config", tmp_path / "doctor.yaml", *arguments, **variables)
    assert "Traceback" not in done.stderr
    return done.returncode, [" ".join(line.split()) for line in done.stdout.splitlines()]


def on_mac(backend):
    return f"library: kernel_users\ndevices: {{mps: {{backend: 'mac_stand_in:{backend}'}}}}"


def has(lines, start, words=""):
    return any(line.startswith(start) and words in line for line in lines)


def test_a_mac_on_its_battery_is_examined_whole_and_nothing_is_written(story, tmp_path):
    pmset = tmp_path / "pmset"
    pmset.write_text("#!/bin/sh\necho \"Now drawing from 'Battery Power'\"\n")
    pmset.chmod(0o755)
    github = {"GH_TOKEN": TOKEN, "GITHUB_API_URL": story.github.url, "GITHUB_REPOSITORY": HOME}
    status, lines = doctor(tmp_path, on_mac("StandInMac"), "--device", "mps", PATH=str(tmp_path), **github)
    assert status == 0
    assert has(lines, "ok device mps (Apple M2) passed its test calculation")
    assert has(lines, "ok versions torch 2.")
    assert has(lines, "warning power", "Plug it in.")
    assert has(lines, "ok repository", HOME)
    assert TOKEN not in "".join(lines)
    assert story.github.log
    assert not story.github.writes


def test_a_gpu_that_fails_its_preflight_is_a_problem_and_the_other_checks_go_on(tmp_path):
    status, lines = doctor(tmp_path, on_mac("MacThatCannotAllocate"), "--device", "mps")
    assert status == 3
    assert has(lines, "problem device", "failed a test calculation")
    assert has(lines, "skipped GitHub there is no token")


def test_a_bad_config_and_a_bad_device_are_both_reported(tmp_path):
    status, lines = doctor(tmp_path, "filing: {max_nwe: 1}", "--device", "msp")
    assert status == 2
    assert has(lines, "problem config", "Did you mean max_new")
    assert has(lines, "problem device", "Did you mean mps")


def seen(**how):
    return sweep(**how).run.environment


def test_a_gpu_that_is_not_real_is_a_warning_unless_it_was_asked_for():
    assert check_device(seen(virtual=True), was_chosen=False).status == "warning"
    assert check_device(seen(device="emulated-mps"), was_chosen=True).status == "warning"
    assert check_device(seen(device="emulated-mps"), was_chosen=False).status == "ok"


def test_an_old_torch_is_a_problem_and_a_nightly_is_not():
    assert "pip install 'torch>=" in list(check_versions(seen(torch="2.5.1")))[-1].text
    assert [check.status for check in check_versions(seen(torch="2.15.0.dev20260913"))] == ["ok"]


def test_power_is_called_good_only_if_the_machine_answered():
    answers = {"power_source": "AC Power", "thermal_pressure": "level 0"}
    assert check_power(seen(machine=answers)).status == "ok"
    assert check_power(seen(machine=answers | {"thermal_pressure": "unknown"})).status == "skipped"


@pytest.mark.parametrize(
    ("in_shell", "in_config", "status", "words"),
    [
        ({}, {}, "ok", "none"),
        ({"PYTORCH_ENABLE_MPS_FALLBACK": "0"}, {}, "ok", "none"),
        ({"PYTORCH_ENABLE_MPS_FALLBACK": "1"}, {}, "warning", "unset PYTORCH_ENABLE_MPS_FALLBACK"),
        ({"PYTORCH_MPS_PREFER_METAL": "0"}, {}, "warning", "even when it is 0"),
        ({"OMP_NUM_THREADS": "1"}, {}, "warning", "unset OMP_NUM_THREADS"),
        ({}, {"PYTORCH_MPS_FAST_MATH": "1"}, "problem", "reaches the workers"),
        ({}, {"PYTORCH_MPS_HIGH_WATERMARK_RATIO": "0.5"}, "ok", "none"),
    ],
)
def test_a_variable_is_a_problem_only_if_it_spoils_the_workers(
    monkeypatch, in_shell, in_config, status, words
):
    monkeypatch.setattr(os, "environ", in_shell)
    config = load_config()
    mps = replace(config.devices["mps"], variables=config.devices["mps"].variables | in_config)
    [check] = check_variables(replace(config, device="mps", devices={"mps": mps}))
    assert check.status == status
    assert words in check.text


def access(story):
    checks = {check.subject: check for check in check_access(load_config(story.config_path))}
    assert not story.github.writes
    return checks


def test_with_no_token_there_is_no_request(story, monkeypatch):
    monkeypatch.delenv("GH_TOKEN")
    assert access(story)["GitHub"].status == "skipped"
    assert story.github.log == []


def test_a_bad_token_is_a_problem(story, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", "expired")
    check = access(story)["GitHub"]
    assert (check.status, check.exit_status) == ("problem", 3)
    assert "Put a valid one in GH_TOKEN" in check.text


def test_an_unlisted_login_comes_with_the_line_to_add(story, monkeypatch):
    story.world.login = "alice"
    assert access(story)["login"].status == "warning"
    monkeypatch.setenv("GITHUB_REPOSITORY", HOME)
    check = access(story)["login"]
    assert (check.status, check.exit_status) == ("problem", 2)
    story.config_path.write_text(check.text.splitlines()[-1])
    assert {check.status for check in access(story).values()} == {"ok"}


@pytest.mark.parametrize(
    ("name", "words"),
    [("acme/none", "Check the repository's name"), ("pytorch/pytorch", "never writes"), (HOME, "disabled")],
)
def test_a_repository_that_cannot_take_issues_is_a_problem(story, monkeypatch, name, words):
    story.world.repository().has_issues = False
    monkeypatch.setenv("GITHUB_REPOSITORY", name)
    checks = access(story)
    assert (checks["repository"].status, checks["duplicates"].status) == ("problem", "ok")
    assert words in checks["repository"].text
