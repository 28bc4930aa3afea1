"""General rewrites of aten calls. They only propose: `engine/verification.py` decides what is right.

To add one, write a function like these and list it under `explain.patterns` in the config.
"""

import ast
import copy
from collections.abc import Iterator
from string import ascii_lowercase

from torch import Tensor

from auditbot.rewrites.sites import Site, atom

# A pattern takes a site, and yields a summary and a replacement expression for each rewrite that fits.
Proposals = Iterator[tuple[str, str]]


def flatten_then_reduce(site: Site) -> Proposals:
    count = _trailing_dims(site) if site.kernel in ("sum", "mean", "amax", "amin") else 0
    if count > 1:
        reduced = f"{atom(site.operands(site.node)[0])}.flatten(-{count}).{site.kernel}(-1)"
        kept = f"[...{', None' * count}]" if _keeps_dims(site) else ""
        yield "Flatten the trailing dims, then reduce one", reduced + kept


def pool_windows(site: Site) -> Proposals:
    if site.kernel != "mean" or _trailing_dims(site) != 2:
        return
    across = _call_of("unfold", site.expanded(site.operands(site.node)[0]))
    if across and (down := _call_of("unfold", site.expanded(site.operands(across)[0]))):
        image = atom(site.operands(down)[0])
        size, step = (f"({ast.unparse(down.args[i])}, {ast.unparse(across.args[i])})" for i in (1, 2))
        # Pooling takes three or four dims, and the op may take any number.
        pooled = f"torch.nn.functional.avg_pool2d({image}.flatten(0, -3), {size}, {step})"
        yield "Pool instead of averaging unfolded windows", f"{pooled}.unflatten(0, {image}.shape[:-2])"


def contract(site: Site) -> Proposals:
    if product := _summed_product(site):
        left, right, letters, kept = product
        einsum = f'torch.einsum("...{letters},...{letters}->...{kept}", {_promoted(site, left, right)})'
        yield "Contract instead of multiplying and then summing", einsum


def contract_before_gathering(site: Site) -> Proposals:
    """`(x.index_select(d, i) * w).sum(...)` copies rows of x. Summing first leaves less to copy."""
    count, product = _trailing_dims(site), _summed_product(site)
    if not count or not product or not (gather := _call_of("index_select", site.expanded(product[0]))):
        return
    rows, dim, index = site.operands(gather)
    if site.value_of(dim) % site.args[0].dim() == site.args[0].dim() - count - 1:
        summed, picks = product[2], atom(index)
        every_pair = f'torch.einsum("...y{summed},...z{summed}->...yz", {_promoted(site, rows, product[1])})'
        # By flat positions, since TorchScript cannot index with tensors after `...`.
        positions = f"{picks} * len({picks}) + torch.arange(len({picks}), device={picks}.device)"
        gathered = f"{every_pair}.flatten(-2).index_select(-1, {positions})"
        yield "Contract first, then gather from the small result", gathered


def round_trip(site: Site) -> Proposals:
    if site.error is None:
        return
    values = [site.value_of(node) for node in site.all_operands(site.node)]
    places = [place for place, value in enumerate(values) if isinstance(value, Tensor)]
    if not places:
        return
    device_type = values[places[0]].device.type
    on_cpu, device = _on_cpu(site, places, device_type)
    source = ast.unparse(on_cpu).replace("device('cpu') if ", 'device("cpu") if ')
    is_single = isinstance(site.value_of(on_cpu), Tensor)
    summary = f"On {device_type.upper()}, run that call on the CPU and move its result back"
    yield summary, f"{source}.to({device})" if is_single else f"[part.to({device}) for part in {source}]"


def _on_cpu(site: Site, places: list[int], device_type: str) -> tuple[ast.expr, str]:
    """Return a call whose operands at these places leave that one type of device, and where they were."""
    call = copy.deepcopy(site.node)
    tensors = [site.all_operands(call)[place] for place in places]
    match like := tensors[0]:  # These are on the device of the whole, which is shorter to name.
        case (
            ast.Subscript(value=whole, slice=ast.Slice() | ast.Tuple())
            | ast.Call(func=ast.Attribute(value=whole, attr="detach" | "contiguous" | "float"), args=[])
        ):
            like = whole
    device = f"{atom(like)}.device"
    # TorchScript needs one type on both sides, and a library may script the function as it is imported.
    target = f"torch.device('cpu') if {atom(like)}.is_{device_type} else {device}"

    class OnCpu(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            if isinstance(node, ast.expr) and node in tensors:
                return ast.parse(f"{atom(node)}.to({target})", mode="eval").body
            return self.generic_visit(node)

    OnCpu().visit(call)
    return call, device


def _promoted(site: Site, left: ast.expr, right: ast.expr) -> str:
    """Return both factors cast to one dtype, as `*` would cast them and einsum does not."""
    site.preamble = f"common = torch.result_type({ast.unparse(left)}, {ast.unparse(right)})"
    return f"{atom(left)}.to(common), {atom(right)}.to(common)"


def _call_of(name: str, node: ast.expr) -> ast.Call | None:
    """Return the node if it calls a method or function of that name, with no keywords."""
    is_named = getattr(getattr(node, "func", None), "attr", None) == name
    return node if isinstance(node, ast.Call) and is_named and not node.keywords else None


def _reduced_dims(site: Site) -> list[int]:
    """Return the dims of a reduction that is written out at the site, counted from the end."""
    is_written_here = getattr(site.node.func, "attr", None) == site.kernel
    has_dims = len(site.args) > 1 and isinstance(site.args[1], list)
    if not is_written_here or not has_dims or site.kwargs.get("dtype"):
        return []
    rank = site.args[0].dim()
    return sorted(dim % rank - rank for dim in site.args[1]) if rank else []


def _trailing_dims(site: Site) -> int:
    dims = _reduced_dims(site)
    return len(dims) if dims == list(range(-len(dims), 0)) else 0


def _keeps_dims(site: Site) -> bool:
    return len(site.args) > 2 and site.args[2] is True


def _summed_product(site: Site) -> tuple[ast.expr, ast.expr, str, str] | None:
    """Return both factors, a letter for each dim from the first summed one, and the letters that stay."""
    dims = _reduced_dims(site) if site.kernel == "sum" and not _keeps_dims(site) else []
    product = site.expanded(site.operands(site.node)[0]) if dims else None
    if not (isinstance(product, ast.BinOp) and isinstance(product.op, ast.Mult)):
        return None
    letters = ascii_lowercase[: -dims[0]]
    kept = "".join(letter for dim, letter in enumerate(letters, dims[0]) if dim not in dims)
    return product.left, product.right, letters, kept
