"""What the manual links to, and the commands, flags and config keys that it shows, exist."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import get_args, get_origin, get_type_hints
from urllib.parse import unquote, urlsplit

import click
import msgspec
import pytest
from markdown_it import MarkdownIt

from auditbot import emulate
from auditbot.cli import main
from auditbot.config.schema import Config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MAX_WORDS = 17_000
MARKDOWN = MarkdownIt("commonmark").enable("table")
FLAG = re.compile(r"--[a-z][a-z-]*")
# Flags that the manual shows, and that are not auditbot's or pytest's.
OF_KORNIAS_TESTS = {"--device", "--dtype"}
FILE_TYPES = {"json", "jsonl", "md", "py", "html", "yaml", "yml", "txt", "j2"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def tokens(text):
    for token in MARKDOWN.parse(text):
        yield token
        yield from token.children or ()


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    blocks = MARKDOWN.parse(page.read_text())
    headings = [blocks[place + 1] for place, block in enumerate(blocks) if block.type == "heading_open"]
    titles = ("".join(part.content for part in heading.children) for heading in headings)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(text, page) -> Iterator[str]:
    for link in filter(None, (token.attrGet("href") or token.attrGet("src") for token in tokens(text))):
        parts = urlsplit(link)
        target = page.parent / unquote(parts.path) if parts.path else page
        if not parts.scheme and not (
            target.exists() and (not parts.fragment or parts.fragment in anchors(target))
        ):
            yield link


def code_lines(text) -> Iterator[str]:
    """Yield each code span and each command of a block. In sample output, a command starts with `$`."""
    for token in tokens(text):
        if token.type == "code_inline":
            yield token.content
        elif token.type == "fence":
            lines = token.content.replace("\\\n", " ").splitlines()
            if token.info in ("", "sh"):
                yield from lines
            else:
                yield from (found[1] for line in lines if (found := re.match(r"(?:\$|[ -]*run:) (.*)", line)))


def commands(text) -> Iterator[list[str]]:
    """Yield the words of each command, without leading variables, the program's folder or `python -m`."""
    for line in code_lines(text):
        for command in re.split(r"&&|;| \| (?=[a-z])", line):
            try:
                words = shlex.split(command, comments=True)
            except ValueError:  # It is no shell command.
                continue
            while words and re.match(r"[A-Z_]+=", words[0]):
                del words[0]
            if words and re.fullmatch(r"(.*/)?python3?", words[0]) and words[1:2] == ["-m"]:
                del words[:2]
            if words:
                yield [words[0].rpartition("bin/")[2], *words[1:]]


def flags_in(words):
    return {found[0] for word in words if (found := FLAG.match(word.lstrip("[(")))}


def flags_of(command):
    return {flag for option in command.get_params(click.Context(command)) for flag in option.opts}


def before_the_script(words):
    """Return the words that `auditbot trace` reads itself. What follows a script's name is the script's."""
    options = [param for param in main.commands["trace"].params if isinstance(param, click.Option)]
    take_a_value = {flag for option in options if not option.is_flag for flag in option.opts}
    for place, word in enumerate(words):
        if not word.startswith("-") and not (place and words[place - 1] in take_a_value):
            return words[:place]
    return words


def unknown_in_commands(text, pytest_flags) -> Iterator[str]:
    targets = re.findall(r"^([\w./-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    any_flag = pytest_flags.union(*map(flags_of, (main, *main.commands.values())))
    for program, *words in commands(text):
        if program == "auditbot" and words and not words[0].startswith("-"):
            end = words.index("--") if "--" in words else len(words)
            if words[0] == "trace":
                yield from flags_in(before_the_script(words[1:])) - flags_of(main.commands["trace"])
            elif command := main.commands.get(words[0]):
                yield from flags_in(words[:end]) - flags_of(command)
                yield from flags_in(words[end:]) - pytest_flags
            else:
                yield f"auditbot {words[0]}"
        elif program in ("auditbot", "auditbot.emulate"):  # What follows a script's name is the script's.
            yield from flags_in(words[:1]) - flags_of(main if program == "auditbot" else emulate.main)
        elif program == "pytest":
            yield from flags_in(words) - pytest_flags - OF_KORNIAS_TESTS
        elif program == "make":
            yield from (f"make {word}" for word in words if "=" not in word and word not in targets)
        elif FLAG.match(program):
            yield from flags_in([program, *words]) - any_flag - flags_of_benchmarks()


def flags_of_benchmarks():
    return {flag for script in ROOT.glob("benchmarks/*.py") for flag in FLAG.findall(script.read_text())}


def is_config_key(parts, expected=Config):
    if not parts:
        return True
    if get_origin(expected) is dict:
        return is_config_key(parts[1:], get_args(expected)[1])
    is_section = isinstance(expected, type) and issubclass(expected, msgspec.Struct)
    keys = get_type_hints(expected) if is_section else {}
    return parts[0] in keys and is_config_key(parts[1:], keys[parts[0]])


def unknown_keys(text) -> Iterator[str]:
    for span in (token.content for token in tokens(text) if token.type == "code_inline"):
        if found := re.fullmatch(r"([a-z_]+(?:\.[\w-]+)+)(?::.*)?", span):
            parts = found[1].split(".")
            if is_config_key(parts[:1]) and parts[-1] not in FILE_TYPES and not is_config_key(parts):
                yield found[1]


def missing_files(text, pattern):
    return [name for name in re.findall(pattern, text) if not (ROOT / name).is_file()]


@pytest.fixture
def pytest_flags(pytestconfig):
    """Those of pytest and of its plugins, ours among them. pytest has no public list."""
    return set(pytestconfig._parser.optparser._option_string_actions)


@each_page
def test_every_link_resolves(page):
    assert list(broken_links(page.read_text(), page)) == []


@each_page
def test_every_command_and_flag_exists(page, pytest_flags):
    assert list(unknown_in_commands(page.read_text(), pytest_flags)) == []


@each_page
def test_every_benchmark_exists(page):
    assert missing_files(page.read_text(), r"benchmarks/\w+\.py") == []


@each_page
def test_every_config_key_exists(page):
    assert list(unknown_keys(page.read_text())) == []


def test_every_page_that_the_source_names_exists():
    patterns = ("auditbot/**/*.py", "auditbot/**/*.yaml", "templates/*", ".github/**/*.*", "*.y*ml")
    sources = [path for pattern in (*patterns, "docs/workflows/*") for path in ROOT.glob(pattern)]
    missing = {path: missing_files(path.read_text(), r"docs/[\w/-]+\.md") for path in sources}
    assert {path: names for path, names in missing.items() if names} == {}


def test_the_page_of_commands_lists_them_all():
    shown = {words[1] for words in commands((ROOT / "docs/commands.md").read_text()) if words[1:]}
    assert shown >= set(main.commands)


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in PAGES) < MAX_WORDS


def test_planted_mistakes_are_found(pytest_flags):
    text = """
[a](terms.md) [b](none.md) [c](terms.md#none) [d](#terms) [e](#nor) `filing.max_new` `filing.most`
`devices.NAME.work_gb` `devices.mps.work` `config.yaml` `--dry-run` `--wet-run` `make test` `make tea`

```sh
PYTHONPATH=. .venv/bin/auditbot sweep --select '*' \\
  --dry-run
auditbot replay --resume -- --ignore x --forget y && python -m pytest --emulate-mps --emulate-tpu
auditbot trace --device cuda --fast -m train --epochs 1
```

```text
$ auditbot mop
auditbot wrote this line.
```
"""
    assert list(broken_links(text, ROOT / "docs/terms.md")) == ["none.md", "terms.md#none", "#nor"]
    assert list(unknown_keys(text)) == ["filing.most", "devices.mps.work"]
    wrong = ["--wet-run", "make tea", "--dry-run", "--forget", "--emulate-tpu", "--fast", "auditbot mop"]
    assert list(unknown_in_commands(text, pytest_flags)) == wrong
