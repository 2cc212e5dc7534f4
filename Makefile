# Every target sets up .venv first, so each works on a fresh checkout.
BIN := .venv/bin
CHECK_VERSION := import sys; assert sys.version_info >= (3, 14)
# Each candidate is run, because a version manager's shim is on the path even when its Python is not available.
PYTHON ?= $(shell for name in python$$(cat .python-version) python3.15 python3 python; do \
	$$name -c '$(CHECK_VERSION)' 2>/dev/null && echo $$name && break; done)

# .venv is stale if its Python is gone, too old or of another version than its packages, or if it has been moved.
IS_VENV_USABLE := $(shell $(BIN)/python -I -c '$(CHECK_VERSION); import os, sysconfig; \
	assert os.path.isdir(sysconfig.get_path("purelib")) and sys.prefix in open("$(BIN)/activate").read()' \
	2>/dev/null && echo true)
IS_INSTALLED := $(shell $(BIN)/python -I -c 'from importlib.util import find_spec; \
	assert all(map(find_spec, ["basicts", "basicts_ext", "pytest", "torch"]))' 2>/dev/null && echo true)

.PHONY: install demo test lint force

install: .venv/installed

demo: install
	$(BIN)/basicts demo

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# uv reads [tool.uv] in pyproject.toml, and so installs BasicTS without its pins.
.venv/installed: pyproject.toml setup.py $(if $(and $(IS_VENV_USABLE),$(IS_INSTALLED)),,force)
ifndef IS_VENV_USABLE
	@$(or $(PYTHON),false) -c '$(CHECK_VERSION)' 2>/dev/null || \
		{ echo "Python 3.14 or newer was not found. Install it, or pass PYTHON=path/to/python." >&2; exit 1; }
	rm -rf .venv
	$(PYTHON) -m venv .venv
endif
	@$(BIN)/python -c 'import pip' 2>/dev/null || $(BIN)/python -m ensurepip
	$(BIN)/python -m pip install --quiet --upgrade uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[dev]'
	touch $@
