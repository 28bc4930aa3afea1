"""The block and its state."""

import base64
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from auditbot.records.state import TrackerState
from auditbot.triage import markers

QUICK = settings(derandomize=True, max_examples=150, deadline=None, database=None)
STATE = TrackerState(problems=("one", "two -->"))
BLOCK = markers.write_block("tracker", markers.Block("Text", STATE, "Status"))


@QUICK
@given(st.text(), st.text(), st.lists(st.text(), max_size=3).map(tuple))
def test_a_new_block_leaves_the_text_around_it_as_it_is(before, after, problems):
    new = markers.Block("New\n\ntext", TrackerState(problems=problems))
    body = markers.with_block(before + BLOCK + after, markers.write_block("tracker", new))
    assert markers.around_block(body) == (before, after)
    assert markers.read_block(body.replace("\n", "\r\n"), TrackerState) == new


@QUICK
@given(st.integers(0, len(BLOCK)), st.integers(0, 12), st.text("Az9=-> \n", max_size=3))
def test_any_edit_gives_the_same_state_or_none(start, length, typed):
    try:
        block = markers.read_block(BLOCK[:start] + typed + BLOCK[start + length :], TrackerState)
    except markers.UnreadableMarker:
        return
    assert block.state == STATE


def body_with(data):
    state = base64.b64encode(zlib.compress(data)).decode()
    return (
        f"<!-- auditbot:begin v1 tracker --><!-- auditbot:state {state} --><!-- auditbot:end v1 tracker -->"
    )


def test_keys_that_a_later_release_adds_are_ignored():
    assert markers.read_block(body_with(b'{"later": 1}'), TrackerState).state == TrackerState()


@pytest.mark.parametrize(
    "data", [b"[]", b"\xff", b"{}" + b" " * 2**25], ids=["a list", "not text", "too large"]
)
def test_a_state_that_is_not_ours_is_unreadable(data):
    with pytest.raises(markers.UnreadableMarker):
        markers.read_block(body_with(data), TrackerState)


def test_what_people_see_is_found_in_linear_time():
    """With a pattern that starts anew at each space, this would take hours."""
    spaces = " " * 2_000_000
    block = markers.write_block("tracker", markers.Block(f"a{spaces}b", STATE, "Status"))
    assert markers.visible_text(block) == f"a{spaces}b\n\nStatus"
