PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# -B keeps root from leaving its own files in the checkout.
AS_ROOT = $$(scripts/as-root) env CI="$$CI" $(BIN)/python -B
PYTEST = $(AS_ROOT) -m pytest -p no:cacheprovider -q --ignore tests/hardware
SLOW = e2e or exhaustive
# More workers than cores, since many tests mostly wait. 0 runs the tests one after another.
WORKERS ?= $(shell cores=$$(nproc); echo $$((cores < 6 ? 2 * cores : 12)))
E2E_WORKERS ?= 3

# PACKAGE=COMMAND: the package is not installed if the command is there already.
DEMO_PACKAGES = python3-venv runc=runc gcc=cc libc6-dev
TEST_PACKAGES = $(DEMO_PACKAGES) crun=crun busybox-static=busybox python3-dev libcap-dev musl-tools=musl-gcc strace=strace \
	$(if $(filter x86_64,$(shell uname -m)),gcc-multilib)

.PHONY: demo test e2e deb rpm dist kit lint benchmark bytecode clean

demo: $(VENV)/.demo
	@$(AS_ROOT) $(BIN)/gpu-runtime-ctl demo

# Every test outside tests/hardware is in exactly one of `test` and `e2e`.
test: bytecode
	$(PYTEST) -m 'not ($(SLOW))' -n $(WORKERS) --dist worksteal $(ARGS)

e2e: bytecode
	scripts/fetch-engines
	scripts/fetch-kubernetes
	scripts/fetch-arm64
	scripts/fetch-upgrade-wheels $(BIN)/python
	packaging/build-dist
	packaging/build-kit
	$$(scripts/as-root) packaging/fetch-test-root
	$(PYTEST) -m '$(SLOW)' -n $(E2E_WORKERS) --dist loadgroup $(ARGS)

# The tests start our commands thousands of times, and each would otherwise compile what it imports.
bytecode: $(VENV)/.test
	@$(BIN)/python -m compileall -q src

deb:
	packaging/build-deb

rpm:
	packaging/build-rpm

dist:
	packaging/build-dist

kit:
	packaging/build-kit

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: bytecode
	$(AS_ROOT) -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) .tools build dist

# $(1): Debian packages. $(2): what pip installs.
define set_up
	@scripts/need-packages $(1)
	@echo "Installing $(2) and its Python dependencies in $(VENV)"
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable '$(2)'
	@touch $@
endef

$(VENV)/.demo: pyproject.toml Makefile
	$(call set_up,$(DEMO_PACKAGES),.)

$(VENV)/.test: pyproject.toml Makefile
	$(call set_up,$(TEST_PACKAGES),.[test])

$(VENV)/.lint: pyproject.toml Makefile
	$(call set_up,python3-venv,.[lint])
