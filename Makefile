PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-long quick format docs

# Every method on the bundled digits, then the report. ARGS="--data.path=my.csv ..." uses your data.
run: .venv/.run
	$(BIN)/itgen compare $(ARGS)

test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q itgen  # once, for the many processes that the tests start
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not long"

# The tests that would take `make test` past ten minutes. Most start several processes.
test-long: .venv/.test
	$(BIN)/pytest -q -n 2 --dist loadfile -m long

# The tests that are not marked slow.
quick: .venv/.test
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow and not long"

format: .venv/.test
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# The manual and the API reference, in site/. A broken link or anchor fails the build.
docs: .venv/.docs
	$(BIN)/mkdocs build

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.test: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@ .venv/.run

.venv/.docs: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e ".[docs]"
	touch $@ .venv/.run
