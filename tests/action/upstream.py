"""A small library's repository on GitHub, and what actions/checkout makes of it."""

import shutil

from tests.support.checkouts import git

HEALTHY = '''import torch


def fade(image):
    """>>> fade(torch.rand(1, 3, 4, 4))"""
    weight = torch.ones(4, dtype=image.dtype, device=image.device)
    return image * weight
'''
BROKEN = HEALTHY.replace(", device=image.device", "")


class Upstream:
    def __init__(self, workflow):
        self._workflow, self._folder = workflow, workflow.folder / "upstream"
        git("init", "--initial-branch=main", self._folder)
        self.commit("Start", {"pyproject.toml": "", "lib.yaml": "library: fading", "fading.py": HEALTHY})
        workflow.variables["PYTHONPATH"] = str(workflow.workspace)  # as an editable install does

    def git(self, *arguments):
        return git("-C", self._folder, *arguments).strip()

    def commit(self, subject, files=None):
        for name, text in (files or {}).items():
            (self._folder / name).write_text(text)
        self.git("add", ".")
        self.git("commit", "--allow-empty", "--message", subject)
        return self.git("rev-parse", "HEAD")

    def check_out(self, ref, depth=0):
        workspace = self._workflow.workspace
        shutil.rmtree(workspace)
        git("init", workspace)
        git("-C", workspace, "fetch", *([f"--depth={depth}"] if depth else []), self._folder.as_uri(), ref)
        git("-C", workspace, "checkout", "--detach", "FETCH_HEAD")
