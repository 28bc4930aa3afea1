"""What a budget leaves out comes first in the next sweep."""

import json
import random

import pytest

from auditbot.engine.turns import Turn, in_turn, next_queue, rounds
from auditbot.records.measurements import Measurement
from auditbot.records.verdicts import Reason, Unknown
from tests.support.sweeping import auditbot, config_with_device, sweep

OPS = [f"op{number:03}" for number in range(120)]


def swept(queue, costs, budget, *, in_parts):
    """Return the measurements of a sweep whose steps take these times."""
    steps = []
    for ops, is_timed in rounds(queue, in_parts=in_parts):
        steps += [(op, step) for step in ("probe", "time")[: 1 + is_timed] for op in ops]
    measured = []
    for op, step in dict.fromkeys(steps):
        done = Measurement(op=op, step=step, outcome="pass")
        measured += [done] * (budget > 0 and step == "probe")  # Its calls were found.
        budget -= costs[op]
        measured.append(done.as_unknown(Unknown(Reason.OUT_OF_TIME)) if budget < 0 else done)
    return measured


@pytest.mark.parametrize("seed", range(5))
def test_every_op_is_timed_in_the_end_though_one_is_longer_than_the_budget(seed):
    chance = random.Random(seed)
    costs = {op: chance.uniform(0.5, 1.5) for op in OPS} | {(slow := chance.choice(OPS)): 1000}
    left, timed = (), set()
    for _ in range(12):
        queue = in_turn(OPS, left, is_timed=True)
        measured = swept(queue, costs, 110, in_parts=bool(left))
        timed |= {m.op for m in measured if m.step == "time" and not m.code}
        left = next_queue(queue, measured)
    assert timed == set(OPS) - {slow}


def test_three_sweeps_of_two_fifths_leave_out_no_op_that_one_of_them_cut():
    left, checked = (), set()
    for _ in range(3):
        queue = in_turn(OPS, left, is_timed=False)
        measured = swept(queue, dict.fromkeys(OPS, 1), 48.5, in_parts=bool(left))
        checked |= set(OPS) - {m.op for m in measured if m.code}
        left = next_queue(queue, measured)
    assert checked == set(OPS)


def test_all_ops_are_checked_before_any_is_timed_and_new_ones_come_first():
    assert list(rounds(in_turn(OPS, (), is_timed=True), in_parts=False)) == [(OPS, False), (OPS, True)]
    assert in_turn(["a", "b", "c"], [Turn("b", False), Turn("a", False)], is_timed=False)[0].op == "c"


def test_a_sweep_starts_with_what_the_last_one_left_and_the_tracker_says_how_much_that_was(tmp_path):
    (tmp_path / "three.py").write_text("".join(f"def {name}(image): return image\n" for name in "abc"))
    config = config_with_device(tmp_path, "planted_devices:EmulatedMps", work_gb=0.001, library="three")
    out, options = tmp_path / "out", ("--config", config)
    auditbot("sweep", "--out", out, *options, "--select=*.[bc]", "--budget=0.01s", path=[tmp_path])
    assert queue_in(out) == ["three.b", "three.c"]
    auditbot("triage", "--dry-run", "--run", out, "--out", out, *options)
    assert (
        "ran out of its budget.** 0 of the 3 public ops ran. 2 were not"
        in next(out.glob("drafts/tracker*")).read_text()
    )

    known = json.loads((out / "known-calls.json").read_text())
    known["queue"] = [[f"three.{name}", False] for name in "cba"]
    (out / "known-calls.json").write_text(json.dumps(known))
    audit = sweep(out, *options, path=[tmp_path])
    assert list(dict.fromkeys(line["op"] for line in audit.journal)) == ["three.c", "three.b", "three.a"]
    assert (audit.run["ops"]["unchecked"], queue_in(out)) == (0, [])


def queue_in(out):
    return [op for op, _ in json.loads((out / "known-calls.json").read_text())["queue"]]
