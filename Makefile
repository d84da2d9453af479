# Every target does its own set-up. `make help` lists the targets and these settings.

PYTHON ?= python3## Python 3.11 or later, to build the environment from
VENV ?= .venv## where the environment lives
# The demo takes the CUDA that the driver has, if there is one.
DRIVER_CUDA = $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\(1[23]\).*/cuda\1/p')
JAX_EXTRA ?= $(if $(filter demo,$(MAKECMDGOALS)),$(DRIVER_CUDA))## JAX's extra for your hardware, such as cuda13 or tpu
TORCH_INDEX ?=## an index to take torch from, such as PyTorch's own for its small CPU build
TEXT ?=## the file that the demo trains on
ARGS ?=## more arguments for the demo, pytest, the census or the benchmark
JOBS ?= $(shell unset OMP_NUM_THREADS; nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)## test processes

# Packages are installed without bytecode, so Python has to keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

PY := $(VENV)/bin/python
INSTALL := $(PY) -m pip install --quiet --no-compile --constraint constraints.txt
NEWEST := $(VENV)-newest
OLDEST := $(VENV)-oldest
GPU := $(VENV)-gpu
TITAN := $(VENV)-torchtitan
STORED := $(wildcard tests/*_twin/test_release.py tests/*_twin/test_rerouted.py)
TRAINERS := tests/trainers/requirements
# One thread per process, and neighbouring tests together, so that they share compilations and ranks.
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1
PYTEST := -m pytest --numprocesses $(JOBS) --maxprocesses 8 --dist worksteal
# Tests would fault in fresh pages for every large array. Benchmarks keep glibc's defaults.
KEEP_PAGES := glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456
test test-releases test-newest test-oldest test-slow test-trainers: export GLIBC_TUNABLES := $(KEEP_PAGES)
# The benchmarks import one optimizer from each. Their own requirements are large or CUDA-only.
PEERS := gram-newton-schulz==0.1.6 heavyball==3.2.1 muon-fsdp2==0.3.0 torchtitan==0.4.0
# The census builds models from these. This torchvision is the one made for torch 2.13.
CENSUS := diffusers==0.43.0 timm==1.0.32 torchvision==0.28.0 importlib-metadata zipp
# Each half of its other models has packages of its own.
HALVES := $(patsubst tests/census/%/requirements.txt,$(VENV)/.census-%,$(wildcard tests/census/*/requirements.txt))
# The lower ends of the ranges in pyproject.toml. On Linux this torch brings triton 3.6.
FLOORS := numpy==1.26.4 torch==2.11.0 transformers==5.3.0 accelerate==1.10.0
# With these JAX compiles a Triton step for CUDA. It needs no GPU and none of NVIDIA's libraries.
CUDA_LOWERING := jax==0.12.1 jaxlib==0.12.1 jax-cuda13-plugin==0.12.1 jax-cuda13-pjrt==0.12.1
CUDA_LOWERING += jax-triton==0.4.1 triton==3.9.0

.PHONY: help demo test test-newest test-oldest test-slow test-tpu test-gpu lint format docs
.PHONY: test-releases test-census test-trainers torchtitan
.PHONY: tune census notebooks bench bench-finetune bench-jax-gpu bench-variants kernel-build install peers newest oldest tpu-compiler gpu-environment

help: ## list the targets and settings
	@sed -n 's/^\([a-z-]*\):.*## /make \1|/p; s/^\([A-Z_]*\) ?=.*## /\1=|/p' Makefile \
		| awk -F'|' '{ printf "  %-19s %s\n", $$1, $$2 }'

demo: $(VENV)/.demo ## train with Muon and AdamW on a mesh, and compare the twins
	@$(PY) -m examples.demo $(if $(TEXT),--text "$$TEXT") $(ARGS)

test: install ## run the tests
	$(ONE_THREAD) JAX_PLATFORMS=cpu $(PY) $(PYTEST) $(ARGS)

test-releases: install ## resume what each release stored, in every format
	$(ONE_THREAD) JAX_PLATFORMS=cpu $(PY) $(PYTEST) -m "stored and not slow" $(STORED) $(ARGS)

test-census: $(VENV)/.census ## route a sample of the census; test-slow has all of it
	$(ONE_THREAD) JAX_PLATFORMS=cpu $(PY) -m pytest -m census tests/census $(ARGS)

test-newest: newest $(NEWEST)/.cuda ## run the quick JAX tests on the newest JAX, without torch
	$(ONE_THREAD) JAX_PLATFORMS=cpu $(NEWEST)/bin/python $(PYTEST) \
		-m "not (slow or tpu_compiler or jax_triton or gpu)" tests/core tests/jax_twin $(ARGS)
	PYTHONPATH=$(NEWEST)/cuda TRITON_INTERPRET=0 JAX_PLATFORMS=cpu $(NEWEST)/bin/python -m pytest \
		-m jax_triton tests/jax_twin/test_triton_lowering.py

test-oldest: oldest ## run a part of the torch tests on the oldest torch (several GB)
	$(ONE_THREAD) PYTHONPATH=. $(OLDEST)/bin/python $(PYTEST) -m "oldest and not gpu" \
		-k "not torchtitan" tests/torch_twin $(ARGS)

test-slow: peers $(VENV)/.kernels $(VENV)/.census $(HALVES) ## test installs, docs, notebooks, compilers, the census and pretrained models
	$(ONE_THREAD) JAX_PLATFORMS=cpu $(PY) $(PYTEST) -m "slow and not gpu" $(ARGS)

test-trainers: $(VENV)/.trainers $(NEWEST)/.maxtext torchtitan ## train inside other people's trainers (several GB)
	$(ONE_THREAD) PYTHONPATH=$(abspath $(VENV)/trainers) JAX_PLATFORMS=cpu $(PY) $(PYTEST) \
		--dist loadfile -m trainers tests/trainers $(ARGS)
	$(ONE_THREAD) PYTHONPATH=. $(TITAN)/bin/python -m pytest -m torchtitan tests/trainers/test_torchtitan.py
	PYTHONPATH=$(abspath $(NEWEST)/maxtext) JAX_PLATFORMS=cpu $(NEWEST)/bin/python -m pytest \
		-m maxtext tests/trainers/test_maxtext.py

test-tpu: tpu-compiler ## compile the JAX step with the real TPU compiler; needs no TPU
	JAX_PLATFORMS=cpu $(PY) -m pytest -m tpu_compiler tests/jax_twin $(ARGS)

test-gpu: gpu-environment ## check and time both twins on a GPU, with the torch that PYTHON has
	TRITON_INTERPRET=0 XLA_PYTHON_CLIENT_PREALLOCATE=false $(GPU)/bin/python -m pytest -m gpu -rfEs \
		$(wildcard tests/*_twin/test_gpu.py tests/torch_twin/test_triton*.py) \
		tests/torch_twin/test_nccl.py tests/torch_twin/test_schedules.py
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(GPU)/bin/muon-parity --torch-device cuda
	$(GPU)/bin/python -m benchmarks.step --real-gradients --shapes gpt2 moe llama3-1b llama3-8b $(ARGS)

tune: ## sweep the kernels' tiles on a GPU, with the torch that PYTHON has
	TRITON_INTERPRET=0 $(PYTHON) -m benchmarks.tune

census: $(VENV)/.census $(filter $(ARGS:%=$(VENV)/.census-%),$(HALVES)) ## judge the routes of real models; for a half, ARGS=development or held_out
	$(ONE_THREAD) JAX_PLATFORMS=cpu $(PY) -m tests.census $(ARGS)

lint: install ## check style and types
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy

format: install ## fix the style
	$(PY) -m ruff check --fix-only
	$(PY) -m ruff format

docs: install ## rebuild docs/api.md from the docstrings
	$(PY) -m tools.api_reference

notebooks: install ## run the notebooks and store their outputs
	$(PY) -m tools.notebooks

bench: peers ## time one optimizer step against other implementations
	$(PY) -m benchmarks.step $(ARGS)

bench-jax-gpu: newest $(NEWEST)/.cuda ## count the JAX step as XLA compiles it for an H100; needs no GPU
	PYTHONPATH=$(NEWEST)/cuda TRITON_INTERPRET=0 JAX_PLATFORMS=cpu $(NEWEST)/bin/python -m benchmarks.jax_gpu

bench-variants: $(VENV)/.demo ## train the demo's model with each variant (about an hour)
	$(PY) -m benchmarks.variants $(ARGS)

bench-finetune: install ## fine-tune two pretrained models with Muon and AdamW (about an hour)
	$(PY) -m benchmarks.finetune $(ARGS)

kernel-build: ## build the torch twin for Hugging Face's `kernels`, in out/kernel
	$(PYTHON) -m tools.kernel_build out/kernel

install: $(VENV)/.dev ## build the development environment

peers: $(VENV)/.peers ## add the implementations that the benchmarks compare with

newest: $(NEWEST)/bin/python ## build or upgrade the environment with the newest JAX
	$< -m pip install --quiet --no-compile --upgrade --editable ".[jax]" \
		jax jaxlib optax chex equinox flax hypothesis orbax-checkpoint pytest pytest-xdist
	$< -c "import importlib.util as u; assert not u.find_spec('torch'), 'torch is in $(NEWEST)'"

oldest: $(OLDEST)/.done ## build the environment with the oldest torch

torchtitan: $(TITAN)/.done ## build the environment for torchtitan, which needs a newer torch

tpu-compiler: $(VENV)/.tpu-compiler ## add the TPU compiler, which runs without a TPU (700 MB)

# Set-up. A stamp file in the environment records each finished step.

$(PY):
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit( \
		'$(PYTHON) is older than 3.11. Name a newer one: make PYTHON=python3.12 ...')"
	$(PYTHON) -m venv $(VENV)

FRAMEWORKS := $(VENV)/.frameworks-$(or $(JAX_EXTRA),cpu)

$(FRAMEWORKS): pyproject.toml constraints.txt | $(PY)
	@echo "Installing JAX and PyTorch into $(VENV). This takes a few minutes, once."
	$(INSTALL) $(if $(TORCH_INDEX),--index-url "$(TORCH_INDEX)") torch
	$(INSTALL) --editable ".[jax,torch]" $(if $(JAX_EXTRA),"jax[$(JAX_EXTRA)]")
	@touch $@

$(VENV)/.demo: $(FRAMEWORKS)
	$(INSTALL) flax matplotlib
	$(if $(filter cuda%,$(JAX_EXTRA)),$(INSTALL) "jax-triton>=0.4.1; python_version >= '3.12'")
	@touch $@

$(VENV)/.dev: $(FRAMEWORKS)
	$(INSTALL) --editable ".[dev]"
	@touch $@

$(VENV)/.peers: $(VENV)/.dev Makefile
	$(INSTALL) --no-deps $(PEERS)
	@touch $@

# Kept out of site-packages, where Transformers would start to use it.
$(VENV)/.kernels: $(VENV)/.dev
	$(INSTALL) --no-deps --upgrade --target $(VENV)/kernels kernels==0.19.3 tomlkit
	@touch $@

# Kept out of site-packages for the same reason.
$(VENV)/.census: $(VENV)/.dev Makefile
	$(INSTALL) --no-deps --upgrade --target $(VENV)/census $(CENSUS)
	@touch $@

$(HALVES): $(VENV)/.census-%: tests/census/%/requirements.txt | $(VENV)/.census
	rm -rf $(VENV)/census-$*
	$(INSTALL) --no-deps --target $(VENV)/census-$* --requirement $<
	@touch $@

$(VENV)/.trainers: $(VENV)/.census $(TRAINERS)/main.txt
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(INSTALL) --no-deps --upgrade --target $(VENV)/trainers \
		--requirement $(TRAINERS)/main.txt
	@touch $@

$(NEWEST)/.maxtext: $(TRAINERS)/maxtext.txt | newest
	$(NEWEST)/bin/python -m pip install --quiet --no-compile --no-deps --upgrade \
		--target $(NEWEST)/maxtext --requirement $<
	@touch $@

$(TITAN)/.done: $(TRAINERS)/torchtitan.txt
	$(PYTHON) -m venv $(TITAN)
	$(TITAN)/bin/python -m pip install --quiet --no-compile --no-cache-dir \
		torch==2.14.1 einops numpy pytest safetensors tyro
	$(TITAN)/bin/python -m pip install --quiet --no-compile --no-deps --requirement $<
	@touch $@

$(NEWEST)/.cuda: Makefile | $(NEWEST)/bin/python
	$(NEWEST)/bin/python -m pip install --quiet --no-compile --no-deps --upgrade \
		--target $(NEWEST)/cuda $(CUDA_LOWERING)
	@touch $@

$(OLDEST)/.done: Makefile
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --no-compile --no-cache-dir \
		$(FLOORS) hydra-core hypothesis muon-optimizer==0.1.0 peft pytest pytest-xdist safetensors
	@touch $@

# This environment sees the packages of PYTHON's, and adds what is missing without changing that.
gpu-environment:
	@$(PYTHON) -c "import torch, sys; torch.version.cuda or sys.exit(1)" || { echo \
		"$(PYTHON) has no torch for CUDA. Name one that has: make test-gpu PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv --clear $(GPU)
	$(PYTHON) -c "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep='\n')" \
		> "$$($(GPU)/bin/python -c 'import site; print(site.getsitepackages()[0])')/outer.pth"
	$(GPU)/bin/python -m pip install --quiet --editable ".[jax,torch]" matplotlib pytest \
		"jax[cuda$$($(PYTHON) -c 'import torch; print(torch.version.cuda.split(".")[0])')]" \
		$$($(PYTHON) -m pip list --format freeze | grep -E '^(torch|triton)==')
	$(GPU)/bin/python -m pip install --quiet --no-deps $(PEERS)
	if $(PYTHON) -c "import sys, triton; sys.exit(sys.version_info < (3, 12) \
		or [*map(int, triton.__version__.split('.')[:2])] < [3, 7])"; \
		then $(GPU)/bin/python -m pip install --quiet --no-deps "jax-triton>=0.4.1"; fi

# The release that jax[tpu] pins, kept out of site-packages so that JAX loads it only when told to.
$(VENV)/.tpu-compiler: $(VENV)/.dev
	$(INSTALL) --no-deps --upgrade --target $(VENV)/tpu-compiler "$$($(PY) -c \
		"from importlib.metadata import requires; \
		print(next(r.split(';')[0] for r in requires('jax') if r.startswith('libtpu')))")"
	@touch $@

# The newest JAX needs Python 3.12 or later: take the first found on PATH or under pyenv.
$(NEWEST)/bin/python:
	@for python in $(PYTHON) python3.13 python3.14 python3.12 \
		$$(ls -dr "$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/3.*/bin/python 2>/dev/null); do \
		"$$python" -c "import sys; sys.exit(sys.version_info < (3, 12))" 2>/dev/null \
			&& exec "$$python" -m venv $(NEWEST); \
	done; \
	echo "Found no Python 3.12 or later. Name one: make test-newest PYTHON=..." >&2; exit 1
