"""`drafts/`: every issue as it would be posted."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from auditbot.records.findings import Finding
from auditbot.records.issues import Match
from auditbot.records.plan import Change, Plan
from auditbot.render.issues import NoRoom, Renderer
from auditbot.render.wording import short_name
from auditbot.runs import folder
from auditbot.triage import markers
from auditbot.triage.history import after_sighting, first_state


def render_drafts(renderer: Renderer, plan: Plan, matches: Mapping[str, Match]) -> dict[str, str]:
    """Return the text of each draft, by file name."""
    drafts = {}
    for tracker in plan.trackers:
        try:
            write = renderer.tracker(tracker.name, tracker.state, tracker.issue if tracker.send else None)
        except NoRoom:
            write = renderer.tracker(tracker.name, tracker.state, None)
        drafts[f"{tracker.name}.md"] = f"# {write.title}\n\n{write.block}"
    for finding in plan.findings:
        if finding.owner == "torch":
            title, text = renderer.finding(finding, matches.get(finding.id))
            drafts[_file_name(finding)] = f"# {title}\n\n{text}"
        else:
            drafts[_file_name(finding)] = _as_if_new(renderer, finding, matches)
    return drafts


def save_drafts(drafts: Mapping[str, str], out: Path) -> None:
    """Write the drafts and remove the stale ones. A file that is no draft of ours stays."""
    target = out / folder.DRAFTS
    with folder.writing_to(target):
        if target.is_symlink():  # A downloaded run folder must not choose where files go.
            target.unlink()
        target.mkdir(exist_ok=True)
        for path in folder.own_drafts(target):
            if path.name not in drafts:
                path.unlink()
    for name, text in drafts.items():
        folder.write_text(target / name, f"{text}\n\n{folder.draft_signature(name)}\n")


def _as_if_new(renderer: Renderer, finding: Finding, matches: Mapping[str, Match]) -> str:
    title, text = renderer.finding(finding, matches.get(finding.id))
    state = first_state(finding, title, after_sighting({}, finding, renderer.audit), renderer.audit)
    with suppress(NoRoom):  # What cannot be posted can still be read.
        text = renderer.write(
            Change(action="create", issue=None, state=state, evidence=finding), matches
        ).block
    return f"# {title}\n\n{text}"


def _file_name(finding: Finding) -> str:
    name = re.sub(r"[^A-Za-z0-9_]+", "-", short_name(finding))[:60].strip("-")
    parts = ("torch" if finding.owner == "torch" else "", finding.kind, name, markers.token(finding.id))
    return f"{'-'.join(filter(None, parts))}.md"
