PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGE := pyproject.toml CMakeLists.txt hyperacc_startup.pth $(wildcard csrc/*/*)
# The tests start hundreds of processes, each of which would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test slow lint generate docs sanitize packages versions benchmarks wheels

setup: $(VENV)/.installed

# $(call install,INSTALLER,PINS) fills the target's environment with all that the tests need. DeepSpeed gets a
# folder of its own, because Accelerate and transformers would import it in every test. mmdet3d is installed
# as docs/perception.md says.
define install
$(1) $(2) --editable ".[dev]"
$(1) --no-deps --no-build-isolation --upgrade --target $(@D)/deepspeed deepspeed
$(1) $(2) "mmcv-lite<2.2" mmdet torchvision numba pandas scikit-learn pyquaternion trimesh cachetools
$(1) --no-deps mmdet3d nuscenes-devkit lyft-dataset-sdk
endef

# Installing again rebuilds the C++ kernels.
$(VENV)/.installed: $(PACKAGE)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(call install,$(BIN)/python -m pip install --quiet --no-compile)
	touch $@ $(VENV)/.demo

# The demo needs neither the test tools nor the other examples' libraries.
$(VENV)/.demo: $(PACKAGE)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[demo]"
	touch $@

demo: $(VENV)/.demo
	$(BIN)/python examples/lightning/train_llama.py

test: setup
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

slow: setup
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror csrc/*/* tests/second_device/csrc/*
	$(BIN)/mypy
	$(BIN)/lint-imports

generate docs: setup
	$(BIN)/python scripts/generate.py

# Measures every published figure, in about 40 minutes, and writes the tables and the chart.
benchmarks: setup
	$(BIN)/python scripts/benchmarks.py

# The pure-Python packages that scripts/gpu installs on a machine without a network.
GPU_PYTHON ?= 3.12
wheels:
	rm -rf wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version $(GPU_PYTHON) --dest wheels \
	  ruamel.yaml 'landlock>=1.0.0.dev5' liger-kernel trl datasets dill multiprocess

# The C++ kernels' property tests under AddressSanitizer and UBSan.
sanitize: setup
	scripts/sanitize $(BIN)/python

# A wheel, an sdist and a git URL each install outside the checkout and train.
packages: setup
	scripts/check-packages $(BIN)/python

# The quick tests on other versions. uv finds or fetches each Python, and each environment takes about 6 GB.
# The interpreter of the older two's Triton computes nothing under NumPy 2, which pyarrow 26 requires.
OLDER := transformers==4.53.2 'peft<0.18' 'numpy<2' 'pyarrow<26'
floor_PYTHON := 3.10
floor_PINS := 'torch==2.4.*' 'torchvision==0.19.*' $(OLDER)
openpi_PYTHON := 3.11
openpi_PINS := torch==2.7.1 torchvision==0.22.1 $(OLDER)
newest_PYTHON := 3.13

versions: test-floor test-openpi test-newest

.PRECIOUS: .venv-%/.installed
.venv-%/.installed: $(VENV)/.installed
	$(BIN)/uv venv --quiet --seed --allow-existing --python $($*_PYTHON) $(@D)
	$(call install,$(BIN)/uv pip install --quiet --python $(@D) --reinstall-package hyperacc,$($*_PINS))
	touch $@

test-%: .venv-%/.installed
	.venv-$*/bin/python -m pytest -q -n 2 --dist worksteal -m "not slow" $(TESTS)
