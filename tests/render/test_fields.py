"""Templates get every field that docs/templates.md lists, and its example works."""

import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from auditbot.commands.triage import propose
from auditbot.config import load_config
from auditbot.records.findings import Bisected
from auditbot.records.issues import Comment
from auditbot.render.templates import Templates
from auditbot.runs.audit import Audit
from auditbot.triage.board import Known
from tests.support.github.sweeps import bug, sweep

PAGE = (Path(__file__).parents[2] / "docs/templates.md").read_text()
CAUSE = Bisected(op="op", over="torch", last_good="2.12.0", first_bad="2.13.0", exact=True)
AUDIT = Audit.from_sweep(sweep(bug("Shear", "Tilt", cause=CAUSE), bug("Faint", minor=True, cause=CAUSE)))


def documented(heading):
    """Return the names in the first column of a section's table."""
    section = PAGE.partition(f"### {heading}\n")[2].partition("\n#")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    assert cells, heading
    return [name for cell in cells for name in re.findall("`(.*?)`", cell)]


def printing(heading):
    """Return a template that prints each name of a section, and those that all sections share."""
    names = [*documented("Issues, comments and trackers"), *documented(heading)]
    return "# Title\n" + "".join(f"{name} = {{{{ {name} }}}};\n" for name in names)


def proposal_with(folder, templates):
    for name, text in templates.items():
        (folder / f"{name}.md.j2").write_text(text)
    return propose(AUDIT, Known(), Templates(str(folder)), load_config(), "acme/audit")


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """A name that a template does not get raises an error here."""
    each_row = "{% for row in state.filed + state.rows %}" + printing("A tracker") + "{% endfor %}"
    proposal = proposal_with(
        tmp_path_factory.mktemp("templates"),
        {
            "device-placement": printing("An issue"),
            "status": "{{ state.id }} in the footer",
            "comment-reopened": printing("A comment")
            + "now {{ sweep.library_version }} {{ sweep.torch_version }}",
            "tracker": f"# Title\n{each_row} {{{{ state.rows | select('weak') | list | length }}}} weak",
        },
    )
    (change,) = proposal.plan.changes
    write = proposal.renderer.write(replace(change, comment=Comment("reopened", "once", AUDIT.stamp)), {})
    return {
        "issue": write.block,
        "comment": write.comment,
        "tracker": proposal.tracker_writes["tracker"].block,
    }


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("issue", ["name = Shear;", "device = MPS;", "cause.first_bad = 2.13.0;", "in the footer"]),
        ("issue", ["environment.chip = Test chip;", "finding.minor = False;", "evidence.shape = base;"]),
        ("comment", ["last_good.library_version = 0.8.3;", "state.is_flaky = False;", "now 0.8.3 2.13.0"]),
        ("tracker", ["row is minor = True;", "row is minor = False;", "row.title) = - [ ] ", "1 weak"]),
    ],
)
def test_every_listed_field_is_there(texts, where, expected):
    assert [words for words in expected if words not in texts[where]] == []


def test_the_example_works_and_each_listed_block_exists(tmp_path):
    example = re.search(r"```jinja\n(.*?)```", PAGE, re.DOTALL)[1]
    (write,) = proposal_with(tmp_path, {"device-placement": example}).writes
    assert write.title == "[Bug]: `Shear` and 1 more op on MPS"
    assert "It fails in `Shear.forward` (`kornia/augmentation/ops.py:42`)." in write.block
    assert "cc @my-org/gpu-team" in write.block

    listed = re.findall(r"`(\w+)`", re.search(r"The blocks of `finding` are (.*?)\. ", PAGE)[1])
    shipped = (Path(__file__).parents[2] / "templates/finding.md.j2").read_text()
    assert set(listed) == set(re.findall(r"{% block (\w+)", shipped))
