PYTHON ?= python3
# A requirement for pip, such as torch==2.13.0.
TORCH ?= torch
# More options for `make triage`, such as --select '*draw_line'.
ARGS ?=
# Installs what pip cannot: actionlint, shellcheck, and the Python that CI uses.
MAMBA ?= $(firstword $(shell command -v micromamba || command -v mamba || command -v conda))

BIN := .venv/bin
OLD_KORNIA := .venv/kornia-0.8.3
RECENT_KORNIA := .venv/kornia-0.9.2
LINTERS := .venv/linters
NEWEST := .venv/newest
CI_PYTHON := .venv/python
FROM_CONDA_FORGE = $(or $(MAMBA),$(error $@ needs micromamba, mamba or conda. Install one, or name it: make MAMBA=PATH)) \
	create --yes --quiet --prefix "$(CURDIR)/$@" --override-channels --channel conda-forge
WITH_OLD_KORNIA := AUDITBOT_TEST_OLD_KORNIA="$(CURDIR)/$(OLD_KORNIA)"
PYTEST := pytest -q -rfEs -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
# The tests that depend most on torch's release. Running all of them twice would take CI too long.
TOUCH_TORCH := catalog measure plugin $(addprefix devices/test_,emulated.py emulated_state.py opinfo.py) \
	$(addprefix replay/test_,judging.py recording.py) $(addprefix sweep/test_,missing_kernels.py settings.py)

.PHONY: triage test test-slow test-newest lint lint-actions pins

triage: .venv/installed
	$(BIN)/auditbot triage --dry-run $(ARGS)

# Tests start hundreds of processes, and where Python may not cache bytecode each would compile it all.
test: MARKS = not slow
test-slow: MARKS = slow
test test-slow: .venv/dev | $(OLD_KORNIA) $(RECENT_KORNIA)
	$(BIN)/python -m compileall -q auditbot
	$(WITH_OLD_KORNIA) AUDITBOT_TEST_RECENT_KORNIA="$(CURDIR)/$(RECENT_KORNIA)" $(BIN)/$(PYTEST) -m '$(MARKS)'

test-newest: | $(NEWEST) $(OLD_KORNIA)
	$(WITH_OLD_KORNIA) $(NEWEST)/bin/$(PYTEST) $(addprefix tests/,$(TOUCH_TORCH))

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

lint-actions: .venv/dev | $(LINTERS)
	PATH="$(CURDIR)/$(BIN):$(CURDIR)/$(LINTERS)/bin:$$PATH" .github/lint.sh

# The versions that the Action installs. Run it after changing a dependency.
pins: .venv/dev
	printf 'torch\nkornia\nnumpy\nruff\n' > .venv/not-for-filing.txt
	$(BIN)/uv pip compile --quiet pyproject.toml --excludes .venv/not-for-filing.txt --universal \
		--python-version 3.11 --no-annotate --custom-compile-command 'make pins' \
		--output-file auditbot/action/requirements.txt

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "auditbot needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	@$(PYTHON) -c 'import sys; sys.platform == "darwin" and sys.version_info >= (3, 15) and print("kornia-rs may have no macOS wheel for this Python. If the install fails: make PYTHON=python3.14")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' --editable .
	touch $@

.venv/dev: .venv/installed
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@

# Releases with known faults, for the tests to find them in. The newest may have fixed any of them.
.venv/kornia-%: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ kornia==$*

$(NEWEST): | .venv/dev
	$(BIN)/uv venv --quiet --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --python $@ --editable . expecttest hypothesis pytest pytest-xdist || { rm -r $@; exit 1; }

$(LINTERS): | .venv/installed
	$(FROM_CONDA_FORGE) actionlint=1.7.12 shellcheck=0.11.0

$(CI_PYTHON):
	$(FROM_CONDA_FORGE) python=3.11
