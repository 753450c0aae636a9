PYTHON ?= python3
BIN := .venv/bin
PAGE := tf_equivariant/report/page

.PHONY: demo quick test notebook lint docs install

demo: install
	$(BIN)/python -m trainers.aetv2 --minutes 0.75 --run-dir runs/demo/run
	$(BIN)/tf-equivariant embed exported_models/aetv2-fast-digits --data digits --out runs/demo/features.npz
	$(BIN)/tf-equivariant cluster runs/demo/features.npz --clusters 10 --out runs/demo
	@echo "Open runs/demo/report.html in a browser, or run: $(BIN)/tf-equivariant label runs/demo"

quick: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not slow"

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

notebook: install
	$(BIN)/jupyter-execute docs/labelling.ipynb

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --yes @biomejs/biome@2.6.12 ci --indent-style=space --line-width=100 --error-on-warnings \
	  --skip=style/noDescendingSpecificity $(PAGE)/*.js $(PAGE)/*/*.js $(PAGE)/*.css
	npx --yes --package=typescript@7.1.2 tsc --noEmit --strict --checkJs --target es2023 --module es2022 \
	  $(PAGE)/offline/main.js $(PAGE)/served/main.js

docs: install
	$(BIN)/python docs/make_api.py

install: .venv/installed

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
