# Every target first installs what it needs: Debian packages, then Python packages in .venv/.

MODEL ?= examples/small_network.onnx
PREFIX ?= dist/runtime
PARSERS ?= $(notdir $(wildcard tests/fuzz/corpus/*))
SECONDS ?= 60
JOBS ?= 2
PYTHON ?= python3
LLVM := 22

BUILD_PACKAGES := ca-certificates ccache cmake g++ libfmt-dev libgmock-dev libgtest-dev \
  libprotozero-dev libxxhash-dev libzstd-dev llvm-$(LLVM)-dev mold ninja-build nlohmann-json3-dev \
  python3-dev python3-venv zlib1g-dev
TEST_PACKAGES := chromium fonts-dejavu-core g++-aarch64-linux-gnu ocl-icd-libopencl1 oclgrind \
  pocl-opencl-icd qemu-user
LINT_PACKAGES := clang-format-$(LLVM) clang-tidy-$(LLVM)

BIN := .venv/bin
# The GPU kit is for this Python, and is rehearsed with the oldest PyTorch that Sessile supports.
KIT_PYTHON := 3.12
KIT_TORCH := 2.11
KIT := build/gpu-kit
CXX_FILES = $(shell find src include python/bindings tests cmake -name '*.h' -o -name '*.cpp')
EXAMPLE_FILES = $(shell find examples -name '*.h' -o -name '*.c' -o -name '*.cpp')

# ccache shares objects between the development build and the wheel only if both name one compiler.
ifeq ($(origin CXX),default)
  CXX := c++
endif
export CXX
# It also compares locales, and Python would change a missing one for the wheel alone.
export PYTHONCOERCECLOCALE := 0

.NOTPARALLEL:
.PHONY: run test build check lint format sanitize races fuzz runtime wheel benchmark gpu-kit gpu-rehearsal clean configure packages linters

run: build
	$(BIN)/sessile run "$(MODEL)" $(ARGS)

test: lint check

build: configure
	cmake --build --preset develop --target _native

check: configure .venv/test.installed
	@scripts/install-packages $(TEST_PACKAGES)
	cmake --build --preset develop
	seq 0 $$(($(JOBS) - 1)) | \
	  LD_LIBRARY_PATH="$$(echo .venv/lib/*/site-packages/nvidia/cu13/lib)$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}" \
	  xargs -P $(JOBS) -I SHARD_NUMBER env GTEST_TOTAL_SHARDS=$(JOBS) GTEST_SHARD_INDEX=SHARD_NUMBER \
	  build/develop/sessile_tests --gtest_brief=1
	$(MAKE) runtime wheel
	$(BIN)/pytest -n $(JOBS) --dist loadfile --runtime="$(PREFIX)" --wheel="$$(echo dist/sessile-*.whl)"

lint: linters configure
	clang-format-$(LLVM) --dry-run --Werror $(CXX_FILES) $(EXAMPLE_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	run-clang-tidy-$(LLVM) -quiet -j $$(nproc) -p build/develop $(filter %.cpp,$(CXX_FILES))

format: linters
	clang-format-$(LLVM) -i $(CXX_FILES) $(EXAMPLE_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

# ThreadSanitizer does not support starting threads in a forked child.
races: export GTEST_FILTER = -*AForkedChild*
sanitize races: packages
	cmake --preset $@
	cmake --build --preset $@
	build/$@/sessile_tests --gtest_brief=1

fuzz: packages
	@scripts/install-packages clang-$(LLVM) libclang-rt-$(LLVM)-dev
	cmake --preset fuzz
	cmake --build --preset fuzz
	for parser in $(PARSERS); do \
	  mkdir -p build/fuzz/corpus/$$parser && SESSILE_PARSER=$$parser build/fuzz/sessile_fuzzer \
	    -max_total_time=$(SECONDS) -timeout=10 -artifact_prefix=build/fuzz/$$parser- \
	    build/fuzz/corpus/$$parser tests/fuzz/corpus/$$parser || exit; \
	done

runtime:
	@scripts/install-packages cmake g++ libfmt-dev libxxhash-dev ninja-build
	cmake -S . -B build/runtime -G Ninja -DCMAKE_BUILD_TYPE=Release -DSESSILE_COMPILER=OFF \
	  -DSESSILE_WARNINGS_AS_ERRORS=ON --log-level=WARNING
	cmake --build build/runtime
	cmake --install build/runtime --strip --prefix "$(PREFIX)"

wheel: .venv/build.installed
	rm -f dist/sessile-*.whl
	$(BIN)/pip wheel --no-build-isolation --no-deps --wheel-dir dist \
	  --config-settings cmake.define.SESSILE_WARNINGS_AS_ERRORS=ON .

# The wheel is what users run. The development build's shared LLVM takes more memory.
benchmark: wheel .venv/benchmark.installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/installed dist/sessile-*.whl
	PYTHONPATH=build/installed $(BIN)/python benchmarks/run.py $(ARGS)

gpu-kit: build .venv/test.installed $(KIT)/builder/bin/pip
	cmake --build --preset develop --target sessile_gpu_cases
	rm -rf $(KIT)/wheels
	$(KIT)/builder/bin/pip install --quiet --group build
	$(KIT)/builder/bin/pip wheel --quiet --no-build-isolation --wheel-dir $(KIT)/wheels \
	  --config-settings cmake.define.SESSILE_WARNINGS_AS_ERRORS=ON .
	PYTHONPATH=benchmarks:tests/python $(BIN)/python -m gpu_kit.pack dist/gpu-kit \
	  --generator build/develop/sessile_gpu_cases --wheels $(KIT)/wheels --python $(KIT_PYTHON)

gpu-rehearsal: gpu-kit $(KIT)/rehearsal/bin/pip
	@scripts/install-packages ocl-icd-libopencl1 pocl-opencl-icd
	$(KIT)/rehearsal/bin/pip install --quiet 'torch~=$(KIT_TORCH).0'
	$(KIT)/rehearsal/bin/python dist/gpu-kit/run --device cpu --output $(KIT)/results $(ARGS)

$(KIT)/%/bin/pip:
	"$$(scripts/find-python $(KIT_PYTHON) "$(CURDIR)/$(KIT)/python")" -m venv $(KIT)/$*
	$@ install --quiet 'pip>=25.1'

clean:
	rm -rf build dist .venv python/sessile/_native.*.so

configure: .venv/build.installed
	cmake --preset develop --log-level=WARNING -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"

packages:
	@scripts/install-packages $(BUILD_PACKAGES)

linters: .venv/lint.installed
	@scripts/install-packages $(LINT_PACKAGES)

$(BIN)/pip: | packages
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'

$(BIN)/sessile: pyproject.toml scripts/link-checkout | $(BIN)/pip
	$(BIN)/python scripts/link-checkout

.venv/%.installed: pyproject.toml | $(BIN)/sessile
	$(BIN)/pip install --quiet --group $*
	@touch $@
