PYTHON ?= python3
# A requirement for pip, such as torch==2.13.0.
TORCH ?= torch
# More options for `make triage`, such as --select '*draw_line'.
ARGS ?=

BIN := .venv/bin
OLD_KORNIA := .venv/kornia-0.8.3

.PHONY: triage test lint

triage: .venv/installed
	$(BIN)/auditbot triage --dry-run $(ARGS)

test: .venv/installed | $(OLD_KORNIA)
	AUDITBOT_TEST_OLD_KORNIA="$(CURDIR)/$(OLD_KORNIA)" $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "auditbot needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@

# A release with known faults, for the tests to find them in.
$(OLD_KORNIA): | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ kornia==0.8.3
