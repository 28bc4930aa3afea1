"""The types of the config. Every default, and what each key means, is in `config.yaml`."""

from typing import Annotated

from msgspec import Meta

from auditbot.records.base import Record
from auditbot.records.cases import Op
from auditbot.records.kinds import Kind

AtLeastZero = Annotated[int, Meta(ge=0)]
AtLeastOne = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(ge=0, le=1e9)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Share = Annotated[float, Meta(ge=0, le=1)]
ImportPath = Annotated[str, Meta(pattern=r"^[\w.]+:\w+$")]
Repository = Annotated[str, Meta(pattern=r"^[\w.-]+/[\w.-]+$")]


class SweepConfig(Record):
    timeout_s: Positive
    seeds: AtLeastOne
    hang_ratio: Positive
    confirm_share: Share
    skip_repeats: bool


class WorkersConfig(Record):
    count: AtLeastZero
    recycle_after: AtLeastOne
    start_timeout_s: Positive
    pass_variables: tuple[str, ...]
    weights: str | None


class DeviceConfig(Record):
    backend: ImportPath
    memory_gb: Positive
    work_gb: Positive
    variables: dict[str, str]
    max_workers: AtLeastZero = 0
    memory_share: Share = 0


class CatalogConfig(Record):
    max_guesses: AtLeastZero
    work_gb: Positive
    max_variants: AtLeastZero
    cache: bool


class ValuesConfig(Record):
    error_factor: Positive
    min_error: Amount
    min_wrong_share: Share
    input_noise: Share


class LaunchBoundConfig(Record):
    growth_factor: Positive
    growth_listed: AtLeastOne
    growth_min: AtLeastOne
    tiny_elements: AtLeastZero
    tiny_calls: AtLeastOne
    decisive_ratio: Positive
    spare_syncs: AtLeastOne


class TimingConfig(Record):
    slow_ratio: Positive
    fast_ratio: Positive
    min_samples: AtLeastOne
    max_samples: AtLeastOne
    max_s: Positive
    warm_ms: Amount
    min_slow_ms: Amount
    min_lost_ms: Amount
    drift_ratio: Positive
    cpu_threads: AtLeastZero


class ExplainConfig(Record):
    costliest: AtLeastZero
    top_kernels: AtLeastOne
    kernel_share: Share
    min_kernel_ms: Amount
    copy_factor: Amount
    waste_factor: Positive
    min_waste_mb: Amount
    min_gain: Positive
    issue_gain: Positive
    patch_tries: AtLeastZero
    patch_ops: AtLeastOne
    alternative_arguments: tuple[str, ...]
    patterns: tuple[ImportPath, ...]


class ReplayConfig(Record):
    max_signatures: AtLeastOne
    max_call_mb: Positive
    max_disk_mb: Positive
    stall_s: Positive
    varied_calls: AtLeastZero
    slow_ratio: Positive


class RecordingConfig(Record):
    calls_an_op: AtLeastOne
    max_s: Positive
    test_s: Positive
    memory_gb: Positive
    disk_mb: Positive


class Accepted(Record):
    """Findings that people have chosen to live with. Each key that is given must match."""

    reason: str = ""
    finding: str | None = None
    op: str | None = None
    kind: Kind | None = None
    torch: str | None = None


class FilingConfig(Record):
    predicted: bool
    nightly: bool
    kinds: tuple[Kind, ...]
    max_new: AtLeastZero
    max_open: AtLeastZero
    max_writes: AtLeastZero
    recent_issues: AtLeastZero
    close_after: AtLeastOne
    lane_days: AtLeastOne
    tracker_rows: AtLeastZero
    noise_ratio: Positive
    broken_min_ops: AtLeastOne
    broken_share: Share
    labels: tuple[str, ...]
    templates: str | None


class GitHubConfig(Record):
    logins: tuple[str, ...]
    timeout_s: Positive
    write_pause_s: Amount
    max_wait_s: Amount
    wait_budget_s: Amount
    max_searches: AtLeastZero
    torch_repository: Repository
    torch_labels: dict[str, str]


class LibraryConfig(Record):
    repository: Repository | None
    skip: dict[str, str]
    calls_from: tuple[str, ...]
    supports: tuple[str, ...]
    checks: tuple[str, ...]
    probability_arguments: tuple[str, ...]
    placement_methods: dict[str, str]
    arguments: dict[str, tuple[str, ...]]
    recipes: dict[str, tuple[str, ...]]
    helper_names: dict[Annotated[str, Meta(pattern=r"^\w*\*\w*$")], str]

    def why_skipped(self, op: Op) -> str | None:
        return next((reason for pattern, reason in self.skip.items() if op.matches(pattern)), None)


class Config(Record):
    library: str
    device: str
    sweep: SweepConfig
    workers: WorkersConfig
    devices: dict[str, DeviceConfig]
    catalog: CatalogConfig
    values: ValuesConfig
    launch_bound: LaunchBoundConfig
    timing: TimingConfig
    explain: ExplainConfig
    replay: ReplayConfig
    recording: RecordingConfig
    accepted: tuple[Accepted, ...]
    filing: FilingConfig
    github: GitHubConfig
    libraries: dict[str, LibraryConfig]

    @property
    def audited(self) -> LibraryConfig:
        """Return the description of the library that is audited."""
        return self.for_library(self.library)

    def for_library(self, name: str) -> LibraryConfig:
        by_folded = {key.lower(): library for key, library in self.libraries.items()}
        package = name.partition(".")[0]
        return self.libraries.get(package) or by_folded.get(package.lower(), self.libraries["default"])


def patterns_in(key: str) -> list[str]:
    return [pattern.strip() for pattern in key.split(",")]
