"""One sweep in long-lived workers, against one fresh process for each op.

Both do the same jobs for the same sampled ops, with one worker at a time, and both include
their start-up. Confirmation is left out of both: it always takes a fresh process.
"""

import random
import tempfile
import time
from contextlib import closing
from pathlib import Path

import click
from msgspec.structs import replace

from auditbot.config import load_config
from auditbot.config.overrides import SweepRequest, with_request
from auditbot.engine.pool.journal import Journal
from auditbot.engine.pool.pool import Pool
from auditbot.engine.pool.process import Worker
from auditbot.engine.pool.survey import survey_with
from auditbot.engine.sweep.stages import SweepStages

TARGET = 1 / 10


def seconds_to_measure(ops, environment, config):
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        journal = Journal(Path(folder))
        with closing(Pool(Worker(config), journal)) as pool:
            SweepStages(ops, environment, pool, journal, config).measure()
    return time.perf_counter() - started


@click.command(help=__doc__)
@click.option("--device", default="emulated-mps")
@click.option("--seed", default=0)
def main(device, seed):
    config = with_request(load_config(), SweepRequest(device=device))
    config = replace(config, workers=replace(config.workers, count=1))
    with closing(Worker(config)) as worker:
        survey = survey_with(worker)
    ops = random.Random(seed).sample(survey.ops, 30)
    together = seconds_to_measure(ops, survey.environment, config)
    apart = sum(seconds_to_measure([op], survey.environment, config) for op in ops)
    click.echo(f"30 ops on {device}: {together:.1f} s in one worker, {apart:.1f} s in a process each")
    click.echo(f"ratio {together / apart:.3f}; the target is at most {TARGET}")
    raise SystemExit(together / apart > TARGET)


if __name__ == "__main__":
    main()
