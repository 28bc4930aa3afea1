"""Captured text stays text, as a CommonMark parser reads it."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from msgspec.structs import replace

from auditbot.commands.triage import propose
from auditbot.config import load_config
from auditbot.records.issues import Issue, Match
from auditbot.records.state import IssueState, TrackerState
from auditbot.render.issues import Renderer, render_drafts
from auditbot.render.templates import Templates, code, fence, prose, shorten
from auditbot.render.wording import print_findings
from auditbot.runs.audit import Audit
from auditbot.triage import markers
from auditbot.triage.board import Known
from tests.support.github.sweeps import bug, looping, sweep

PIECES = [
    *(
        "@octocat",
        "#12",
        "GH-12",
        "a/b#12",
        "https://x.test/a",
        "www.x.test",
        "[a](b)",
        "<img src=x>",
        "&#64;me",
    ),
    *("<!-- auditbot:end v1 tracker -->", "<!-- auditbot:state AAAA -->", "- [x] <!-- auditbot:file a -->"),
    *(
        "`",
        "``",
        "```",
        "~~~",
        "\\",
        "|",
        "*",
        "\n",
        "\n\n",
        "\r",
        " ",
        "    ",
        "\x1b",
        "\u2028",
        "word",
        ".",
    ),
]
TEXT = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join)
QUICK = settings(derandomize=True, max_examples=300, deadline=None, database=None)
PARSER = MarkdownIt("commonmark").enable("table")
FOLD = r"<details><summary>[\w :]+</summary>|</details>"
TEMPLATES, CONFIG = Templates(), load_config()


def assert_inert(text):
    for block in PARSER.parse(text):
        for token in block.children or [block]:
            assert token.type not in ("link_open", "image")
            if token.type == "text":
                assert not re.search(r"@\w|#\d|GH-\d|://|www\.", token.content)
            if token.type.startswith("html"):
                assert re.fullmatch(rf"(<!-- auditbot[: ][^>]*-->|{FOLD})\s*", token.content)


@QUICK
@given(TEXT)
def test_prose_and_code_act_on_nothing(text):
    assert_inert(prose(text))
    assert_inert(code(text))
    assert_inert(shorten(prose(text), 12))


@QUICK
@given(TEXT)
def test_nothing_breaks_out_of_a_fence(text):
    assert [token.type for token in PARSER.parse(fence(text))] == ["fence"]


def test_plain_words_and_code_spans_are_left_as_they_are():
    line = 'names `draw_line`, and says "a sync for each pixel" (3.5× slower)'
    assert prose(line) == line


@settings(QUICK, max_examples=80)
@given(TEXT)
def test_no_field_of_a_finding_mentions_links_or_forges(text):
    error = bug(text, error=text, culprit=text, kind="crash", aten_op=text)
    fault = replace(error.evidence.fault, log=text, tensors={text: text})
    error = replace(error, id=text, repro=text, evidence=replace(error.evidence, fault=fault, placement=text))
    made = sweep(
        error, looping(text), replace(error, id="kernel", owner="torch"), version=text, flags={text: text}
    )
    made = replace(made, run=replace(made.run, notes=(text,)))
    proposal = propose(Audit.from_sweep(made), Known(), TEMPLATES, CONFIG, None)
    for draft in render_drafts(proposal.renderer, proposal.plan, proposal.matches).values():
        assert_inert(draft)
    assert {markers.read_block(w.block, IssueState).state.id for w in proposal.writes} == {
        text,
        looping(text).id,
    }
    for write in proposal.tracker_writes.values():
        assert markers.ticks_in(markers.read_block(write.block, TrackerState).text) == set()


def test_a_link_to_another_repository_leaves_no_backlink():
    finding = bug("RandomShear")
    renderer = Renderer(TEMPLATES, CONFIG.filing, Audit.from_sweep(sweep(finding)), "acme/audit")
    issues = [Issue(repository=name, number=7, title="@x") for name in ("pytorch/pytorch", "Acme/audit")]
    _, text = renderer.finding(finding, Match("possible", tuple(issues)))
    assert "- [`pytorch/pytorch#7`](https://redirect.github.com/pytorch/pytorch/issues/7)\n- #7" in text


def test_the_terminal_shows_text_as_text(capsys):
    print_findings([bug("[red]Op\n::error::x", error="\x1b[2J:smile: ##[group]")])
    output = capsys.readouterr().out
    assert r"\x1b[2J:smile:" in output
    assert "[red]Op" in output
    assert not re.search(r"\x1b|^\s*::|##\[", output, re.MULTILINE)
