"""The audited library's source: which frames are its own, and what stands there. No torch."""

import ast
import functools
import inspect
import io
import linecache
import re
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from auditbot.git import git
from auditbot.records.base import Frame

_MAX_STATEMENT = 400
_EXACT_TYPE = re.compile(r"\btype\(.*\) (is|==|!=|in|not in) .*Tensor\b")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class LibrarySource:
    def __init__(self, root: str, checks: Sequence[str], prefix: str | None = None) -> None:
        """`root` is the library's folder, or its only file. `prefix` stands before it in the paths shown."""
        self._root = Path(root)
        self.prefix = _prefix_in_checkout(self._root) if prefix is None else prefix
        self._checks = [pattern.lower() for pattern in checks]
        self._blamable: dict[Frame, bool] = {}
        self._file_by_path: dict[str, str | None] = {}

    def file_of(self, path: str) -> str | None:
        """Return a path as issues show it, or None if it is not the library's."""
        if path not in self._file_by_path:
            is_inside = Path(path).is_relative_to(self._root)
            file = self.prefix + Path(path).relative_to(self._root.parent).as_posix() if is_inside else None
            self._file_by_path[path] = file
        return self._file_by_path[path]

    def path_of(self, file: str) -> str:
        return str(self._root.parent / file.removeprefix(self.prefix))

    def frame(self, path: str, qualified_name: str, line: int) -> Frame:
        file = self.file_of(path) or path
        stem = file.removeprefix(self.prefix).removesuffix(".py")
        module = stem.removesuffix("/__init__").replace("/", ".")
        # Closures and comprehensions belong to the function around them, in every Python version.
        name = qualified_name.partition(".<locals>")[0]
        return Frame(f"{module}:{name}", file, line, linecache.getline(path, line).strip())

    def frame_of(self, code: CodeType, line: int) -> Frame:
        return self.frame(code.co_filename, name_in_source(code), line)

    def live_frames(self) -> list[FrameType]:
        """Return the library's frames on the stack, outermost first."""
        frames = []
        frame: FrameType | None = sys._getframe(1)
        while frame:
            if self.file_of(frame.f_code.co_filename):
                frames.append(frame)
            frame = frame.f_back
        return frames[::-1]

    def running_line(self) -> tuple[str, int] | None:
        """Return the file and line of the library's innermost frame."""
        frame: FrameType | None = sys._getframe(1)
        while frame and not self.file_of(frame.f_code.co_filename):
            frame = frame.f_back
        return frame and (frame.f_code.co_filename, frame.f_lineno)

    @contextmanager
    def lines_run(self) -> Iterator[set[tuple[str, int]]]:
        """Collect the library's lines that run, each as its file and its number."""
        lines: set[tuple[str, int]] = set()

        def on_event(frame: FrameType, event: str, _: object) -> Any:
            if not (file := self.file_of(frame.f_code.co_filename)):
                return None
            if event == "line":
                lines.add((file, frame.f_lineno))
            return on_event

        with tracing(on_event):
            yield lines

    def stack(self) -> tuple[Frame, ...]:
        return tuple(self.frame_of(frame.f_code, frame.f_lineno) for frame in self.live_frames())

    def stack_that_places(self) -> tuple[Frame, ...]:
        """Return the stack without its innermost calls that got `device=None`: their caller is to blame."""
        return self._stack_above(lambda frame: frame.f_locals.get("device", ...) is None)

    def stack_that_casts(self) -> tuple[Frame, ...]:
        """Return the stack without its innermost calls that were given a dtype: their caller chose it."""
        return self._stack_above(lambda frame: "dtype" in inspect.getargs(frame.f_code).args)

    def _stack_above(self, is_helper: Callable[[FrameType], bool]) -> tuple[Frame, ...]:
        frames = self.live_frames()
        while len(frames) > 1 and is_helper(frames[-1]):
            frames.pop()
        return tuple(self.frame_of(frame.f_code, frame.f_lineno) for frame in frames)

    def raised_through(self, error: BaseException) -> list[tuple[FrameType, Frame]]:
        """Return the library's frames in a traceback, outermost first."""
        steps = traceback.walk_tb(error.__traceback__)
        return [
            (live, self._with_whole_statement(self.frame_of(live.f_code, line)))
            for live, line in steps
            if self.file_of(live.f_code.co_filename)
        ]

    def _with_whole_statement(self, frame: Frame) -> Frame:
        """Give a frame its whole statement, since a line such as `x = torch.stack(` shows too little."""
        for node in list(self._around(frame))[-1:]:
            if isinstance(node, ast.stmt) and not hasattr(node, "body") and node.end_lineno != node.lineno:
                source = textwrap.shorten(ast.unparse(node), _MAX_STATEMENT, placeholder=" ...")
                return Frame(frame.function, frame.file, frame.line, source)
        return frame

    def printed_frames(self, text: str) -> tuple[Frame, ...]:
        """Return the library's frames in a printed stack, in the order in which they stand there."""
        printed = re.findall(r'^  File "(.+)", line (\d+),? in ', text, re.MULTILINE)
        own = [(path, int(line)) for path, line in printed if self.file_of(path)]
        return tuple(self.frame(path, _qualified_name(path, line), line) for path, line in own)

    def is_check(self, function: str) -> bool:
        return any(fnmatchcase(function.lower(), pattern) for pattern in self._checks)

    def can_be_blamed(self, frame: Frame) -> bool:
        """Tell whether a function does work of its own, and neither only checks nor passes arguments on."""
        if frame not in self._blamable:
            forwards = any(map(forwarded_call, self._functions_around(frame)[-1:]))
            self._blamable[frame] = not forwards and not self.is_check(frame.function)
        return self._blamable[frame]

    def innermost_culprit(self, frames: Sequence[Frame]) -> Frame | None:
        if frames and not self.is_check(frames[-1].function):
            return frames[-1]  # Even if it only forwards: its callee is not the library's, so fix it here.
        return next(filter(self.can_be_blamed, reversed(frames)), None)

    def loops_around(self, frame: Frame) -> Iterator[Frame]:
        """Yield the first line of each loop that holds a line, outermost first."""
        for node in self._around(frame):
            is_simple = not hasattr(node, "body")
            is_comprehension = is_simple and any(isinstance(n, ast.comprehension) for n in ast.walk(node))
            if isinstance(node, ast.stmt) and (is_comprehension or isinstance(node, ast.For | ast.While)):
                source = linecache.getline(self.path_of(frame.file), node.lineno).strip()
                yield Frame(frame.function, frame.file, node.lineno, source)

    def catches(self, error: BaseException) -> bool:
        """Tell whether the running code would handle an error and go on, as a probe for a dtype does."""
        for depth, live in enumerate(reversed(self.live_frames())):
            for node in statements_around(live.f_code.co_filename, live.f_lineno):
                handler = _handler_for(error, node, live)
                # Far from the error, one that raises only at times is most often a retry for lack of memory.
                if handler is not None and not _gives_up(handler, even_at_times=depth > 0):
                    return True
        return False

    def compares_devices(self, frame: Frame) -> bool:
        """Tell whether a line is an `assert` about two tensors' devices, or stands under such an `if`."""
        tests = [node.test for node in self._around(frame) if isinstance(node, ast.If | ast.Assert)]
        return bool(tests) and ast.unparse(tests[-1]).count(".device") > 1

    def tests_exact_type(self, frame: Frame) -> bool:
        """Tell whether a line's function asks `type(x) is Tensor`, which no subclass passes."""
        return any(_EXACT_TYPE.search(ast.unparse(node)) for node in self._functions_around(frame)[-1:])

    def docstring_at(self, frame: Frame) -> str:
        return "".join(ast.get_docstring(node) or "" for node in self._functions_around(frame)[:1])

    def text_at(self, frame: Frame) -> str:
        """Return the lines of a frame's function, with their comments."""
        lines = linecache.getlines(self.path_of(frame.file))
        return "".join(
            line for f in self._functions_around(frame)[:1] for line in lines[f.lineno - 1 : f.end_lineno]
        )

    def _functions_around(self, frame: Frame) -> list[_Function]:
        return [node for node in self._around(frame) if isinstance(node, _Function)]

    def _around(self, frame: Frame) -> Iterator[ast.AST]:
        return statements_around(self.path_of(frame.file), frame.line)


class ProgramSource(LibrarySource):
    """All the source of a program: its own, and that of the packages that it uses, apart from torch."""

    def __init__(self, torch_folder: Path) -> None:
        super().__init__("", ("*[:._]check", "*[:._]check_*"), prefix="")
        self._hidden = (torch_folder, Path(__file__).parent.parent)
        self._paths: dict[str, str] = {}  # by file
        self._own: set[str] = set()
        self._home = Path.cwd()

    def file_of(self, path: str) -> str | None:
        if path not in self._file_by_path:
            self._file_by_path[path] = None if path.startswith("<") else self._shown(self._home / path)
        return self._file_by_path[path]

    def _shown(self, path: Path) -> str | None:
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        is_pythons = path.is_relative_to(sysconfig.get_path("stdlib")) and not is_installed
        if is_pythons or any(map(path.is_relative_to, self._hidden)):
            return None
        own = [] if is_installed else [self._home, self._home / sys.path[0]]
        folders = [*own, *sorted((self._home / each for each in sys.path), reverse=True), Path("/")]
        folder = next(filter(path.is_relative_to, folders))
        file = path.relative_to(folder).as_posix()
        self._paths[file] = str(path)
        self._own |= {file} if folder in own else set()
        return file

    def path_of(self, file: str) -> str:
        return self._paths.get(file, file)

    def running_frame(self) -> Frame | None:
        return next((self.frame_of(live.f_code, live.f_lineno) for live in self.live_frames()[-1:]), None)

    def own_line_behind(self, frame: Frame, stack: Sequence[Frame]) -> Frame | None:
        """For a line of a package, return the user's own line that led there."""
        own = (each for each in reversed(stack) if each.file in self._own)
        return None if frame.file in self._own else next(own, None)


def _handler_for(error: BaseException, node: ast.AST, live: FrameType) -> list[ast.stmt] | None:
    """Return the lines with which a `try`, or a `with suppress(...)`, would meet an error of a frame."""
    handlers: list[tuple[ast.expr | None, list[ast.stmt]]] = []
    if isinstance(node, ast.Try) and live.f_lineno <= (node.body[-1].end_lineno or 0):
        handlers = [(handler.type, handler.body) for handler in node.handlers]
    elif isinstance(node, ast.With):
        calls = [item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call)]
        catching = (call for call in calls if re.search("suppress$|[rR]aises", ast.unparse(call.func)))
        handlers = [(classes, []) for call in catching for classes in call.args]
    for classes, lines in handlers:
        with suppress(Exception):  # It names no class.
            if not classes or isinstance(error, eval(ast.unparse(classes), live.f_globals, live.f_locals)):
                return lines
    return None


def _gives_up(handler: list[ast.stmt], *, even_at_times: bool) -> bool:
    nodes = [node for each in handler for node in ast.walk(each)] if even_at_times else handler[-1:]
    exits = (isinstance(n, ast.Expr) and re.match(r"(\w+\.)?_?exit\(", ast.unparse(n)) for n in nodes)
    return any(isinstance(node, ast.Raise) for node in nodes) or any(exits)


@functools.cache
def _prefix_in_checkout(root: Path) -> str:
    """Return the way from the top of a git checkout to the folder that holds the library, such as "src/"."""
    # An installed copy can lie inside another project's checkout.
    if "site-packages" in root.parts or git(root.parent, "check-ignore", "--", root.name):
        return ""
    return git(root.parent, "rev-parse", "--show-prefix") or ""


def import_in_place_of_files(texts: Mapping[str, str]) -> None:
    """Make Python take these texts for these paths. A copy of a package would miss its compiled parts."""
    read_code = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        text = texts.get(loader.path)
        return read_code(loader, name) if text is None else loader.source_to_code(text.encode(), loader.path)

    for path, text in texts.items():
        lines = io.StringIO(text.removeprefix("\ufeff"), newline=None).readlines()
        linecache.cache[path] = (len(text), None, lines, path)  # With no time, it is never read again.
        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


def name_in_source(code: CodeType) -> str:
    """Return a function's qualified name. A library may copy a method into each subclass, renamed."""
    if "." not in code.co_name:
        return code.co_qualname
    return _qualified_name(code.co_filename, max(line or 0 for _, _, line in code.co_lines()))


def root_of(package: ModuleType) -> str:
    """Return a library's folder, or its only file."""
    return str(next(iter(getattr(package, "__path__", ())), package.__file__ or ""))


@contextmanager
def tracing(on_call: Callable[[FrameType, str, Any], Any]) -> Iterator[None]:
    """Tell `on_call` of each Python call. It may return a function that hears of that call's other events."""
    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(earlier)


def forwarded_call(function: _Function) -> ast.Call | None:
    """Return the call in a function that does nothing but pass its own arguments on."""
    body = function.body[1:] if ast.get_docstring(function) else function.body
    call = body[0].value if len(body) == 1 and isinstance(body[0], ast.Return) else None
    if not isinstance(call, ast.Call):
        return None
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    passed = [node.value if isinstance(node, ast.Starred) else node for node in call.args]
    passed += [keyword.value for keyword in call.keywords]
    is_plain = all(isinstance(node, ast.Name) and node.id in parameters for node in passed)
    # `return x.inverse()` and `return torch.inverse(x)` are work, not forwarding.
    callee = ast.unparse(call.func)
    is_torch = callee.partition(".")[0] in {"torch", "F", *parameters} - {"self", "cls"} or "(" in callee
    return call if is_plain and passed and not is_torch else None


@functools.cache
def has_exact_type_test(path: str) -> bool:
    """Tell whether a file asks `type(x) is Tensor` anywhere."""
    return any(map(_EXACT_TYPE.search, linecache.getlines(path)))


@functools.cache
def syntax_tree(path: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:
        return ast.Module([], [])


def leading_name(node: ast.AST) -> str:
    """Return `a` for `a.b[0].c()`, or nothing for an expression that does not begin with a name."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def statements_around(path: str, line: int) -> Iterator[ast.AST]:
    """Yield the statements that hold a line, outermost first."""
    nodes: list[ast.AST] = [syntax_tree(path)]
    while nodes:
        children = (child for node in nodes for child in ast.iter_child_nodes(node))
        nodes = [child for child in children if _may_hold(child, line)]
        yield from (node for node in nodes if isinstance(node, ast.stmt))


def _may_hold(node: ast.AST, line: int) -> bool:
    if isinstance(node, ast.stmt):
        return node.lineno <= line <= (node.end_lineno or node.lineno)
    return isinstance(node, ast.ExceptHandler | ast.match_case)


def _qualified_name(path: str, line: int) -> str:
    names = []
    for node in statements_around(path, line):
        if isinstance(node, ast.ClassDef | _Function):
            names.append(node.name)
        if isinstance(node, _Function):
            break
    return ".".join(names) or "<module>"
