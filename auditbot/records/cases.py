"""What to call: public ops, calls of them, and cases that are ready to run."""

import textwrap
from fnmatch import fnmatchcase
from typing import Literal

from auditbot.records.base import Record

Origin = Literal["recipe", "example", "guess"]

# The shape of a case that has the sizes of its source, where errors and values are checked.
BASE_SHAPE = "base"
SMALL_SIZE = 256
# Where a call starts to grow.
SMALLEST_SHAPES = (f"{SMALL_SIZE}x{SMALL_SIZE}", f"N={SMALL_SIZE}", "batch 1")

_TIMING_SCRIPT = """\
import time
{imports}

device = "{device}"


def milliseconds(device):
{setup}
    samples = []
    for _ in range(6):
        start = time.perf_counter()
        {invocation}
        getattr(torch, device).synchronize()
        samples.append(time.perf_counter() - start)
    return 1000 * sorted(samples[1:])[2]


for side in ("cpu", device):
    print(f"{{side}}: {{milliseconds(side):.3f}} ms")
"""


class Op(Record):
    name: str  # "kornia.image.draw_line"
    definition: str  # "kornia.image.draw:draw_line"
    location: str  # "kornia/image/draw.py:draw_line"
    aliases: tuple[str, ...] = ()  # "kornia.utils.draw_line"

    def matches(self, pattern: str) -> bool:
        return any(fnmatchcase(name, pattern) for name in (self.name, *self.aliases))


class Call(Record, kw_only=True, omit_defaults=True):
    """A call that passed on the CPU, as source in which B, H, W and N stand for sizes."""

    origin: Origin
    # False for a guess that the documentation does not back. It may be invalid although
    # the CPU accepts it, so it proves no crash and no wrong result.
    trusted: bool
    random: bool
    sizes: dict[str, int]  # of the symbols that it uses
    imports: str
    inputs: dict[str, str]  # variable: expression
    builds: dict[str, str]  # placement: the lines that make `module`; one empty entry for a function
    invocation: str


class Case(Record, kw_only=True, omit_defaults=True):
    """The lines that a worker executes and that an issue shows."""

    op: str
    call: int = 0  # which of the op's calls it comes from
    placement: str  # how the module reached the device: "to", "inputs", ...
    shape: str  # BASE_SHAPE, "256x256", "1024x1024", "batch 8", ...
    imports: str
    setup: str
    invocation: str  # the expression that is counted and timed
    trusted: bool = True
    random: bool = False

    def prelude(self, device: str, seed: int = 0) -> str:
        """Return the script up to the invocation."""
        return f'{self.imports}\n\ndevice = "{device}"\ntorch.manual_seed({seed})\n{self.setup}'.rstrip()

    def script(self, device: str, seed: int = 0) -> str:
        return f"{self.prelude(device, seed)}\nresult = {self.invocation}\n"

    def timing_script(self, device: str) -> str:
        """Return a script that prints the invocation's time on the CPU and on the device."""
        setup = textwrap.indent(f"torch.manual_seed(0)\n{self.setup}".strip(), "    ")
        return _TIMING_SCRIPT.format(
            imports=self.imports, device=device, setup=setup, invocation=self.invocation
        )
