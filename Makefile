PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[all,dev]"
	touch $@

# The scan exits with 1 because it finds the trojans.
demo: install
	$(BIN)/trojscan zoo --out demo/zoo --models 12 --families mlp,lenet,cnn,vgg --images-seen 25000 \
		--attacks patch:all_to_one,moving_patch,blend:all_to_one,patch:all_to_all
	$(BIN)/trojscan scan demo/zoo/manifest.csv --out demo/run || test $$? -eq 1

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
