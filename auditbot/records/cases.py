"""What to call: public ops, calls of them, and cases that are ready to run."""

import ast
from fnmatch import fnmatchcase
from typing import Literal

from msgspec.structs import force_setattr

from auditbot.records.base import Code, Record, digest

# Where a call comes from. A "recorded" one was made by a test or a script, and an
# "earlier" one showed a finding in an earlier sweep. An "option" is the
# first call with one argument changed, and a "method" calls another method of the same class.
Origin = Literal["recipe", "example", "recorded", "guess", "earlier", "option", "method"]

_SMALL, _LARGE, _BATCH = 256, 1024, 8


class Shape(Code):
    """The sizes at which a call runs. `Call.shapes` has the numbers."""

    BASE = "base"  # the sizes of its source
    SMALL_IMAGE = "256x256"
    LARGE_IMAGE = "1024x1024"
    FEW_ITEMS = "N=256"
    MANY_ITEMS = "N=1024"
    ONE_SAMPLE = "batch 1"  # for a call that has no size but its batch
    BATCH = "batch 8"


# The shapes from which growth is measured.
SMALLEST_SHAPES = (Shape.SMALL_IMAGE, Shape.FEW_ITEMS, Shape.ONE_SAMPLE)


class Placement(Code):
    """How a case reaches the device. Any other value is a name from the config's `placement_methods`."""

    FUNCTION = "function"  # there is no module to move
    TO = "to"
    ARGUMENTS = "arguments"  # the constructor's tensors are on the device
    DEFAULT_DEVICE = "default-device"
    INPUTS = "inputs"  # the module stays where it was built
    AFTER_USE = "after-use"  # the module is used on the CPU first, and then moved
    KERNEL = "kernel"  # one aten call, with no library


class Setting(Code):
    """The dtype, memory layout and autograd mode in which a case runs."""

    PLAIN = "plain"  # float32, contiguous, forward
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    AUTOCAST = "autocast"
    BACKWARD = "backward"
    STRIDED = "strided"
    CHANNELS_LAST = "channels_last"
    # The plain call, with a small argument left on the CPU. Users choose it together with `plain`.
    SIDE_ARGUMENTS = "side-arguments"


# The settings beside the plain call, each with its family. A finding's id holds the family.
FAMILIES = {
    Setting.FLOAT16: "precision",
    Setting.BFLOAT16: "precision",
    Setting.AUTOCAST: "precision",
    Setting.BACKWARD: "backward",
    Setting.STRIDED: "layout",
    Setting.CHANNELS_LAST: "layout",
}
SETTINGS = (Setting.PLAIN, *FAMILIES)
# A minor fault is a finding of its own, so that an issue closes when only such a one is left.
MINOR_FAMILIES = {name: f"{name} minor".strip() for name in ("", *FAMILIES.values(), Setting.SIDE_ARGUMENTS)}
# The name of a call's own input, among the special ones on which a setting also tries it.
OWN_INPUT = "its own input"


def family_of(setting: Setting, *, is_minor: bool) -> str:
    family = "" if setting == Setting.PLAIN else FAMILIES.get(setting, setting)
    return MINOR_FAMILIES[family] if is_minor else family


class Op(Record):
    name: str  # "kornia.image.draw_line"
    definition: str  # "kornia.image.draw:draw_line"
    location: str  # "kornia/image/draw.py:draw_line"
    aliases: tuple[str, ...] = ()  # "kornia.utils.draw_line"
    exported: bool = True  # False for one that is only documented, and so may be a leftover helper
    about_mps: tuple[str, ...] = ()  # the paragraphs of its docstring that mention MPS

    def matches(self, pattern: str) -> bool:
        return any(fnmatchcase(name, pattern) for name in (self.name, *self.aliases))


class CallId(Record, array_like=True, order=True):
    """Names a call from one sweep to the next. Both fields are digests."""

    source: str = ""  # of its text, whatever the op's name and the sizes are
    outline: str = ""  # of its method, its options, and the rank and dtype of its tensors


NO_CALL = CallId()


class CallForm(Record, kw_only=True, omit_defaults=True):
    """What a call's invocation is made of, so that no one has to read it from the text."""

    method: str | None = None  # None where a function, or an instance, is called itself
    on_module: bool = False  # it is called on the variable `module`
    arguments: tuple[str, ...] = ()  # the parameters that are passed
    inputs: tuple[str, ...] = ()  # the variables that hold its tensors
    main_input: str | None = None  # the first argument, on which the op works

    @property
    def follows_the_call(self) -> bool:
        """Tell whether the method is given what the module's own call returns."""
        return self.arguments == ("*0",)

    @property
    def module_method(self) -> str | None:
        return self.method if self.on_module else None


NO_FORM = CallForm()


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
    builds: dict[Placement, str]  # the lines that make `module`; one empty entry for a function
    invocation: str
    form: CallForm | None = None  # None only in what releases up to d0642df stored
    outline: str = ""  # see CallId
    # A guess of a tensor that nothing describes, and that no example or test resembles. A fault that
    # the CPU has too may only show that nobody calls the op so.
    wild: bool = False
    plain_only: bool = False  # it runs only what the op's earlier calls run, or is too costly for settings
    costly: bool = False  # it gets special inputs only in float16
    heavy: bool = False  # so costly that it gets none, and no options
    random_weights: bool = False  # it is a whole model, not trained, so its values mean nothing
    least_sizes: dict[str, int] = {}  # at which a costly call still runs the same code, for its settings
    idle_settings: tuple[Setting, ...] = ()  # its trace shows that these cannot change what it does
    work: str = ""  # a digest of its inputs, lines, kernels and constants, which a forwarding module shares

    def __post_init__(self) -> None:
        if self.form is None:
            force_setattr(self, "form", _form_of_released(self))

    def identity(self, op: str) -> CallId:
        lines = [*self.inputs.values(), next(iter(self.builds.values()), ""), self.invocation]
        return CallId(digest([line.replace(op, "op") for line in lines]), self.outline)

    @property
    def shapes(self) -> dict[Shape, dict[str, int]]:
        """Return the sizes of each shape that the call grows to, smallest first."""
        axes = self.sizes.keys() - {"B"}
        small, large = ({"B": 1} | dict.fromkeys(axes, size) for size in (_SMALL, _LARGE))
        if axes - {"N"}:
            found = {Shape.SMALL_IMAGE: small, Shape.LARGE_IMAGE: large}
        elif axes:
            found = {Shape.FEW_ITEMS: small, Shape.MANY_ITEMS: large}
        else:
            found = {Shape.ONE_SAMPLE: small} if self.sizes else {Shape.BASE: {}}
        return found | ({Shape.BATCH: small | {"B": _BATCH}} if "B" in self.sizes else {})


def _form_of_released(call: Call) -> CallForm:
    """Work out the form of a call that was stored without one."""
    node = ast.parse(call.invocation, mode="eval").body
    if not isinstance(node, ast.Call):
        return NO_FORM
    owner, _, method = ast.unparse(node.func).partition(".")
    passed = [*map(ast.unparse, node.args), *(keyword.arg or "" for keyword in node.keywords)]
    is_method = owner == "module" and method != ""
    return CallForm(
        method=method if is_method else None,
        on_module=owner == "module",
        arguments=tuple(passed),
        inputs=tuple(call.inputs),
        main_input=None if is_method else next(iter(passed), None),
    )


class Case(Record, kw_only=True, omit_defaults=True):
    """The lines that a worker executes and that an issue shows."""

    op: str
    call: int = 0  # its place among the op's calls, in this sweep only
    call_id: CallId = NO_CALL
    placement: Placement
    shape: Shape
    setting: Setting = Setting.PLAIN
    imports: str
    setup: str
    invocation: str  # the expression that is counted and timed
    form: CallForm = NO_FORM
    context: str = ""  # a context manager around the invocation
    trusted: bool = True
    random: bool = False
    random_weights: bool = False

    @property
    def called(self) -> str:
        """Return the name of the method that it calls, or else the op's."""
        return self.form.method or self.op.rpartition(".")[2]

    def prelude(self, device: str, seed: int = 0) -> str:
        """Return the script up to the invocation."""
        return f'{self.imports}\n\ndevice = "{device}"\ntorch.manual_seed({seed})\n{self.setup}'.rstrip()

    def statement(self, name: str = "result") -> str:
        """Return the invocation, assigned to a name."""
        line = f"{name} = {self.invocation}"
        return f"with {self.context}:\n    {line}" if self.context else line
