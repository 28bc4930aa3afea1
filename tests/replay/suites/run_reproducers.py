"""Prints whether each reproducer in a findings file triggers on the planted device, and on the CPU."""

import contextlib
import io
import json
import os
import sys
import time
from pathlib import Path

import torch
from known_kernel_bugs import KnownBugs

torch.set_num_threads(1)  # A fork would hang in a thread pool.
device = KnownBugs()
device.start()
with device.active():
    torch.testing.assert_close(torch.ones(1), torch.ones(1))  # Loads what each fork would.


def triggers(finding, device_type):
    """Run it in a fork, since it may abort or leave the device changed."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    time.perf_counter, printed, status = device.clock, io.StringIO(), 1
    with contextlib.suppress(Exception), device.active(), contextlib.redirect_stdout(printed):
        exec(finding["repro"].replace('device = "mps"', f'device = "{device_type}"'), {})
        times = [float(line.split()[1]) for line in printed.getvalue().splitlines()]
        status = bool(times) and times[1] > 3 * times[0]
    os._exit(status)


findings = json.loads(Path(sys.argv[1]).read_text())["findings"]
print(json.dumps({f["aten_op"]: [triggers(f, "mps"), triggers(f, "cpu")] for f in findings}))
