"""Input that is refused before a worker starts."""

import sysconfig

import pytest

from tests.support.checkouts import git


def refused(done, *words, status=2):
    assert done.exit_code == status, done.output
    assert all(word in done.stderr for word in words), done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "needs two ends"),
        (["--old", "HEAD~"], "needs two ends"),
        (["--old", "HEAD~", "--new-torch", "2.14"], "Only one thing"),
        (["--old", "HEAD~", "--new", "HEAD", "--old-torch", "2.13", "--new-torch", "2.14"], "Only one thing"),
        (["--old", "mian", "--new", "HEAD"], "'mian' is no git ref"),
        (["--old", "", "--new", "HEAD"], "is no git ref"),
        (["--old", "--all", "--new", "HEAD"], "is no git ref"),
        (["--old", "main", "--new", "HEAD"], "Both ends are the commit"),
        (["--old", "HEAD", "--new", "HEAD~"], "Swap them"),
        (["--old", "side", "--new", "main"], "They part at"),
        (["--old", "HEAD~", "--new", "HEAD", "--device", "msp"], "no device 'msp'"),
        (["--old-torch", "latest", "--new-torch", "2.14"], "--old-torch 'latest' is no version"),
        (["--old-torch", "8.1", "--new-torch", "8.1.0+cpu"], "two different versions"),
        (["--old-torch", "8.3", "--new-torch", "8.1"], "Swap them"),
        (["--old-torch", "8.1", "--new-torch", "8.2.5"], "8.2.5 is not on the index. Try 8.1.0 or 8.3.0"),
        (["--old-torch", "8.1", "--new-torch", "8.2"], "8.2 has no wheel"),
        (["--old-torch", "9.0.dev20260101", "--new-torch", "9.0.dev20261201"], "about 60 nightlies"),
    ],
)
def test_bad_ends_are_named(commit, bisect, index, tmp_path, arguments, words):
    commit("One", __init__="")
    git("checkout", "-q", "-b", "side")
    commit("Aside")
    git("checkout", "-q", "main")
    commit("Two")
    for version in ("8.1.0", "8.3.0", "9.0.0.dev20261201"):
        index.add(version)
    index.add("8.2.0", tag="cp27-none-win32")
    refused(bisect("op", *arguments), words)
    assert not (tmp_path / "out").exists()


def test_without_a_checkout_of_the_library(commit, bisect, tmp_path, monkeypatch):
    commit("No library")
    refused(bisect("op", "--old", "HEAD", "--new", "HEAD"), "holds no lib package")
    monkeypatch.chdir(tmp_path)
    refused(bisect("op", "--old", "HEAD~", "--new", "HEAD"), "finds no checkout here")


def test_a_shallow_clone_is_told_how_to_deepen(commit, bisect, checkout, tmp_path, monkeypatch):
    old = commit("One", __init__="")
    git("tag", "v1")
    commit("Two")
    commit("Three")
    git("clone", "-q", "--depth=1", f"file://{checkout}", tmp_path / "shallow")
    monkeypatch.chdir(tmp_path / "shallow")
    refused(bisect("op", "--old", old, "--new", "HEAD"), "shallow", "--unshallow")
    git("fetch", "-q", "--depth=1", "origin", "tag", "v1")  # Both ends are there, and nothing between.
    refused(bisect("op", "--old", old, "--new", "HEAD"), "shallow", "--unshallow")


def test_without_uv_it_says_how_to_get_it(checkout, bisect, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sysconfig, "get_path", lambda _: "")
    refused(bisect("op", "--old-torch", "8.1", "--new-torch", "8.2"), "pip install uv")


def test_an_index_that_lists_nothing_is_named_without_its_password(checkout, bisect, index, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url.replace("//", "//me:secret@"))
    done = bisect("op", "--old-torch", "8.1", "--new-torch", "8.2")
    refused(done, index.url, "UV_DEFAULT_INDEX", status=3)
    assert "secret" not in done.output
