# Each target makes the environment that it needs under .venvs/. With ENV=all, they share one.
PYTHON ?= python3
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard native/*)
# One pip serves them all. Only the modules that get imported are worth compiling.
PIP = .venvs/pip/bin/python -m pip --python $(@D)
INSTALL = $(PIP) install -q --no-compile

INSTALL_demo := -e '.[demo]' --group demo
INSTALL_resnet := -e '.[demo]' --group resnet
INSTALL_text := -e . --group text
INSTALL_dask := -e . --group dask
INSTALL_test := -e . --group test
INSTALL_peers := -e . --group peers
INSTALL_cuda := -e . --group cuda
INSTALL_install := -e . --group install
INSTALL_models := -e . --group models
INSTALL_clients := -e . --group clients
INSTALL_stress := -e . --group stress
INSTALL_lint := -e . --group lint
INSTALL_all := -e '.[demo]' $(addprefix --group ,demo resnet dask peers cuda install lint)

ready = .venvs/$(or $(ENV),$1)/ready
BIN = $(<D)/bin

.PHONY: demo resnet embed generate dask examples test test-full test-peers test-cuda test-install test-models stress
.PHONY: test-torch bench-torch test-clients bench bench-models bench-transformers bench-quantised bench-programs bench-clients lint clean
.PRECIOUS: .venvs/%/ready

demo: $(call ready,demo)
	$(BIN)/python examples/demo.py

resnet: $(call ready,resnet)
	$(BIN)/python examples/resnet.py $(ARGS)

embed: $(call ready,text)
	$(BIN)/python examples/embed_sentences.py $(ARGS)

# The model is exported from PyTorch first, once.
generate: .venvs/models/complete
	$(BIN)/python examples/generate_text.py "$$($(BIN)/python benchmarks/export_decoders.py smollm2)" $(ARGS)

dask: $(call ready,dask)
	$(BIN)/python examples/dask_stack.py

examples: $(call ready,peers)
	$(BIN)/python examples/contest.py
	$(BIN)/python examples/custom_dtype.py

test: $(call ready,test)
	$(BIN)/pytest -q -n auto --dist worksteal $(ARGS)

# Every case of the sweeps of which `make test` runs a sample.
test-full: $(call ready,test)
	$(BIN)/pytest -q -n auto --dist worksteal --full $(ARGS)

test-peers: $(call ready,peers)
	$(BIN)/pytest -q tests/peers/test_*.py $(ARGS)

# No GPU is needed. tools/check_on_gpu.sh runs the same tests on one.
test-cuda: $(call ready,cuda)
	$(BIN)/pytest -q -n auto --dist worksteal --every-op tests/cuda/test_*.py $(ARGS)

test-install: $(call ready,install)
	$(BIN)/pytest -q tests/installing/test_*.py $(ARGS)

test-models: .venvs/models/complete
	$(BIN)/pytest -q tests/models/test_*.py $(ARGS)

test-torch: .venvs/models/complete
	$(BIN)/pytest -q -n auto tests/pytorch/test_*.py $(ARGS)

test-clients: .venvs/clients/complete
	$(BIN)/pytest -q tests/clients/test_*.py $(ARGS)

stress: .venvs/stress/ready
	$(BIN)/python tests/stress/run.py $(ARGS)

bench: $(call ready,peers)
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-models: .venvs/models/complete
	$(BIN)/python benchmarks/run.py start streams models planning many_cores $(ARGS)

bench-transformers: .venvs/models/complete
	$(BIN)/python benchmarks/run.py encoders decoders padding $(ARGS)

bench-quantised: .venvs/models/complete
	$(BIN)/python benchmarks/run.py quantised $(ARGS)

bench-programs: $(call ready,peers)
	$(BIN)/python benchmarks/run.py jit_programs $(ARGS)

bench-torch: .venvs/models/complete
	$(BIN)/python benchmarks/run.py torch_compile $(ARGS)

bench-clients: .venvs/clients/complete
	$(BIN)/python benchmarks/run.py clients server $(ARGS)

lint: $(call ready,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venvs

.venvs/pip/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q --no-compile 'pip>=25.1'
	touch $@

.venvs/%/ready: $(BUILD_INPUTS) | .venvs/pip/ready
	$(PYTHON) -m venv --without-pip $(@D)
	$(INSTALL) $(INSTALL_$*)
	touch $@

# With their dependencies, timm would bring torchvision and RapidOCR a second OpenCV.
.venvs/models/complete: .venvs/models/ready
	$(INSTALL) --no-deps --ignore-requires-python timm rapidocr-onnxruntime==1.4.4
	$(PIP) uninstall -qy openvino-telemetry
	touch $@

# As above, and insightface would bring a second OpenCV too.
.venvs/clients/complete: .venvs/clients/ready
	$(INSTALL) --no-deps --ignore-requires-python timm rapidocr-onnxruntime==1.4.4 insightface
	touch $@
