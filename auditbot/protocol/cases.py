"""Makes cases from a call, one for each placement and shape, and the jobs that run them."""

import ast

from msgspec.structs import replace

from auditbot.protocol.messages import Probe, TrySetting
from auditbot.records.cases import NO_FORM, Call, Case, Placement, Setting, Shape
from auditbot.records.measurements import Fault

SCENE = "real_"  # begins the name of each variable that only holds a part of the real scene
_WIDE = {"B": 1, "H": 8, "W": 2112}  # Past 2,048, float16 cannot tell neighbouring columns apart.
# Also the middle is past 2,048, and the number of pixels past 65,504, which is the most that float16 holds.
_STRIP = {"B": 1, "H": 16, "W": 4202}
_MANY = {"B": 1, "N": 2101}
_LEAST_SIZES = {"B": 2, "H": 16, "W": 16}  # An example of one sample and a few pixels shows too little.


def volume(sizes: dict[str, int]) -> int:
    """Return a measure of how much data a shape holds."""
    return sizes.get("B", 1) * (
        sizes.get("H", 1) * sizes.get("W", 1) if sizes.keys() & {"H", "W"} else sizes.get("N", 1)
    )


def make_case(
    op: str, call: Call, placement: Placement, shape: Shape = Shape.BASE, *, index: int = 0
) -> Case:
    sizes = call.sizes if shape == Shape.BASE else call.shapes[shape]
    lines = [f"{variable} = {source}" for variable, source in call.inputs.items()]
    return Case(
        op=op,
        call=index,
        call_id=call.identity(op),
        placement=placement,
        shape=shape,
        imports=call.imports,
        setup=with_sizes("\n".join([*lines, call.builds[placement]]).strip(), sizes),
        invocation=with_sizes(call.invocation, sizes),
        form=call.form or NO_FORM,
        trusted=call.trusted,
        random=call.random,
        random_weights=call.random_weights,
    )


def other_small_case(op: str, call: Call, placement: Placement, index: int = 0) -> Case:
    """Return a case that is quick to run, at other sizes than the call's own."""
    sizes = {symbol: 3 if symbol == "B" else 64 if size < 64 else 128 for symbol, size in call.sizes.items()}
    return at_sizes(op, call, placement, index, sizes)


def at_sizes(op: str, call: Call, placement: Placement, index: int, sizes: dict[str, int]) -> Case:
    """Return a call's base case with other values for those of these sizes that it has."""
    own = {symbol: sizes.get(symbol, size) for symbol, size in call.sizes.items()}
    return make_case(op, replace(call, sizes=own), placement, index=index)


def job_for(case: Case, call: Call, seeds: int = 1, fault: Fault | None = None) -> Probe | TrySetting:
    """Return the job that runs a case of `call` again, as a sweep ran it. Every command asks here.

    `fault` is the one to look for. If it killed the process, the job also names the kernel that ran.
    """
    watch_kernels = bool(fault and fault.fatal)
    if case.setting == Setting.PLAIN:
        return Probe(case, seeds, watch_kernels)
    job = setting_job(case.op, call, case.placement, case.call, case.setting)
    return replace(job, watch_kernels=watch_kernels, every_input=bool(fault))


def setting_job(op: str, call: Call, placement: Placement, index: int, setting: Setting) -> TrySetting:
    """Return the job that tries a call in a setting. Only an op's main calls also get special inputs."""
    sizes = {symbol: max(size, _LEAST_SIZES.get(symbol, 0)) for symbol, size in call.sizes.items()}
    case = at_sizes(op, call, placement, index, sizes | call.least_sizes)
    is_main = not call.heavy and (bool(call.sizes) or index == 0 or call.origin in ("recipe", "method"))
    can_grow = is_main and not call.sizes.keys().isdisjoint("WN")  # The worker sees what that would cost.
    is_main = is_main and (setting == Setting.FLOAT16 or not call.costly)
    can_widen = is_main and "W" in call.sizes and not call.costly
    wide = at_sizes(op, call, placement, index, _WIDE) if can_widen else None
    large = at_sizes(op, call, placement, index, _STRIP if "W" in call.sizes else _MANY)
    return TrySetting(replace(case, setting=setting), is_main, wide, large if can_grow else None)


def with_sizes(source: str, sizes: dict[str, int]) -> str:
    """Put numbers in the place of size symbols, leaving keywords such as `H=` as they are."""
    lines = [bytearray(line.encode()) for line in source.split("\n")]  # ast counts columns in bytes
    names = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name) and node.id in sizes]
    for node in sorted(names, key=lambda node: node.col_offset, reverse=True):
        lines[node.lineno - 1][node.col_offset : node.end_col_offset] = str(sizes[node.id]).encode()
    return "\n".join(line.decode() for line in lines)
