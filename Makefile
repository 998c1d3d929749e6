# Each target makes the environment that it needs under .venvs/.
PYTHON ?= python3
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard native/*)

INSTALL_demo := -e '.[demo]'
INSTALL_resnet := -e '.[demo]' --group resnet
INSTALL_test := -e . --group test
INSTALL_peers := -e . --group peers
INSTALL_cuda := -e . --group cuda
INSTALL_models := -e . --group models
INSTALL_lint := -e . --group lint

.PHONY: demo resnet test test-peers test-cuda test-models bench bench-models lint clean
.PRECIOUS: .venvs/%/ready

demo: .venvs/demo/ready
	.venvs/demo/bin/python examples/demo.py

resnet: .venvs/resnet/ready
	.venvs/resnet/bin/python examples/resnet.py $(ARGS)

test: .venvs/test/ready
	.venvs/test/bin/pytest -q -n auto --dist worksteal $(ARGS)

test-peers: .venvs/peers/ready
	.venvs/peers/bin/pytest -q tests/peers/test_*.py $(ARGS)

# No GPU is needed. tools/check_on_gpu.sh runs the same tests on one.
test-cuda: .venvs/cuda/ready
	.venvs/cuda/bin/pytest -q -n auto --dist worksteal --every-op tests/cuda/test_*.py $(ARGS)

test-models: .venvs/models/complete
	.venvs/models/bin/pytest -q tests/models/test_*.py $(ARGS)

bench: .venvs/peers/ready
	.venvs/peers/bin/python benchmarks/run.py $(ARGS)

bench-models: .venvs/models/complete
	.venvs/models/bin/python benchmarks/run.py models planning $(ARGS)

lint: .venvs/lint/ready
	.venvs/lint/bin/ruff check .
	.venvs/lint/bin/ruff format --check .
	.venvs/lint/bin/mypy
	.venvs/lint/bin/lint-imports

clean:
	rm -rf .venvs

.venvs/%/ready: $(BUILD_INPUTS)
	$(PYTHON) -m venv .venvs/$*
	.venvs/$*/bin/python -m pip install -q 'pip>=25.1'
	.venvs/$*/bin/python -m pip install -q $(INSTALL_$*)
	touch $@

# With their dependencies, timm would bring torchvision and RapidOCR a second OpenCV.
.venvs/models/complete: .venvs/models/ready
	.venvs/models/bin/python -m pip install -q --no-deps --ignore-requires-python timm rapidocr-onnxruntime==1.4.4
	.venvs/models/bin/python -m pip uninstall -qy openvino-telemetry
	touch $@
