"""Faults that one default float32 forward call does not show."""

import json

import pytest
import torch
from markdown_it import MarkdownIt

from tests.support.sweeping import (
    WITHOUT_PATCHES,
    auditbot,
    raised_by_reproducers,
    selecting,
    short_names,
    sweep,
)


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("settings"), "--library", "planted_settings", *WITHOUT_PATCHES)


def test_exactly_the_planted_faults_merit_an_issue(audit):
    issues = {(*short_names(f), f["kind"], *f["settings"]) for f in audit.findings if not f["tracker_only"]}
    assert issues == {
        ("unit_length", "wrong-result", "float16"),
        ("sharpen", "unsupported-dtype", "float16", "bfloat16"),
        ("paste_product", "unsupported-dtype", "autocast"),
        ("variance", "wrong-result", "float16", "bfloat16"),
        ("magnitude", "wrong-result", "backward"),
        ("overwrites", "crash", "backward"),
        ("flatten", "crash", "strided", "channels_last"),
        ("loses_its_device", "device-placement"),
        ("vignette", "device-placement"),
        ("shade", "device-placement"),
        ("ramp_like", "device-placement"),
        ("shift", "device-placement"),
        ("frame", "device-placement"),
        ("smooth", "device-placement"),
        ("mirror", "device-placement"),
        ("pad", "device-placement"),
        ("tone", "device-placement"),
        ("Container", "device-placement"),
        ("Darken", "device-placement"),
        ("Pipeline", "device-placement"),
        ("Cached", "device-placement"),
    }


def test_each_error_has_a_test_that_fails_even_where_the_cpu_fails_too(audit):
    errors = [f for f in audit.findings if f["error"] and not f["tracker_only"]]
    assert [f["culprit"] for f in errors if not f["evidence"]["test"]] == []


def test_a_refusal_and_a_wider_result_are_tracker_lines_and_what_torch_always_does_is_none(audit):
    lines = {name for f in audit.findings if f["tracker_only"] for name in short_names(f)}
    assert lines >= {"refuses_half", "refuses_an_option", "widens"}
    assert not lines & {"healthy", "to_host", "main_axis", "Unlucky", "divide"}


@pytest.mark.parametrize(
    ("kind", "culprit", "start"),
    [
        ("wrong-result", "unit_length", "scaled = "),
        ("wrong-result", "variance", "spread = "),
        ("wrong-result", "magnitude", "length = "),
        ("device-placement", "loses_its_device", "copy = "),
        ("device-placement", "ramp_like", "ramp = "),
    ],
)
def test_the_line_that_first_goes_wrong_is_blamed(audit, kind, culprit, start):
    assert audit.finding(kind, culprit)["evidence"]["fault"]["culprit"]["source"].startswith(start)


def test_an_upload_is_blamed_on_the_caller_that_named_no_device_and_has_a_short_reproducer(audit):
    finding = audit.finding("device-placement", "shade")
    assert finding["evidence"]["upload"]["frame"]["source"].startswith("ramp = ")
    assert "mixing = torch.randn(4, 4).to(device)" in finding["repro"]


@pytest.mark.parametrize(
    ("culprit", "call"),
    [("frame", "style='faded'"), ("Darken.inverse", "module.inverse("), ("Pipeline.forward", "mask=mask")],
)
def test_a_bug_behind_an_option_a_second_method_or_a_mask_is_reproduced(audit, culprit, call):
    assert call in audit.finding("device-placement", culprit)["repro"]


def test_every_reproducer_raises_the_error_of_its_finding_or_fails_its_assertion(audit):
    findings = {f["id"]: f for f in audit.findings if f["error"]}
    raised = raised_by_reproducers(findings.values())
    assert len(findings) > 12
    for key, finding in findings.items():
        fault = finding["evidence"]["fault"]
        asserts = "assertion" in fault or "difference" in fault
        assert raised.get(key, "").startswith("AssertionError" if asserts else finding["error"]), finding


def test_the_drafts_the_tracker_and_the_report_show_the_setting(audit, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("filing: {predicted: true}")
    done = auditbot("triage", "--dry-run", "--run", audit.path, "--out", tmp_path, "--config", config)
    assert done.returncode == 0, done.stderr
    drafts = [path.read_text() for path in (tmp_path / "drafts").iterdir()]
    titles = [draft.partition("\n")[0] for draft in drafts]
    assert any("`paste_product`" in title and "autocast, on every device" in title for title in titles)
    [error] = (draft for draft in drafts if "`paste_product`" in draft.partition("\n")[0])
    assert "Give the operands of that step one dtype" in error
    pages = map(MarkdownIt("commonmark").enable("table").render, drafts)
    assert any("<th>Subpackage</th>" in page and ">autocast</th>" in page for page in pages)
    assert "Settings by subpackage" in (tmp_path / "report.html").read_text()
    ranked = [d["finding"] for d in json.loads((tmp_path / "plan.json").read_text())["decisions"]]
    by_id = {f["id"]: f for f in audit.findings if not f["tracker_only"]}
    has_setting = [bool(by_id[key]["settings"]) for key in ranked if key in by_id]
    assert has_setting == sorted(has_setting)


def test_only_the_chosen_settings_are_tried(tmp_path):
    ops = selecting("flatten", "magnitude")
    audit = sweep(tmp_path, "--library", "planted_settings", *ops, "--setting", "strided")
    assert [finding["settings"] for finding in audit.findings] == [["strided"]]


def test_an_unknown_setting_gets_the_choices(tmp_path):
    done = auditbot("sweep", "--setting", "half", "--out", tmp_path)
    assert done.returncode == 2
    assert "channels_last" in done.stderr


PRETRAINED = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Conv2d(3, 1, 1, bias=False)
        self.load_state_dict(torch.hub.load_state_dict_from_url("http://127.0.0.1:9/net.pth"))

    def forward(self, image):
        is_trained = bool((self.layer.weight == 7).all())
        return self.layer(image) * (torch.ones(image.shape[-1]) if is_trained else 1)
"""


def test_a_pretrained_model_runs_with_random_weights_or_with_those_in_a_named_folder(tmp_path):
    (tmp_path / "pretrained.py").write_text(PRETRAINED)
    untrained = sweep(tmp_path / "random", "--library", "pretrained", "--setting", "plain", path=[tmp_path])
    assert (untrained.run["exercised"], untrained.findings) == (["pretrained.Net"], [])

    torch.save({"layer.weight": torch.full((1, 3, 1, 1), 7.0)}, tmp_path / "net.pth")
    config = tmp_path / "config.yaml"
    config.write_text(f"{{library: pretrained, device: emulated-mps, workers: {{weights: '{tmp_path}'}}}}")
    trained = sweep(tmp_path / "trained", "--config", config, "--setting", "plain", path=[tmp_path])
    assert trained.causes() == {("device-placement", "Net.forward"): {"Net"}}


def test_a_sweep_says_when_its_calls_got_much_poorer(tmp_path):
    def notes_with(docstring):
        ops = (
            f'def op{n}(image):\n    """{docstring.format(n)}"""\n    return image * 2\n' for n in range(10)
        )
        (tmp_path / "fading.py").write_text("import torch\n" + "".join(ops))
        return sweep(tmp_path / "out", "--library", "fading", "--setting", "plain", path=[tmp_path]).run[
            "notes"
        ]

    assert notes_with(">>> op{}(torch.rand(1, 3, 4, 4))") == []
    assert "10 ops lost their docstring example" in notes_with("No example.")[0]


def test_a_library_cannot_tell_that_it_is_counted(tmp_path):
    (tmp_path / "wary.py").write_text(
        "import torch\n"
        "def shy(image):\n"
        "    for _ in range(500 * torch._C._len_torch_dispatch_stack()):\n"
        "        image[0, 0, 0, :1].neg()\n"
        "    return image * 2\n"
    )
    audit = sweep(tmp_path / "out", "--library", "wary", "--setting", "plain", path=[tmp_path])
    assert (audit.run["ops"]["scaled"], audit.findings) == (1, [])
