PG ?= 18
FLAVOR ?= patched
PYTHON ?= python3

BIN := .venv/bin
C_SOURCES := $(wildcard */pgsonde_*/native/*.[ch])
# Tracing needs root. Set-up and builds run as you.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env=CI PYTHONDONTWRITEBYTECODE=1)
PYTEST := $(BIN)/pytest -p no:cacheprovider

.NOTPARALLEL:
.PHONY: build pg pg-check pg-tree pg-export demo lint quick test test-full test-setup bench wheel lock clean

build: .venv/.built

.venv/.locked: requirements.lock
	scripts/packages.sh build
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --require-hashes -r requirements.lock
	touch $@

.venv/.built: .venv/.locked pyproject.toml hatch_build.py $(C_SOURCES)
	PGSONDE_CFLAGS=-Werror $(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	$(BIN)/python -m compileall -q cli probes tuner workloads
	touch $@

pg:
	@scripts/packages.sh pg
	@patched-pg/build.sh $(PG) $(FLAVOR)

# PostgreSQL's own suites, on a build with assertions.
pg-check:
	@scripts/packages.sh pg
	@patched-pg/check.sh $(PG) $(FLAVOR) sizes

pg-tree pg-export:
	@patched-pg/series.sh $(@:pg-%=%) $(PG) $(FLAVOR)

demo: build pg
	$(AS_ROOT) $(BIN)/pgsonde demo --bindir "$${PGSONDE_BUILD_DIR:-build}/pg/$(PG)-$(FLAVOR)/bin"

lint: build
	@scripts/packages.sh test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	clang-format --dry-run --Werror $(C_SOURCES) tests/*.c
	shellcheck -x .ci/run patched-pg/*.sh scripts/*.sh

# Needs no root and no server.
quick: lint
	$(PYTEST) -m 'not server'

test-setup: build
	@scripts/packages.sh pg test
	scripts/test-setup.sh $(SIZES_ON_18)

test: lint test-setup
	$(AS_ROOT) $(PYTEST)

test-full: SIZES_ON_18 = sizes
test-full: lint test-setup
	@scripts/packages.sh full
	scripts/unpack.sh vm
	patched-pg/build.sh 18 compact-wal
	patched-pg/check.sh 18 compact-wal
	$(AS_ROOT) $(PYTEST) -m ''

# BENCH names the parts to run; by default all of them.
bench: build
	@scripts/packages.sh pg bench
	for major in 15 18; do for flavor in stock patched; do \
		patched-pg/build.sh $$major $$flavor || exit; done; done
	patched-pg/build.sh 18 compact-wal
	PG_WAL_PATCHES=1 patched-pg/build.sh 18 compact-wal
	scripts/bcc-headers.sh
	scripts/bench-peer.sh
	$(AS_ROOT) $(BIN)/python -m bench $(BENCH)

wheel: build
	$(BIN)/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist .

# Needs uv.
lock:
	uv pip compile --quiet --no-header --generate-hashes --python-version 3.11 \
		--python-platform linux --group dev pyproject.toml -o requirements.lock

clean:
	rm -rf .venv build dist */pgsonde_*/native/*.so */pgsonde_*/native/*.bpf.o \
		probes/pgsonde_probes/native/wait-names
