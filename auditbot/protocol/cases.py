"""Makes cases from a call: one for each placement and shape."""

import ast

from msgspec.structs import replace

from auditbot.records.cases import Call, Case, Placement, Shape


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


def with_sizes(source: str, sizes: dict[str, int]) -> str:
    """Put numbers in the place of size symbols, leaving keywords such as `H=` as they are."""
    lines = [bytearray(line.encode()) for line in source.split("\n")]  # ast counts columns in bytes
    names = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name) and node.id in sizes]
    for node in sorted(names, key=lambda node: node.col_offset, reverse=True):
        lines[node.lineno - 1][node.col_offset : node.end_col_offset] = str(sizes[node.id]).encode()
    return "\n".join(line.decode() for line in lines)
