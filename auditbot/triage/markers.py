"""The hidden markers of the one block that the bot owns in an issue's body.

    <!-- auditbot:begin v1 KEY -->
    the text
    <!-- auditbot:state BASE64 -->
    the status, which can change without new evidence
    <!-- auditbot:end v1 KEY -->

Every version keeps the first and the last line, so that any release can tell whose issue it is.
The state is JSON, packed with zlib. Every release must read every older block, so a new version adds
a sample body to tests/triage/released/.
"""

import base64
import re
import zlib
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from auditbot.records.base import Record, short_hash

VERSION = 1
DAMAGED = "has a damaged marker. Restore its body from the edit history"
_MAX_STATE_BYTES = 2**24

_EDGE = re.compile(r"<!-- auditbot:(begin|end) v(\d{1,6}) ([\w:-]+) -->")
_STATE = re.compile(r"<!-- auditbot:state ([A-Za-z0-9+/=]+) -->")
_TICKED = re.compile(r"^[ \t]*[-*+] \[[xX]\] .*?(<!-- auditbot:(?:file|row) [\w-]+ -->)", re.MULTILINE)

State = TypeVar("State", bound=Record)


class UnreadableMarker(Exception):
    """Says what is wrong, as the end of a sentence about the issue."""


@dataclass(frozen=True)
class Block(Generic[State]):
    text: str
    state: State
    status: str = ""


def token(finding_id: str) -> str:
    """Return an id as it may stand in a marker or a file name. A findings file can hold any text."""
    if len(finding_id) <= 64 and re.fullmatch(r"[A-Za-z0-9]+([_-][A-Za-z0-9]+)*", finding_id):
        return finding_id
    return short_hash(finding_id)


def finding_key(finding_id: str) -> str:
    return f"finding:{token(finding_id)}"


def box_marker(finding_id: str, *, files: bool) -> str:
    """A box that files has its own marker, so a tick that meant "done" never files anything."""
    return f"<!-- auditbot:{'file' if files else 'row'} {token(finding_id)} -->"


def comment_marker(name: str, occasion: str) -> str:
    return f"<!-- auditbot:comment v{VERSION} {name} {token(occasion)} -->"


def has_comment_marker(text: str, name: str) -> bool:
    return bool(re.search(rf"<!-- auditbot:comment v\d+ {name} ", text))


def occasion_of(comment: str) -> str | None:
    found = re.search(r"<!-- auditbot:comment v\d+ \S+ (\S+) -->", comment)
    return found[1] if found else None


def ticks_in(text: str) -> set[str]:
    """Return the markers of the boxes that are ticked."""
    return set(_TICKED.findall(text))


def has_marker(body: str) -> bool:
    return "<!-- auditbot:" in body


def key_of(body: str) -> str | None:
    """Return whose block it is, even if only one of its edges is left."""
    edge = _EDGE.search(body)
    return edge[3] if edge else None


def write_block(key: str, block: Block[State]) -> str:
    state = base64.b64encode(zlib.compress(msgspec.json.encode(block.state), 9)).decode()
    parts = (
        f"<!-- auditbot:begin v{VERSION} {key} -->",
        block.text,
        f"<!-- auditbot:state {state} -->",
        block.status,
        f"<!-- auditbot:end v{VERSION} {key} -->",
    )
    return "\n\n".join(filter(None, parts))


def read_block(body: str, state_type: type[State]) -> Block[State]:
    begin, end = _edges(body)
    parts = _STATE.split(body[begin.end() : end.start()].replace("\r\n", "\n"))
    try:
        text, encoded, status = parts
        inflater = zlib.decompressobj()
        data = inflater.decompress(base64.b64decode(encoded), _MAX_STATE_BYTES)
        if not inflater.eof:
            raise ValueError("cut off before its checksum")
        return Block(text.strip(), msgspec.json.decode(data, type=state_type), status.strip())
    except (ValueError, zlib.error, msgspec.DecodeError, RecursionError):
        raise UnreadableMarker(DAMAGED) from None


def around_block(body: str) -> tuple[str, str]:
    """Return people's text before and after the block, exactly as it is."""
    begin, end = _edges(body)
    return body[: begin.start()], body[end.end() :]


def visible_text(body: str) -> str:
    """Return a block as people see it."""
    begin, end = _edges(body)
    return re.sub(r"(?<!\s)\s*<!-- auditbot:[^>]*-->", "", body[begin.end() : end.start()]).strip()


def with_block(body: str, block: str) -> str:
    before, after = around_block(body)
    return before + block + after


def _edges(body: str) -> tuple[re.Match[str], re.Match[str]]:
    edges = list(_EDGE.finditer(body))
    if any(int(edge[2]) > VERSION for edge in edges):
        raise UnreadableMarker("was written by a newer auditbot. Upgrade this one")
    if [edge[1] for edge in edges] != ["begin", "end"] or edges[0][3] != edges[1][3]:
        raise UnreadableMarker(DAMAGED)
    return edges[0], edges[1]
