#!/usr/bin/env bash
# Lints the Action, the workflows and those to copy. `make lint-actions` brings the tools.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# No linter looks into a composite Action's scripts, so they become files.
# A workflow to copy gets a hash in the place of COMMIT, as its user will give it.
python - "$scratch" <<'PYTHON'
import sys
from pathlib import Path

import yaml

scratch = Path(sys.argv[1])
for number, step in enumerate(yaml.safe_load(Path("action.yml").read_text())["runs"]["steps"], 1):
    if "run" in step:
        (scratch / f"action-step-{number}.sh").write_text(step["run"])
for example in Path("docs/workflows").glob("*.yml"):
    (scratch / example.name).write_text(example.read_text().replace("@COMMIT", "@" + "0" * 40))
PYTHON

workflows=(.github/workflows/*.yml "$scratch"/*.yml)
# actionlint 1.7.12 does not know `queue` yet.
actionlint -ignore 'unexpected key "queue" for "concurrency"' "${workflows[@]}"
zizmor --offline --quiet --strict-collection action.yml "${workflows[@]}"
check-jsonschema --builtin-schema vendor.github-actions action.yml
check-jsonschema --builtin-schema vendor.github-workflows "${workflows[@]}"
# A runner gives each script `bash -e`, so a failed `cd` already ends it.
shellcheck --shell=bash --exclude=SC2164 "$scratch"/action-step-*.sh
shellcheck .ci/run .github/lint.sh
