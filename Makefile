PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo docs notebooks test test-quick test-oldest lint

# Trains one network on the source alone and one that adapts, with the same steps and augmentation.
demo: $(VENV)/.demo
	rm -rf build/demo
	$(BIN)/ckb benchmark --config quickstart --seeds 0 --pictures true --output build/demo \
	  --methods "source_only=recommended --adapt false" "adapted=recommended"
	@echo "The adapted model's report is" build/demo/runs/*/adapted-*/*/version_0/report.html

# Several tests start Python afresh, and would each compile the package where bytecode is not kept.
test: $(VENV)/.test
	$(BIN)/python -m compileall -q ckb_lightning
	$(BIN)/pytest -n 2 --dist worksteal

# All but the tests of accuracy and the other slow ones.
test-quick: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist worksteal -m "not accuracy and not slow"

# Runs the notebooks at full length in a real kernel, and saves each in place with its outputs.
# The tests run them shortened, in their own process, and check the saved outputs.
notebooks: $(VENV)/.test
	PATH=$(abspath $(BIN)):$$PATH jupyter execute --inplace notebooks/*.ipynb

# In an environment of its own, with each lower bound of pyproject.toml as an exact version.
test-oldest: .venv-oldest/constraints.txt
	.venv-oldest/bin/python -m pip install --quiet --constraint $< --editable ".[test]"
	.venv-oldest/bin/pytest -n 2 --dist worksteal

.venv-oldest/constraints.txt: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	grep -oE '"[a-z0-9-]+(\[[a-z]+\])?>=[0-9.]+' $< | sed -E 's/"|\[.*\]//g; s/>=/==/' > $@

docs: $(VENV)/.docs
	$(BIN)/python docs/make_api.py
	rm -rf build/site
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --doctree-dir build/doctrees docs build/site

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each stamp file records that its extra is installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
