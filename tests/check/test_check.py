import pytest

from tests.support.sweeping import auditbot, old_kornia

EMULATED = ("--device", "emulated-mps", "--setting", "plain")


def test_it_exits_1_while_the_finding_remains():
    done = auditbot("check", "draw_line", *EMULATED, path=[old_kornia()])
    assert done.returncode == 1
    assert "launch-bound, at `kornia/image/draw.py:draw_line`" in done.stdout
    assert "kornia/image/draw.py:195" in done.stdout
    assert "(predicted)" in done.stdout
    assert "MPS time" not in done.stdout


def test_it_shows_the_gain_and_fails_a_fix_that_draws_other_pixels():
    done = auditbot("check", "kornia.utils.draw_line", *EMULATED, "--against", old_kornia())
    assert done.returncode == 1
    assert ": no finding.\n\n**The results differ**" in done.stdout
    [row] = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| 1024x1024")]
    before, after = (int(count.replace(",", "")) for count in row[3].split(" → "))
    assert before > 2000 > 20 > after


def test_a_change_of_gradients_alone_shows(tmp_path):
    for name, body in (("old", "image * 2"), ("new", "image + image.detach()")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "twice.py").write_text(f"def double(image):\n    return {body}\n")
    done = auditbot(
        "check", "twice.double", *EMULATED, "--against", tmp_path / "old", path=[tmp_path / "new"]
    )
    [row] = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("| base")]
    assert row[-2] == "equal"
    assert float(row[-1]) > 0.9
    assert done.returncode == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("draw_lien",), "Did you mean draw_line"),
        (("Rotate",), "kornia.augmentation.auto.operations.Rotate, kornia.geometry.Rotate"),
        (("draw_line", "--against", "docs"), "holds no kornia package"),
    ],
)
def test_bad_input_is_exit_2(arguments, message):
    done = auditbot("check", *arguments, *EMULATED)
    assert done.returncode == 2
    assert message in done.stderr


def test_an_unknown_outcome_is_no_pass(tmp_path):
    (tmp_path / "greedy.py").write_text(
        "def hoard(image):\n"
        "    if not image.is_cpu: raise RuntimeError('MPS backend out of memory')\n"
        "    return image\n"
    )
    done = auditbot("check", "greedy.hoard", *EMULATED, path=[tmp_path])
    assert done.returncode == 3
    assert "Unknown at base: `out of memory" in done.stdout


def test_rounding_leaves_a_doubt_only_in_a_setting_that_was_named(tmp_path):
    (tmp_path / "waves.py").write_text("def ripple(image):\n    return (image * 1000).sin()\n")
    every, named = (
        auditbot("check", "waves.ripple", "--device", "emulated-mps", *options, path=[tmp_path])
        for options in ((), ("--setting", "bfloat16"))
    )
    assert (every.returncode, named.returncode) == (0, 3)
    assert "too far to judge them in" in every.stdout
    assert "Unknown in the setting bfloat16" in named.stdout


def test_a_checkout_that_is_not_the_copy_in_use_is_pointed_out(tmp_path, monkeypatch):
    for name in ("installed", "checkout"):
        (tmp_path / name / "shades").mkdir(parents=True)
        (tmp_path / name / "shades" / "__init__.py").write_text("def darken(image): return image")
    monkeypatch.chdir(tmp_path / "checkout")
    done = auditbot("check", "shades.darken", *EMULATED, path=[tmp_path / "typo", tmp_path / "installed"])
    assert f"in use is {tmp_path / 'installed' / 'shades'}, not the checkout here" in done.stderr
    assert "typo is on PYTHONPATH, but does not exist" in done.stderr
    assert "result = shades.darken(image)" in done.stdout
    assert "busiest" not in done.stdout  # It launches nothing.


WANDERING = """
import os, torch

def _first(image):
    return image + torch.ones(image.shape[-1])

def _later(image):
    return image + torch.ones(image.shape[-1])

def wander(image):
    if image.is_cpu:
        return _first(image)
    with open(__file__ + ".pids", "a+") as pids:
        print(os.getpid(), file=pids)
        pids.seek(0)
        return (_first if int(pids.readline()) == os.getpid() else _later)(image)
"""


def test_a_fault_that_a_fresh_process_shows_in_another_function_is_no_pass(tmp_path):
    (tmp_path / "wandering.py").write_text(WANDERING)
    done = auditbot("check", "wandering.wander", *EMULATED, path=[tmp_path])
    assert done.returncode == 3, done
    assert "a fresh process failed too" in done.stderr
