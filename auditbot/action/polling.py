"""The step that asks whether there is a nightly to sweep. It reads the tracker, and writes nothing."""

from contextlib import closing

from auditbot.action import runner
from auditbot.action.runner import Workspace
from auditbot.config import Config, load_config
from auditbot.errors import AuditError, InputError
from auditbot.github.client import NO_TOKEN, Client, check_authors, check_repository, find_credentials
from auditbot.github.issues import listing
from auditbot.github.torch_builds import APPLE_SILICON, list_nightlies
from auditbot.render.templates import code
from auditbot.runs.order import lane_name, version
from auditbot.triage.board import Known, Tracker, read_board


def poll(work: Workspace) -> None:
    config = load_config(work.config)
    nightlies = list_nightlies(APPLE_SILICON)
    if not nightlies:
        raise AuditError("The index lists no nightly of torch for Apple silicon. Try again later.")
    newest = nightlies[-1]
    tracker = _tracker(work.inputs.repository, config)
    swept = tracker.state.lanes.get(lane_name(config.library, work.inputs.device or "mps", newest))
    if tracker.is_closed or not tracker.readable:
        due, why = "", "but the tracker is closed or cannot be read, so no sweep could be recorded"
    elif swept and version(swept.stamp.torch_version) >= version(newest):
        due, why = "", "and it has been swept"
    else:
        due, why = newest, "and it has not been swept"
    runner.set_outputs({"nightly": due})
    runner.add_summary(f"The newest nightly is torch {code(newest)}, {why}.")


def _tracker(repository: str, config: Config) -> Tracker:
    if (credentials := find_credentials()) is None:
        raise InputError(f"Cannot read the tracker: {NO_TOKEN}.")
    known, logins = Known(), config.github.logins
    with closing(Client(credentials, config.github)) as client:
        check_repository(client, repository)
        known.add(listing(client, repository, direction="asc"))
    check_authors(known.issues.values(), logins)
    return read_board(known, repository=repository, logins=logins, tracker_titles={}).tracker("tracker")
