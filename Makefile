# Each target installs what it needs, into this folder. None needs root.
BIN := .venv/bin

.PHONY: demo test test-gpu test-vm lint bench-stranding clean

demo: .venv/.demo
	$(BIN)/cosched demo

test: .venv/.test .venv-openmpi/.openmpi
	$(BIN)/pytest $(ARGS)

test-gpu: .venv/.test
	COSCHED_REQUIRE_GPU=1 $(BIN)/pytest -m gpu $(ARGS)

# This one needs root, QEMU and mmdebstrap.
test-vm: .venv/.test
	$(BIN)/python tests/vm/run.py $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-stranding: .venv/.bench
	$(BIN)/python benchmarks/stranding/run.py $(ARGS)

clean:
	rm -rf .venv .venv-openmpi build dist

%/bin/pip:
	sh .ci/make-venv $*

.venv/.%: pyproject.toml | .venv/bin/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

# Open MPI 5 cannot share an environment with MPICH.
.venv-openmpi/.openmpi: | .venv-openmpi/bin/pip
	.venv-openmpi/bin/pip install --quiet 'openmpi>=5'
	touch $@

.PRECIOUS: %/bin/pip
