PRINT_EXECUTABLE := -c 'import sys; print(sys.executable)'
# The pinned Python is run, not looked up: a pyenv shim can exist for a version that is not selected or installed.
PINNED_PYTHON = $(shell python$$(cat .python-version) $(PRINT_EXECUTABLE) 2>/dev/null)
# Resolved outside the checkout: pyenv's python3 fails or becomes the system's if .python-version names a missing version.
DEFAULT_PYTHON = $(shell cd .. && python3 $(PRINT_EXECUTABLE))
ifdef PYTHON
VENV_PYTHON = $(PYTHON)
else
VENV_PYTHON = $(or $(PINNED_PYTHON),$(DEFAULT_PYTHON))
PYTHON = $(DEFAULT_PYTHON)
endif
RESULTS ?= bench/results
VENV := .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/pip install --quiet --disable-pip-version-check
NATIVE := $(shell find kernels csrc -type f)
SOURCES := pyproject.toml setup.py CMakeLists.txt $(NATIVE)
MANUAL := README.md CHANGELOG.md CITATION.cff docs $(wildcard examples/*.py bench/*.py bench/results/*.json)

.PHONY: demo test test-slow test-wheel lint docs bench gpu-check

demo: $(VENV)/.with-demo
	@$(BIN)/gmmhm demo

# There is one worker per core, so further threads in a worker or its subprocesses would only spin.
test: $(VENV)/.with-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --dist worksteal

test-slow: $(VENV)/.with-test
	$(BIN)/python -m pytest -n auto -m slow

test-wheel: $(VENV)/.with-test
	$(BIN)/python -m pytest -m wheel tests/test_wheel.py

lint: $(VENV)/.with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

# The site is built from a copy with the repository's layout, so the same relative links work in both.
docs: $(VENV)/.with-test
	rm -rf build/manual
	mkdir -p build/manual
	@tar -cf - $(MANUAL) | tar -xf - -C build/manual
	$(BIN)/zensical build --clean --strict
	@! grep -rE --include='*.html' '<(script|link|img|iframe)[^>]* (src|href)="(https?:)?//' build/site # no other host

bench: $(VENV)/.with-bench
	$(BIN)/python -m pytest bench

# Uses the Python at hand and installs nothing, so that it runs on a GPU machine without a network.
gpu-check:
	$(PYTHON) setup.py build_ext --inplace
	$(PYTHON) -m bench.check_gpu $(RESULTS) $(STEPS) $(if $(DATA),--data '$(DATA)') $(if $(WEIGHTS),--weights '$(WEIGHTS)')

$(BIN)/python:
	@$(VENV_PYTHON) -m venv $(VENV)

$(VENV)/.with-%: $(SOURCES) | $(BIN)/python
	@echo "Installing into $(VENV) and building the kernels. The first time takes some minutes."
	@$(INSTALL) --editable ".$(EXTRAS)"
	@touch $@

$(VENV)/.with-test: EXTRAS := [test,lint,docs]
$(VENV)/.with-bench: EXTRAS := [bench]
