# Each target installs what it needs into $(VENV), at the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# uv compiles nothing, so without cached bytecode every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test benchmark benchmark-quick notebooks

demo: $(VENV)/.has-demo
	$(BIN)/cdvae-pyro demo

test: $(VENV)/.has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports --no-cache
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

benchmark: $(VENV)/.has-benchmark
	$(BIN)/python -m benchmarks.table
	$(BIN)/python -m benchmarks.calibration
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.render
	$(BIN)/python -m benchmarks.treatments effects
	$(BIN)/python -m benchmarks.treatments averages
	$(BIN)/python -m benchmarks.tumour
	$(BIN)/python -m benchmarks.lasting removal
	$(BIN)/python -m benchmarks.lasting cost
	$(BIN)/python -m benchmarks.designs prompts
	$(BIN)/python -m benchmarks.designs strategies
	$(BIN)/python -m benchmarks.designs gformula
	$(BIN)/python -m benchmarks.designs clusters

benchmark-quick: $(VENV)/.has-benchmark
	$(BIN)/python -m benchmarks.table --quick
	$(BIN)/python -m benchmarks.render --quick

notebooks: $(VENV)/.has-test
	$(BIN)/python notebooks/execute.py

# The stem names an extra in setup.cfg.
$(VENV)/.has-%: setup.cfg constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --constraint constraints.txt --editable ".[$*]"
	touch $@

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt uv
