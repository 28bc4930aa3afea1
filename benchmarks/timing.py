"""auditbot's timing against `blocked_autorange()` with its defaults, on the same 40 cases.

The cases are sampled from those that a run counted. Give it a run of the device to time.
"""

import random
import time
from pathlib import Path

import click
from msgspec.structs import replace
from torch.utils.benchmark import Timer

from auditbot.config import load_config
from auditbot.protocol.isolation import refuse_network
from auditbot.protocol.library_source import LibrarySource
from auditbot.runs.folder import read_journal, read_run
from auditbot.worker.bench import CPU, Bench, Prepared, Refused
from auditbot.worker.measure.timing import time_case
from auditbot.worker.session import open_device

TARGET = 1 / 5


def autorange_ratio(case, bench):
    medians = {}
    for device_type in (CPU, bench.device.type):
        with bench.on(device_type):
            prepared = Prepared(case, device_type, 0)
            sync = (lambda: None) if device_type == CPU else bench.device.synchronize
            names = {"call": prepared.invoke, "sync": sync}
            medians[device_type] = Timer("call(); sync()", globals=names).blocked_autorange().median
    return medians[bench.device.type] / medians[CPU]


def timed(work, *arguments):
    started = time.perf_counter()
    return work(*arguments), time.perf_counter() - started


@click.command(help=__doc__)
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--seed", default=0)
def main(run, seed):
    config = replace(load_config(), device=read_run(run).environment.device)
    # Timer's default is one thread, and the verdicts can agree only on equal terms.
    config = replace(config, timing=replace(config.timing, cpu_threads=1))
    limits = config.timing
    refuse_network(Refused)
    bench = Bench(open_device(config)[1], LibrarySource("", ()), config, lambda *_: None)
    counted = sorted((m for m in read_journal(run) if m.counts and not m.confirms), key=lambda m: m.key)
    ours_s = theirs_s = 0.0
    compared = differing = 0
    for case in random.Random(seed).sample([m.case for m in counted], 40):
        for device_type in (CPU, bench.device.type):  # Neither pays for imports or compiled kernels.
            bench.run(case, device_type)
        timing, seconds = timed(time_case, case, bench)
        ours_s += seconds
        ratio, seconds = timed(autorange_ratio, case, bench)
        theirs_s += seconds
        if not limits.fast_ratio <= ratio <= limits.slow_ratio:
            compared += 1
            if (ratio > 1) != (timing.ratio > 1) or (timing.verdict == "slower" and ratio < 1):
                differing += 1
                click.echo(f"{case.op} at {case.shape}: {timing.ratio:.2f}× against {ratio:.2f}×")
    click.echo(f"40 cases on {bench.device.chip()}: {ours_s:.1f} s against {theirs_s:.1f} s")
    click.echo(f"ratio {ours_s / theirs_s:.3f}; the target is at most {TARGET}")
    click.echo(f"{differing} of the {compared} verdicts outside the band differ")
    raise SystemExit(ours_s / theirs_s > TARGET or differing > 0)


if __name__ == "__main__":
    main()
