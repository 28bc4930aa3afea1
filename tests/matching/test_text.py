"""Cutting an issue into passages, and finding whole names in them."""

import re
from pathlib import Path

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from auditbot.records.issues import Issue
from auditbot.triage.reports import Names, key_of, passages_of
from auditbot.triage.vocabulary import kernel_names

QUICK = settings(derandomize=True, deadline=None, max_examples=100)
WORDS = st.lists(st.text("abcdefg", min_size=2, max_size=6), min_size=1, max_size=4)
BLOCKS = st.sampled_from(["{}", "- {}", "1. {}", "> {}", "- a\n  - {}", "```\n{}\n```", "| a |\n|-|\n| {} |"])


def body_of(text):
    return passages_of(Issue(repository="a/b", number=1, title="t", body=text))[1:]


@QUICK
@given(st.lists(BLOCKS, max_size=6), st.sampled_from(["\n", "\r\n"]))
def test_each_block_gives_its_own_passage(blocks, line_end):
    text = "\n\n".join(block.format(f"word{number}") for number, block in enumerate(blocks))
    passages = [each for each in body_of(text.replace("\n", line_end)) if "word" in each.text]
    assert [re.findall(r"word(\d)", each.text) for each in passages] == [[str(n)] for n in range(len(blocks))]
    assert [each.is_code for each in passages] == [block.startswith("```") for block in blocks]


@QUICK
@given(st.text(max_size=60).filter(lambda text: "-->" not in text + "--"))
def test_nothing_in_a_comment_is_read(text):
    assert [each.text for each in body_of(f"<!-- {text} -->\nkept")] == ["kept"]


def test_a_wrapped_sentence_is_one_passage_and_a_log_is_many():
    wrapped = "This sentence was broken by an editor after a good many\ncharacters."
    log = 'File "/a/very/long/path/to/site-packages/kornia/a.py", line 1, in f\nValueError: no'
    assert (len(body_of(wrapped)), len(body_of(log))) == (1, 2)


def test_an_item_stands_under_its_outer_item_or_heading():
    passages = body_of("## Slow\n- one\n  - two\n- three")
    assert [(each.text, each.lead) for each in passages] == [
        ("one", "Slow"),
        ("two", "one"),
        ("three", "Slow"),
    ]


@QUICK
@given(WORDS, st.sampled_from(["_", " ", "-", ""]))
def test_a_name_is_found_in_any_spelling_and_never_inside_another(words, separator):
    pattern = Names(["_".join(words)]).pattern
    written = separator.join(word.capitalize() for word in words)
    assert key_of(pattern.search(f"see `{written}`.")[0]) == "".join(words)
    assert not pattern.search(f"x_{'_'.join(words)} {'_'.join(words)}3d")


def test_the_aliases_are_those_that_torch_documents():
    docs = Path(torch.__file__).with_name("_torch_docs.py").read_text(encoding="utf-8")
    pairs = re.findall(r'torch\.(\w+),\s*r?"""[^"]{0,300}?Alias for :func:`torch\.(\w+)`', docs)
    assert len(pairs) > 20
    assert {alias for alias, name in pairs if alias not in kernel_names(name)} == {"fix"}
