# `make help` lists the targets. docs/reproduce.md explains the variables.

.DEFAULT_GOAL := help
.SUFFIXES:
.PHONY: help setup demo quick reproduce rehearse plan runs tables gallery compare data bench book \
	lab notebooks test test-slurm test-browser lint clean

# Commands read these from the environment, unexpanded, so that any character stays text.
VARIABLES := DATA RUNS TIER TABLES NOTEBOOKS DATASETS BACKBONES HEADS SEEDS DIM CLASSES FOLDERS \
	SET JOBS GPUS_PER_RUN SLURM MINUTES
$(foreach name,$(VARIABLES),$(eval $(name) =)$(eval override $(name) := $$(value $(name))))
export $(VARIABLES)

PROFILES := demo quick paper
PROFILE = paper
gallery: PROFILE = quick
book: PROFILE = demo
ifneq ($(filter-out $(PROFILES),$(PROFILE)),)
$(error unknown PROFILE "$(PROFILE)"; choose from $(PROFILES))
endif

# --- Set-up (docs/setup.md) ---

# `spdlib init` rewrites this line.
PYTHON ?= python3
ifeq ($(wildcard spdlib/__init__.py),)
# A folder written by `spdlib init`: spdlib is installed already.
ENVIRONMENT := $(shell "$(PYTHON)" -c "import sys; print(sys.prefix)")
PY := "$(PYTHON)"
setup:
else
ENVIRONMENT := $(if $(SPDLIB_CONDA),$(value CONDA_PREFIX),$(CURDIR)/.venv)
PY := "$$ENVIRONMENT/bin/python"
VERSION := $(shell cat .python-version)
IS_SUITABLE := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")' 2> /dev/null
WANTED := { pwd -P; cat .python-version pyproject.toml constraints.txt; }
INSTALLED := "$$ENVIRONMENT/.spdlib-installed"
setup:
	@test -x $(PY) && $(WANTED) | cmp -s - $(INSTALLED) || { \
		{ $(PY) $(IS_SUITABLE) && $(PY) -m pip --version > /dev/null 2>&1 || $(NEW_ENVIRONMENT); } && \
		$(PY) -m pip install -c constraints.txt -e ".[workbook,book,dev]" && \
		$(WANTED) > $(INSTALLED); }

ifdef SPDLIB_CONDA
NEW_ENVIRONMENT = { echo "spdlib needs Python $(VERSION): conda env update -f environment.yml" >&2; false; }
else
# The old environment goes only once there is a Python for the new one.
NEW_ENVIRONMENT = { \
	for python in "$(PYTHON)" python$(VERSION) "$$HOME/.local/bin/python$(VERSION)" ""; do \
		"$$python" $(IS_SUITABLE) && break; \
	done; \
	test -n "$$python" || { printf '%s\n' "spdlib needs Python $(VERSION), and found none." \
		"Install it with 'uv python install $(VERSION)', with 'brew install python@$(VERSION)' or from python.org." \
		"If you have it already, add PYTHON=/path/to/python$(VERSION). See docs/setup.md." >&2; exit 1; }; \
	"$$python" -m venv $$(test -f "$$ENVIRONMENT/pyvenv.cfg" && echo --clear) "$$ENVIRONMENT"; }
endif
endif
export ENVIRONMENT
# Jupyter looks here first, so the kernel "python3" is this environment's.
export JUPYTER_PATH := $(ENVIRONMENT)/share/jupyter

GRID := $(PY) -m spdlib.grid

# --- Targets ---

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' Makefile | awk -F'|' '{printf "  %-11s %s\n", $$1, $$2}'
	@echo "Variables (docs/reproduce.md): PROFILE $(VARIABLES)"

demo: setup ## Run every notebook on built-in images, on a CPU
	@$(GRID) run demo

quick: setup ## Fit the heads on a frozen backbone, on the datasets in DATA
	@$(GRID) run quick

reproduce: setup ## Run the papers' recipe on GPUs: the core, or TIER=all
	@$(GRID) run paper

rehearse: setup ## Take a few steps of each kind of paper run, on synthetic images, and report
	@$(GRID) rehearse paper

plan: setup ## List PROFILE's runs, how each stands, and the hours, memory and disk
	@$(GRID) plan $(PROFILE)

runs: setup ## Make PROFILE's runs; render nothing
	@$(GRID) train $(PROFILE)

tables: setup ## Render PROFILE's tables from the finished runs; train nothing
	@$(GRID) tables $(PROFILE)

gallery: setup ## Refresh the results that git tracks, from the tables of `make quick`
	@$(GRID) gallery $(PROFILE)

compare: setup ## Compare heads on your own images: DATA=folder
	@$(GRID) compare notebooks/11_your_images.py

data: setup ## Download the datasets of TIER into DATA, or explain those that need a login
	@$(GRID) data paper

bench: setup ## Time the heads beside their literal formulas
	$(PY) -m spdlib.benchmark

book: demo ## Build the executed notebooks as a site in build/book
	@$(PY) book/build.py $(PROFILE)

lab: setup ## Open the notebooks in JupyterLab
	$(PY) -m jupyterlab --notebook-dir=. --LabApp.default_url=/lab/tree/notebooks

notebooks: setup ## Bring each notebook's .py and .ipynb in step, from the newer one
	$(PY) -m jupytext --sync notebooks/*.py $(patsubst %.ipynb,%.py,$(wildcard examples/*.ipynb))

test: setup ## Run the tests
	OMP_NUM_THREADS=1 $(PY) -m pytest -n 2

test-slurm: setup ## Start a one-node Slurm, run a tiny grid on it and stop it (as root)
	OMP_NUM_THREADS=1 $(PY) -m pytest tests/slurm_cluster.py

test-browser: book ## Check JupyterLab and the book in Chromium; needs chromium and playwright
	OMP_NUM_THREADS=1 $(PY) -m pytest tests/in_browser.py

lint: setup ## Check style, types, and that the notebook pairs are in step
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) -m pytest -q tests/test_notebooks.py -k in_step

clean: ## Delete the executed notebooks; keep the runs, data and figures
	rm -rf build
