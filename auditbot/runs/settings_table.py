"""How each subpackage fared in each setting."""

from collections import defaultdict

from auditbot.records.cases import FAMILIES
from auditbot.records.runs import SettingsTable, Sweep


def settings_table(sweep: Sweep) -> SettingsTable:
    """An op fails in a setting if a confirmed finding that merits an issue shows there."""
    failing = {(s.op, s.setting) for f in sweep.findings if not f.tracker_only for s in f.sightings}
    tried: dict[str, dict[str, set[str]]] = defaultdict(lambda: {setting: set() for setting in FAMILIES})
    for measurement in sweep.measurements:
        if (
            measurement.case
            and measurement.case.setting in FAMILIES
            and (measurement.on_device or measurement.faults)
        ):
            subpackage = ".".join(measurement.op.split(".")[:-1][:2])
            tried[subpackage][measurement.case.setting].add(measurement.op)
    return {
        subpackage: {
            str(setting): (sum((op, setting) in failing for op in ops), len(ops))
            for setting, ops in by_setting.items()
        }
        for subpackage, by_setting in sorted(tried.items())
    }
