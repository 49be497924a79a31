PYTHON ?= python$(shell cat .python-version)
JOBS ?= 3
BIN := .venv/bin

# Modules are compiled when first imported, since most of those installed never are.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint gpu

install: .venv/.installed

# Ray gives its agents too little time to be compiled as they start.
.venv/.installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[all,dev]"
	$(BIN)/python -m compileall -qq -j0 .venv/lib/*/site-packages/ray
	touch $@

# The scan exits with 1 because it finds the trojans.
demo: install
	$(BIN)/trojscan zoo --out demo/zoo --models 12 --families mlp,lenet,cnn,vgg --images-seen 25000 \
		--attacks patch:all_to_one,moving_patch,blend:all_to_one,patch:all_to_all
	$(BIN)/trojscan scan demo/zoo/manifest.csv --out demo/run || test $$? -eq 1

# The third process works while a drill waits for its cluster.
# Files stay whole and in order, so the long cluster drills start first. Ray's workers would otherwise yield to pytest's.
test: install
	RAY_worker_niceness=0 $(BIN)/pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder

# Fails at once without a usable GPU, where its tests would only be skipped.
gpu: install
	$(BIN)/python -c "from trojscan.base.hardware import require_gpu; require_gpu()"
	$(BIN)/pytest -m gpu
	$(BIN)/python benchmarks/gpu.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
