"""One change is one issue."""

import pytest
from msgspec.structs import replace

from auditbot.records.explanations import Stray, Trouble
from auditbot.triage.identity import sets_of_siblings
from tests.support.github.sweeps import bug


def keeping(name, method="forward"):
    """A module that keeps a tensor on the CPU."""
    found = bug(name, culprit=f"{name}.{method}")
    fault = replace(found.evidence.fault, tensors={"self.angle": "cpu"})
    return replace(found, evidence=replace(found.evidence, fault=fault))


def using(name, attribute, how="kept"):
    """An op that fails in a method of its own, on a tensor from another class."""
    found = bug(name, culprit=f"{name}.{name.lower()}")
    origin = bug("Holder", culprit="Holder.__init__").evidence.fault.culprit
    return replace(found, evidence=replace(found.evidence, stray=Stray(origin, how, attribute)))


def calling(name, kernel):
    return bug(name, kind="missing-op", aten_op=kernel)


def losing(name, how, setting="float16", package="geometry"):
    found = bug(name, kind="wrong-result")
    fault = replace(found.evidence.fault, trouble=Trouble(how, found.evidence.fault.culprit, "aten::mul", 1))
    evidence, culprit = replace(found.evidence, fault=fault), f"kornia.{package}.{name.lower()}:{name}"
    return replace(found, evidence=evidence, settings=(setting,), culprit=culprit)


THREE = ROTATE, SCALE, SHEAR = sorted(map(keeping, ("Rotate", "Scale", "Shear")), key=lambda f: f.id)


@pytest.mark.parametrize(
    ("a", "b", "count"),
    [
        (ROTATE, SCALE, 1),
        (ROTATE, replace(SCALE, culprit="kornia.other:Scale.forward"), 2),
        (ROTATE, keeping("Other", "log"), 2),
        (bug("A"), bug("B"), 2),
        (using("A", "self.data"), using("B", "self.data"), 1),
        (using("A", "self.data"), using("B", "self.other"), 2),
        (using("A", None, "made"), using("B", None, "made"), 2),
        (bug("A", culprit="_blur"), bug("B", culprit="_blur3d"), 1),
        (bug("A", culprit="_blur"), bug("B", culprit="_blur3d", kind="crash"), 2),
        (calling("A", "aten::eigh.values"), calling("B", "aten::eigh"), 1),
        (calling("A", "aten::eigh"), calling("B", "aten::svd"), 2),
        (losing("A", "overflows"), losing("B", "overflows"), 1),
        (losing("A", "overflows"), losing("B", "vanishes"), 2),
        (losing("A", "overflows"), losing("B", "overflows", package="color"), 2),
        (losing("A", "overflows", "autocast"), losing("B", "rounds", "autocast"), 1),
        (losing("A", "rounds", "autocast"), losing("B", "rounds"), 2),
    ],
)
def test_what_counts_as_one_change(a, b, count):
    assert len(sets_of_siblings([a, b])) == count


def test_siblings_share_an_issue_that_closes_with_the_last(story):
    story.configure(close_after=1)
    assert story.sweep(*THREE) == ["create", "none", "none"]
    assert "in 3 places" in story.issue.title
    assert all(f"(finding `{finding.id}`)" in story.issue.body for finding in THREE)
    assert len(list(story.out.glob("drafts/device-placement-*"))) == 1
    assert story.triage(story.last_run).writes == 0

    story.sweep(SCALE, SHEAR, passing=[ROTATE])
    assert (story.issue.state, story.issue.body.count("- [ ]")) == ("open", 2)
    story.sweep(passing=[ROTATE, SCALE], unrun=[SHEAR])
    assert story.issue.state == "open"
    assert story.sweep(passing=THREE) == ["close"]
    assert story.sweep(SHEAR, passing=[ROTATE, SCALE]) == ["reopen", "none"]


def test_issues_that_were_filed_one_by_one_stay_so_and_close(story):
    story.configure(close_after=1)
    story.sweep(ROTATE)
    story.sweep(ROTATE, SCALE)
    assert story.sweep(ROTATE, SCALE) == ["none", "none"]
    story.sweep(SCALE, passing=[ROTATE])
    assert [issue.state for issue in story.issues] == ["closed", "open"]


def test_another_user_of_a_filed_attribute_is_held_until_that_issue_is_fixed(story):
    filed, later = using("A", "self.data"), using("B", "self.data")
    story.configure(close_after=1)
    story.sweep(filed)
    assert sorted(story.sweep(filed, later)) == ["hold", "none"]
    assert "the same attribute" in story.tracker.body
    assert sorted(story.sweep(later, passing=[filed])) == ["close", "create"]


@pytest.mark.parametrize("fate", ["withdrawn", "deleted", "renamed"])
def test_no_member_is_filed_again(story, fate):
    story.sweep(*THREE)
    left = [SCALE, SHEAR]
    if fate == "withdrawn":
        story.issue.close("not_planned")
    elif fate == "deleted":
        story.issue.gone = "deleted"
    else:
        left = [keeping(finding.subjects[0].rpartition(".")[2], "apply") for finding in left]
    assert "create" not in story.sweep(*left, passing=[ROTATE])
    assert len(story.issues) == 1


def test_a_held_group_is_one_line_and_its_tick_files_all(story):
    story.configure(max_new=0)
    story.sweep(SHEAR)
    story.sweep(SCALE, SHEAR)
    assert len(story.held) == 1
    story.tracker.tick("in 2 places")
    assert story.sweep(*THREE) == ["create", "none", "none"]
    assert "in 3 places" in story.issue.title
    assert not story.held
