PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PEERS_PYTHON ?= $(CURDIR)/.venv-peers/bin/python
export PEERS_PYTHON

.PHONY: lab test wheel parity bench notebooks references constraints

lab: $(READY)
	$(BIN)/workbench lab notebooks

test: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -q --nbval --nbval-current-env tests notebooks

wheel: $(READY)
	rm -rf dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
	place=$$(mktemp -d) && trap 'rm -rf "$$place"' EXIT && $(PYTHON) -m venv "$$place" && \
		"$$place/bin/pip" install --quiet --constraint constraints.txt dist/*.whl && \
		"$$place/bin/python" -I tools/check_wheel.py

parity: $(READY) $(PEERS_PYTHON)
	$(BIN)/pytest -m parity tests/parity

bench: $(READY) $(PEERS_PYTHON)
	for script in embeddings beam_search optimizer nce training trained_exports interfaces; do \
		TQDM_DISABLE=1 PYTHONWARNINGS=ignore $(BIN)/python benchmarks/$$script.py || exit 1; \
	done

notebooks: $(READY)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python tools/record_notebooks.py notebooks/*.ipynb

references: $(PEERS_PYTHON)
	$(PEERS_PYTHON) tools/record_references.py

constraints:
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools > constraints.txt

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[lab,test]'
	touch $@

# The peers bring onnxruntime, which would overwrite onnxruntime-gpu, so they get an environment of their own.
$(CURDIR)/.venv-peers/bin/python:
	$(PYTHON) -m venv --clear .venv-peers
	.venv-peers/bin/pip install --quiet --requirement benchmarks/peers.txt || { rm -r .venv-peers; exit 1; }
