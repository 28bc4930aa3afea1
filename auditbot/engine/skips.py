"""Skips the settings whose outcome cannot differ from that of another case in the same sweep."""

from collections.abc import Sequence

from auditbot.config import Config
from auditbot.engine.pool import Ask, Pool
from auditbot.protocol.cases import volume
from auditbot.protocol.messages import TrySetting
from auditbot.records.cases import FAMILIES, Call, Setting
from auditbot.records.measurements import Measurement
from auditbot.records.verdicts import Reason

_EMULATOR = "auditbot.devices.emulated.device:EmulatedMps"


class Skips:
    """Only a case with no fault stands for another, so a finding keeps all its ops."""

    def __init__(self, pool: Pool, config: Config) -> None:
        self._pool, self._has_the_cpus_kernels = pool, config.devices[config.device].backend == _EMULATOR
        # The cases with no fault, by the work that they do, each with the volume of its call.
        self._clean: dict[tuple[object, ...], tuple[Measurement, int]] = {}

    def or_ask(self, job: TrySetting, call: Call, plain: Sequence[Measurement], ask: Ask) -> Measurement:
        """Run a job, or record why it need not run. `plain` holds the op's plain cases."""
        case = job.case
        of_call = (
            m for m in plain if m.case and (m.case.call, m.case.placement) == (case.call, case.placement)
        )
        before, is_autocast = next(of_call), case.setting == Setting.AUTOCAST
        if before.faults or case.setting not in FAMILIES:
            return ask(job)
        # On any other device, any kernel may get a layout wrong.
        if case.setting in call.idle_settings and (is_autocast or self._has_the_cpus_kernels):
            why = "autocast casts none of its kernels" if is_autocast else "it takes no view or strides"
            return self._pool.leave_out(job, Reason.SKIPPED, why, same_as=before.key)
        work = (call.work, case.setting, case.trusted, job.special_inputs, bool(job.wide), bool(job.large))
        twin, its_volume = self._clean.get(work, (None, 0))
        if call.work and twin and its_volume >= volume(call.sizes):
            why = f"{twin.op} ran the same lines on such inputs"
            return self._pool.leave_out(job, Reason.SKIPPED, why, same_as=twin.key)
        tried = ask(job)
        if not tried.faults and tried.ran_to_its_end:
            self._clean[work] = tried, volume(call.sizes)
        return tried
