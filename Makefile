PYTHON ?= python3
BIN := .venv/bin

.PHONY: report test lab figures

report: .venv/installed
	$(BIN)/fsslab report

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest

# A clone has no manifest of the committed figures, so those that git can restore are deleted first.
figures: .venv/installed
	git ls-files figures docs/findings.md | grep -vxF "$$(git diff --name-only HEAD)" | xargs rm -f
	$(BIN)/fsslab figures --page docs/findings.md

lab: .venv/installed
	$(BIN)/fsslab lab

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@
