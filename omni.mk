# The paired run on vLLM-Omni. It needs other releases of diffusers and transformers than sglang does, so it has an
# environment of its own, which holds only what differs and borrows the rest, torch above all, from .venv.
OMNI := .venv-omni
SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: setup-omni demo-omni test-omni

setup-omni: $(OMNI)/.installed

# pip must not see .venv while it installs, or it would take what is there for installed here.
$(OMNI)/.installed: requirements-omni.lock $(STAMP)
	$(BIN)/python -m venv --clear --without-pip $(OMNI)
	$(BIN)/pip --python $(OMNI)/bin/python install --quiet --no-deps --no-compile -r requirements-omni.lock
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(OMNI)/bin/python $(SITE))/venv.pth"
	$(BIN)/pip --python $(OMNI)/bin/python install --quiet --no-deps --no-build-isolation --ignore-installed -e .
	$(OMNI)/bin/python -m compileall -qq -j0 $(OMNI)/lib >/dev/null 2>&1 || true
	touch $@

demo-omni: setup-omni
	out=dumps/demo-omni-$$(date +%Y%m%d-%H%M%S) && \
	$(OMNI)/bin/paritycheck dump sd3-bf16 --set engine.name=vllm-omni --out $$out && \
	$(OMNI)/bin/paritycheck compare $$out

test-omni: setup-omni
	$(OMNI)/bin/python -m pytest -m omni tests/omni
