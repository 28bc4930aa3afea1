"""Every input as people really save it: it reads like the clean file, or the message names the cause."""

import codecs
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from auditbot.config import load_config
from auditbot.errors import InputError
from auditbot.github.issues import read_issues
from auditbot.render.templates import Templates
from auditbot.runs import folder
from tests.support.github import sweeps

FINDING = {"id": "a", "kind": "crash", "owner": "library", "device": "mps", "subjects": ["k.é"]}
CLEAN = {
    "config.yaml": "libraries:\n  k:\n    recipes:\n      k.é:\n        - op(torch.rand(B, 3))\n",
    "issues.json": json.dumps([{"number": 1, "title": "é", "body": None}], indent=1, ensure_ascii=False),
    "findings.json": json.dumps({"findings": [FINDING]}, indent=1, ensure_ascii=False),
    "status.md.j2": "{% if true %}\né\n{% endif %}\nend\n",
}
READERS = {
    "config.yaml": load_config,
    "issues.json": lambda path: read_issues(path, "acme/vision"),
    "findings.json": folder.read_findings,
    "status.md.j2": lambda path: Templates(str(path.parent)).render("status"),
}
SAVED = {
    "BOM": lambda text: codecs.BOM_UTF8 + text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16 with no BOM": lambda text: text.encode("utf-16-le"),
    "PowerShell": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
}


def read(directory, name, content):
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return READERS[name](path)


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("way", SAVED)
def test_a_saved_file_reads_like_the_clean_one(tmp_path, name, way):
    clean = read(tmp_path, name, CLEAN[name])
    assert "é" in repr(clean)
    assert read(tmp_path, name, SAVED[way](CLEAN[name])) == clean


@pytest.mark.parametrize("name", CLEAN)
def test_an_encoding_that_cannot_be_told_is_refused(tmp_path, name):
    with pytest.raises(InputError, match=f"{name}.*Save it as UTF-8"):
        read(tmp_path, name, CLEAN[name].encode("cp1252"))


def test_a_config_that_was_copied_from_a_web_page_reads_like_the_clean_one(tmp_path):
    name = "config.yaml"
    assert read(tmp_path, name, CLEAN[name].replace(" ", "\xa0")) == read(tmp_path, name, CLEAN[name])


def test_the_letter_case_of_a_findings_keywords_makes_no_difference(tmp_path):
    typed = json.dumps({"findings": [FINDING | {"kind": "Crash", "owner": "Library ", "device": "MPS"}]})
    assert read(tmp_path, "findings.json", typed) == read(tmp_path, "findings.json", CLEAN["findings.json"])


def test_a_time_in_another_zone_is_the_same_moment(tmp_path):
    (issue,) = read(
        tmp_path, "issues.json", '[{"number":1,"title":"","closed_at":"2026-01-02T05:30:00+05:30"}]'
    )
    assert issue.closed_at == datetime(2026, 1, 2, tzinfo=UTC)


@pytest.mark.parametrize("name", ["issues.json", "findings.json"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("```json\n[]\n```", "line 1.*code fence"),
        ('{"é":\n// mine\n[]}', "line 2.*no comments"),
        ('{"éééé": [\n1,\n2,]}', "line 3.*comma before"),
        ("{'findings': []}", "line 1.*single quotes"),
        ("{\u201cfindings\u201d: []}", "line 1.*curly quotes"),
        ('{"a":\nNone}', "line 2.*write null"),
        (" \n", "is empty"),
    ],
)
def test_json_that_was_typed_or_pasted_is_refused_with_its_cause(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read(tmp_path, name, text)


def recipes(text):
    return f"libraries:\n  k:\n    recipes:\n      k.f: {text}\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("```yaml\ndevice: mps\n```", "line 1.*code fence"),
        ("sweep:\n\tseeds: 2", "line 2.*a tab"),
        ("filing:\n  labels: [\u201cgpu\u201d]", "line 2.*curly quotes"),
        ("library:", "library has no value"),
        ("filing: {labels: gpu}", "filing.labels.*it is a list"),
        ("devices: {mps: {variables: {A: 1}}}", "variables.A.*in quotes"),
        (recipes("op(1)"), "recipes.k.f.*it is a list"),
        (recipes("[op(1, 2)]"), "splits at each comma"),
        (recipes("\n      - op({'a': 1})"), "in quotes"),
        (recipes("['k.f(1)']"), "does not call `op`"),
        (recipes("['op']"), "does not call `op`"),
    ],
)
def test_a_mistake_in_the_config_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"config.yaml.*{cause}"):
        read(tmp_path, "config.yaml", text)


@pytest.mark.parametrize("name", ["crash.md", "crash.md.j2.txt", "Crash.md.j2", "crahs.md.j2"])
def test_a_misnamed_template_is_never_silently_left_out(tmp_path, name):
    (tmp_path / name).write_text("# mine")
    with pytest.raises(InputError, match=r"replaces no template.*crash\.md\.j2"):
        Templates(str(tmp_path))


QUICK = settings(derandomize=True, max_examples=100, deadline=None, database=None)
TYPED = st.lists(st.sampled_from([*'[]{}",:\\\n\0é9', "null", "1e999"]), max_size=3).map("".join)


@QUICK
@given(st.sampled_from(["issues.json", "findings.json"]), st.integers(0, 120), st.integers(0, 3), TYPED)
def test_any_edit_of_a_json_file_is_read_or_clearly_refused(tmp_path_factory, name, start, length, typed):
    text = CLEAN[name][:start] + typed + CLEAN[name][start + length :]
    try:
        records = read(tmp_path_factory.getbasetemp(), name, text)
    except InputError as error:
        records = [] if name in str(error) else None
    assert len(records) <= 1


@QUICK
@given(st.floats(0, 1))
def test_a_journal_that_is_cut_anywhere_keeps_its_whole_lines(tmp_path_factory, share):
    sweep = sweeps.sweep(sweeps.bug("A", "B", "C", error="é\u2028\r\n"))
    run = sweeps.save(sweep, tmp_path_factory.getbasetemp() / "cut")
    whole = (run / folder.JOURNAL).read_bytes()
    size = int(share * len(whole))
    (run / folder.JOURNAL).write_bytes(whole[:size])
    assert folder.read_journal(run) == list(sweep.measurements[: whole[: size + 1].count(b"\n")])


def test_half_of_a_surrogate_pair_becomes_a_question_mark(tmp_path):
    text = json.dumps({"findings": [FINDING | {"subjects": ["k.\udcff", "k.\U0001f600"]}]})
    [finding] = read(tmp_path, "findings.json", text.encode())
    assert finding.subjects == ("k.?", "k.\U0001f600")
