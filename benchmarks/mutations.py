"""Does `auditbot review` notice small edits? It makes them one at a time in a clone of kornia.

RUN is a sweep of that commit, which says what functions the ops reach. The edits are seeded, and fall
on any line of those, also in branches that no call takes. An edit is caught if the review fails or
lists a change, and named if it says that the line did not run. Some edits change nothing, as a lost
`device=` on a scalar, so read the others: their diffs and reports stay in OUT.
"""

import ast
import json
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import click

TARGET = 0.95
FACTORIES = ("zeros", "ones", "arange", "linspace", "eye", "tensor", "full")


def is_torch_call(node, *names):
    return isinstance(node, ast.Call) and ast.unparse(node.func) in [f"torch.{name}" for name in names]


def is_tensor(node):
    return is_torch_call(node, "stack", "cat", "where", "matmul", "sqrt", "exp", "sum", "clamp", "abs")


def without_device(node):
    if is_torch_call(node, *FACTORIES) and any(each.arg == "device" for each in node.keywords):
        return ast.unparse(ast.Call(node.func, node.args, [k for k in node.keywords if k.arg != "device"]))
    return None


def flipped(node):
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        other = ast.Sub() if isinstance(node.op, ast.Add) else ast.Add()
        return f"({ast.unparse(ast.BinOp(node.left, other, node.right))})"
    return None


def as_view(node):
    is_method = isinstance(node, ast.Attribute) and node.attr == "reshape"
    return f"({ast.unparse(node.value)}).view" if is_method and ast.unparse(node.value) != "torch" else None


def misspelt(node):
    return f"{node.id}x" if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) else None


# Each gives the new text of a node, or None if it does not apply.
HARMFUL = {
    "lost device": without_device,
    "double": lambda node: f"{ast.unparse(node)}.double()" if is_tensor(node) else None,
    "detach": lambda node: f"{ast.unparse(node)}.detach()" if is_tensor(node) else None,
    "flipped sign": flipped,
    "typo": misspelt,
    "view": as_view,
}
HARMLESS = {
    "clone": lambda node: f"{ast.unparse(node)}.clone()" if is_tensor(node) else None,
    "contiguous": lambda node: f"{ast.unparse(node)}.contiguous()" if is_tensor(node) else None,
    "times one": lambda node: f"({ast.unparse(node)} * 1)" if is_torch_call(node, "sqrt", "exp") else None,
    "tuple": lambda node: f"({node.id},)[0]" if misspelt(node) and node.id != "super" else None,
}


def reached_functions(run, clone):
    """Return the file and the syntax of each function that an op reaches."""
    lines = map(json.loads, (run / "results.jsonl").read_text().splitlines())
    names = {name for line in lines for name in line.get("reaches", ())}
    found = []
    for path in sorted((clone / "kornia").rglob("*.py")):
        module = ".".join(path.relative_to(clone).with_suffix("").parts).removesuffix(".__init__")
        for top in ast.parse(path.read_bytes()).body:
            is_class = isinstance(top, ast.ClassDef)
            for node in (n for n in (top.body if is_class else [top]) if isinstance(n, ast.FunctionDef)):
                if f"{module}:{f'{top.name}.' * is_class}{node.name}" in names:
                    found.append((path, node))
    return found


def edits(functions, kinds, count, chance):
    """Yield edits of each kind in turn, each in another function."""
    waiting = chance.sample(functions, len(functions))
    for number in range(count):
        kind = list(kinds)[number % len(kinds)]
        for path, function in waiting:
            in_text = {
                inner for n in ast.walk(function) if isinstance(n, ast.JoinedStr) for inner in ast.walk(n)
            }
            nodes = (
                node for statement in function.body for node in ast.walk(statement) if node not in in_text
            )
            if fitting := [node for node in nodes if kinds[kind](node)]:
                waiting.remove((path, function))
                node = chance.choice(fitting)
                yield kind, path, node, kinds[kind](node)
                break


def review(clone, out, path, node, text, budget):
    """Return what the review made of one edit."""
    source = path.read_bytes()
    lines = source.splitlines(keepends=True)
    before, after = (
        lines[node.lineno - 1][: node.col_offset],
        lines[node.end_lineno - 1][node.end_col_offset :],
    )
    lines[node.lineno - 1 : node.end_lineno] = [before + text.encode() + after]
    path.write_bytes(b"".join(lines))
    try:
        options = ["--device=emulated-mps", f"--out={out}", f"--budget={budget}"]
        command = [sys.executable, "-P", "-m", "auditbot", "review", "HEAD", *options]
        status = subprocess.run(command, cwd=clone, capture_output=True).returncode
        (out / "edit.diff").write_bytes(subprocess.check_output(["git", "diff"], cwd=clone))
    finally:
        path.write_bytes(source)
    if status:
        return {1: "failed", 3: "not compared"}.get(status, f"exit status {status}")
    if json.loads((out / "compare.json").read_text())["changed"]:
        return "changed"
    return "named" if json.loads((out / "review.json").read_text())["not_run"] else "passed"


@click.command(help=__doc__)
@click.argument("clone", type=click.Path(exists=True, path_type=Path, resolve_path=True))
@click.argument("run", type=click.Path(exists=True, path_type=Path))
@click.argument("out", type=click.Path(path_type=Path, resolve_path=True))
@click.option("--harmful", default=100)
@click.option("--harmless", default=20)
@click.option("--seed", default=0)
@click.option("--budget", default="5m", help="Of each review.")
def main(clone, run, out, harmful, harmless, seed, budget):
    functions, outcomes = reached_functions(run, clone), []
    for kinds, count in ((HARMFUL, harmful), (HARMLESS, harmless)):
        outcomes.append(Counter())
        for number, (kind, path, *edit) in enumerate(edits(functions, kinds, count, random.Random(seed))):
            name = f"{kind.replace(' ', '-')}-{number}"
            outcome = review(clone, out / name, path, *edit, budget)
            outcomes[-1][outcome] += 1
            click.echo(f"{name}: {outcome}, at {path.relative_to(clone)}:{edit[0].lineno}")
    of_harmful, of_harmless = outcomes
    caught, passed = (
        of_harmful["failed"] + of_harmful["changed"],
        of_harmless["passed"] + of_harmless["named"],
    )
    click.echo(f"Harmful edits: {dict(of_harmful)}. Harmless ones: {dict(of_harmless)}.")
    click.echo(
        f"{caught} of {harmful} are caught. The target is {TARGET:.0%} of those that change behaviour."
    )
    raise SystemExit(caught < TARGET * harmful or passed < harmless)


if __name__ == "__main__":
    main()
