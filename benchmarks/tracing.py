"""What `auditbot trace` costs on the emulator: time in a ResNet-18 training step, and memory."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import click

MAX_TIME_RATIO, MAX_MEMORY_RATIO = 2, 1.01
PROGRAM = """
import statistics, sys, time
import psutil, torch
from torch import nn

device = "mps" if sys.argv[1] == "traced" else "cpu"


def layer(inputs, outputs, size, stride):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(layer(inputs, outputs, 3, stride), nn.ReLU(), layer(outputs, outputs, 3, 1))
        self.short = layer(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.main(x) + self.short(x)).relu()


def steps(model, shape, count):
    optimizer = torch.optim.SGD(model.to(device).parameters(), 0.01, momentum=0.9)
    for _ in range(count):
        started = time.perf_counter()
        x, y = torch.rand(shape).to(device), torch.randint(10, shape[:1]).to(device)
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        yield time.perf_counter() - started


if device == "mps":
    small = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 10))
    small.register_forward_hook(lambda module, inputs, result: result + torch.zeros(10))  # an error to mend
    sizes = [psutil.Process().memory_info().rss for _ in steps(small, (4, 8), 1000)]
    print("memory", sizes[99], sizes[999])
widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
blocks = (Block(*pair) for pair in zip(widths, widths[1:]))
stem = (layer(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
resnet = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))
print("step", statistics.median(steps(resnet, (8, 3, 224, 224), 7)))
"""


def printed(*arguments):
    output = subprocess.run([sys.executable, *arguments], capture_output=True, text=True).stdout
    return {
        name: [*map(float, text.split())] for name, text in re.findall(r"(?m)^(memory|step) (.*)", output)
    }


@click.command(help=__doc__)
def main():
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(PROGRAM)
        [bare] = printed(script, "bare")["step"]
        traced = printed("-m", "auditbot", "trace", "--device=emulated-mps", script, "traced")
    [step], (early, late) = traced["step"], traced["memory"]
    click.echo(f"a step of 8 images: {step:.2f} s traced, {bare:.2f} s on the CPU")
    click.echo(f"  ratio {step / bare:.2f}; the target is at most {MAX_TIME_RATIO}")
    click.echo(f"memory: {late / 1e6:.1f} MB after 1,000 steps, {early / 1e6:.1f} MB after 100")
    click.echo(f"  ratio {late / early:.3f}; the target is at most {MAX_MEMORY_RATIO}")
    raise SystemExit(step / bare > MAX_TIME_RATIO or late / early > MAX_MEMORY_RATIO)


if __name__ == "__main__":
    main()
