PYTHON ?= python3.11
OLDEST_PYTHON ?= python3.10
BIN := .venv/bin
STAMP := .venv/.installed

.PHONY: setup demo docs lint test test-capture test-judging test-quick test-extended test-versions bench

setup: $(STAMP)

# The lock is complete. --no-deps keeps out the CUDA-only packages that sglang would pull in.
# Bytecode halves the engine's start-up; a few of the libraries' files do not compile, and need not.
$(STAMP): requirements.lock pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps --no-compile -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --no-build-isolation -e .
	$(BIN)/python -m compileall -qq -j0 .venv/lib >/dev/null 2>&1 || true
	touch $@

demo: setup
	out=dumps/demo-$$(date +%Y%m%d-%H%M%S) && $(BIN)/paritycheck dump sd3-fp16 --out $$out && \
	$(BIN)/paritycheck compare $$out --standard standards/sd3-fp16.json --portable

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Two halves of about equal length run side by side. No costly fixture serves both.
CAPTURE := $(addprefix tests/, engines hooks install paired safety stack)

test: lint
	$(MAKE) --jobs=2 --keep-going --output-sync test-capture test-judging

test-capture: setup
	$(BIN)/pytest $(CAPTURE)

test-judging: setup
	$(BIN)/pytest $(addprefix --ignore=, $(CAPTURE))

QUICK := $(addprefix tests/, standards foreign dump report/test_reports.py test_manual.py api/test_request.py \
	api/test_rules.py commands/test_app.py paired/test_recipes.py loss/test_clipped.py \
	$(addprefix comparator/test_, arithmetic.py joining.py frozen.py))

test-quick: setup
	$(BIN)/pytest -q $(QUICK)

docs: setup
	$(BIN)/python -m paritycheck.rules.pages > docs/rules.md
	$(BIN)/python -c "import json, paritycheck.report.json as j; print(json.dumps(j.schema(), indent=2))" > docs/report.schema.json

test-extended: setup
	$(BIN)/pytest -m extended

# Each release goes into a folder of its own, which its tests put first on PYTHONPATH.
.venv/sglang-%: | $(STAMP)
	$(BIN)/pip install --quiet --no-deps --target $@ sglang==$* blake3 cloudpickle meteorjson scipy

.venv/deepspeed-%: | $(STAMP)
	$(BIN)/pip install --quiet --no-deps --target $@ wheel hjson msgpack ninja py-cpuinfo
	PYTHONPATH=$(CURDIR)/$@ DS_BUILD_OPS=0 $(BIN)/pip install --quiet --no-deps --no-build-isolation --target $@ deepspeed==$*

.venv/diffusers-%: | $(STAMP)
	$(BIN)/pip install --quiet --no-deps --target $@ diffusers==$* ltx-core==1.0.0

# UniRL asks for Python 3.12, and its step runs on 3.11 too.
.venv/unirl-%: | $(STAMP)
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python --target $@ unirl==$*

# The oldest Python and torch that are supported, which flow_grpo and DiffusionNFT pin.
.venv/oldest/.installed: pyproject.toml | $(STAMP)
	$(OLDEST_PYTHON) -m venv .venv/oldest
	.venv/oldest/bin/pip install --quiet -e . torch==2.6.0 diffusers==0.37.0 peft==0.17.1 'transformers<5'
	touch $@

test-versions: .venv/sglang-0.5.21 .venv/sglang-1.0.1 .venv/deepspeed-0.16.4 .venv/unirl-0.2.0 .venv/diffusers-0.43.0 \
		.venv/oldest/.installed
	$(BIN)/pytest -m versions

bench: setup
	$(BIN)/python -m benchmarks

-include omni.mk
