"""Nothing of the user's is lost, and nothing is run that came from elsewhere."""

import json
import math
import os
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from auditbot.cli import main
from auditbot.commands.bisect.steps import ProgressFile, Steps
from auditbot.config import load_config
from auditbot.errors import InputError
from auditbot.runs import folder
from tests.support.checkouts import files_in, git
from tests.support.sweeping import AUDITBOT, Folder, auditbot, environment, sweep
from tests.sweep.test_resume import wait_until

RELEASED = Path(__file__).parent / "data" / "released" / "d0642df"
TINTS = ("--library=tints", "--device=emulated-mps")
OF_A_RUN = ["run.json", "results.jsonl", "findings.json", "report.html"]
OF_A_PLAN = ["findings.json", "plan.json", "report.html", "drafts", "drafts/tracker.md"]
# Each command, with what it would write.
COMMANDS = {
    "sweep": (["sweep", *TINTS], [*OF_A_RUN, "known-calls.json", "fixes"]),
    "resume": (["sweep", "--resume", *TINTS], OF_A_RUN),
    "triage": (["triage", "--dry-run", *TINTS], [*OF_A_RUN, *OF_A_PLAN]),
    "triage of a run": (["triage", "--dry-run", f"--run={RELEASED}"], OF_A_PLAN),
    "triage of findings": (["triage", "--dry-run", f"--findings={RELEASED}/findings.json"], OF_A_PLAN),
    "replay": (["replay", *TINTS], [*OF_A_RUN, "recorded-calls/notes.txt", "recorded-calls.partial/a.txt"]),
    "review": (["review", "HEAD~1", *TINTS], ["review.md", "review.json", "findings.json", "compare.json"]),
    "bisect": (
        ["bisect", "tints.widen", "--old=HEAD~1", "--new=HEAD"],
        ["bisect.json", "bisect-progress.json"],
    ),
    "trace": (["trace", "--device=emulated-mps", "tints/__init__.py"], ["findings.json", "report.html"]),
    "compare": (["compare", str(RELEASED), str(RELEASED)], ["compare.json"]),
}
BY_HAND = {"id": "mine", "kind": "crash", "owner": "library", "device": "mps", "subjects": ["kornia.a"]}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def commit(source):
    write(Path("tints/__init__.py"), source)
    git("add", ".")
    git("commit", "-m", "A change")


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GH_", "GITHUB_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("auditbot.commands.triage.find_token", lambda: "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "checkout").mkdir()
    monkeypatch.chdir(tmp_path / "checkout")
    git("init", "--initial-branch=main")
    commit("def widen(image):\n    return image + 1\n")
    commit("def widen(image):\n    return image.double()\n")
    return Path.cwd()


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_every_command_with_out_is_in_the_table():
    with_out = {name for name, command in main.commands.items() if "out" in (p.name for p in command.params)}
    assert with_out == {arguments[0] for arguments, _ in COMMANDS.values()}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_file_of_the_users_is_named_and_nothing_is_touched(checkout, tmp_path, command):
    arguments, names = COMMANDS[command]
    for number, name in enumerate(names):
        out = tmp_path / f"out{number}"
        write(out / name, '{"format": 1, "mine": true}\n')
        write(out / "previous" / "findings.json", "mine too")
        before = files_in(out)
        done = run(arguments[0], f"--out={out}", *arguments[1:])
        assert (done.exit_code, files_in(out)) == (2, before), name
        assert str(out / name.partition("/")[0]) in done.output.replace("\n", "")


@pytest.mark.parametrize("name", ["plan.json", "drafts"])
def test_a_link_is_neither_followed_nor_replaced(checkout, tmp_path, name):
    elsewhere = shutil.copytree(RELEASED, tmp_path / "elsewhere")
    before = files_in(elsewhere)
    (checkout / name).symlink_to(elsewhere / name)
    assert run("triage", "--dry-run", "--run", RELEASED, "--out=.").exit_code == 2
    assert (checkout / name).is_symlink()
    assert files_in(elsewhere) == before


def test_findings_written_by_hand_can_be_triaged_in_place_but_not_replaced(checkout):
    mine = write(checkout / "findings.json", json.dumps({"format": 1, "findings": [BY_HAND]}))
    before = mine.read_bytes()
    assert [run("triage", "--dry-run", "--findings", mine, "--out=.").exit_code for _ in range(2)] == [0, 0]
    assert run("sweep", *TINTS, "--out=.").exit_code == 2
    assert mine.read_bytes() == before


@pytest.mark.parametrize("name", ["report.html", "drafts/tracker.md", "fixes/40cc8710d5c37dbb.patch", "."])
def test_a_run_does_not_move_onto_a_file_of_the_users(tmp_path, name):
    out = shutil.copytree(RELEASED, tmp_path / "out")
    write(out / "previous" / name, "mine")
    before = files_in(out)
    with pytest.raises(InputError, match="did not write it"):
        folder.set_aside(out)
    assert files_in(out) == before


def test_the_users_files_stay_while_runs_come_and_go(tmp_path):
    names = ["compare.json", "recorded-calls/a.txt", "fixes/test_0123456789abcdef.py", "drafts/notes.md"]
    mine = [write(tmp_path / place / name, "mine") for name in names for place in (".", "previous")]
    for _ in range(2):
        shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
        folder.set_aside(tmp_path)
    assert {path.read_text() for path in mine} == {"mine"}
    assert folder.read_sweep(tmp_path / "previous").findings


def test_a_file_that_appears_during_the_work_is_not_replaced(tmp_path):
    mine = write(tmp_path / "report.html", "mine")
    with pytest.raises(InputError, match=r"report\.html is in the way"):
        folder.write_text(mine, "a report")
    assert mine.read_text() == "mine"


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """Return a folder with a sweep of a package that holds scripts. Each leaves a mark if it runs."""
    top = tmp_path_factory.mktemp("swept")
    mark = f"open({str(top / 'ran')!r}, 'a').write(__name__)\n"
    unseen = f"written = {mark}"  # Only its place shows that this is a script.
    files = {
        "__init__.py": "def widen(image):\n    return image.double()\n",
        "lazy.py": "import warnings\nwarnings.warn('old')\ndef halve(image):\n    return image / 2\n"
        f"if __name__ == '__main__':\n    {mark}",
        "listed.py": "__all__ = ['double']\nprint('loading')\ndef double(image):\n    return image * 2\n",
        "train.py": f"def train():\n    {mark}train()\n",
        "serve.py": f"def main():\n    {mark}if __name__ == '__main__':\n    main()\n",
        "convert.py": f"import sys\npaths = sys.argv[1:]\n{unseen}",
        **dict.fromkeys(["scripts/__init__.py", "scripts/train.py", "examples/__init__.py"], unseen),
        **dict.fromkeys(["__main__.py", "tests/__init__.py", "test_ops.py", "ops_test.py"], unseen),
    }
    for name, source in files.items():
        write(top / "tints" / name, source)
    sweep(top / "out", *TINTS, "--setting=plain", path=[top])
    return top


def test_discovery_runs_no_script_and_no_test(swept):
    assert not (swept / "ran").exists()
    run = Folder(swept / "out").run
    assert run["exercised"] == ["tints.lazy.halve", "tints.listed.double", "tints.widen"]
    assert set(run["broken_modules"]) == {"tints.convert", "tints.serve", "tints.train"}


def test_known_calls_that_were_not_sealed_here_are_not_run(swept, tmp_path):
    known = json.loads((swept / "out" / "known-calls.json").read_text())
    assert folder.is_sealed(swept / "out" / "known-calls.json")
    known["calls"][0]["call"]["imports"] += f"\nopen({str(tmp_path / 'ran')!r}, 'w').close()"
    write(tmp_path / "audit" / "known-calls.json", json.dumps(known))
    done = auditbot("sweep", *TINTS, "--setting=plain", "--out", tmp_path / "audit", path=[swept])
    assert done.returncode == 0
    assert "known-calls.json are not run" in done.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("origin", ["another user", "an edited journal"])
def test_a_run_from_elsewhere_is_not_resumed(swept, tmp_path, origin):
    out = shutil.copytree(swept / "out", tmp_path / "out")
    variables = {"XDG_STATE_HOME": str(tmp_path / "state")} if origin == "another user" else {}
    if not variables:
        journal = out / "results.jsonl"
        journal.write_text(journal.read_text().replace("torch.rand", "torch.randn"))
    before = files_in(out)
    done = auditbot("sweep", *TINTS, "--setting=plain", "--resume", "--out", out, path=[swept], **variables)
    assert (done.returncode, files_in(out)) == (2, before)
    assert "its calls are not run" in done.stderr


def test_sigterm_removes_the_temporary_folders(checkout, tmp_path):
    started, scratch = tmp_path / "started", tmp_path / "scratch"
    scratch.mkdir()
    commit(f"import time\ndef widen(image):\n    open({str(started)!r}, 'w').close()\n    time.sleep(600)\n")
    command = [*AUDITBOT, "review", "HEAD~1", *TINTS]
    variables = environment(PATH=os.environ["PATH"], TMPDIR=str(scratch))
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as review:
        wait_until(started.exists)
        assert list(scratch.iterdir())
        review.terminate()
        said = review.communicate()[1]
    assert (review.returncode, list(scratch.iterdir())) == (128 + signal.SIGTERM, [])
    assert "Traceback" not in said


def test_a_bisection_goes_on_only_from_progress_that_was_sealed_here(tmp_path):
    def cases():
        history = SimpleNamespace(steps=["old", "new"])
        return Steps(history, load_config(), out=tmp_path, key="same", deadline=math.inf).known.cases

    path = tmp_path / folder.BISECT_PROGRESS
    folder.write_json(path, ProgressFile(key="same", cases={"mine": ()}))
    assert cases() == {"mine": ()}
    path.write_text(path.read_text().replace("mine", "theirs"))
    assert cases() == {}
