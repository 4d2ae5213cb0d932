# Debian's pyverbs lives in the system's site-packages, so the venv is made from the system's Python.
PYTHON ?= /usr/bin/python3
VENV := .venv
BIN := $(VENV)/bin
C_FILES := $(shell find c_ext tests examples -name '*.[ch]' 2>/dev/null)
BUILD_INPUTS := $(shell find c_ext -type f) CMakeLists.txt pyproject.toml
CROSS_CC := aarch64-linux-gnu-gcc -std=gnu11 -D_GNU_SOURCE -O2 -Wall -Wextra -Werror -shared -fPIC -pthread \
	-Wl,--no-undefined -Ic_ext/engine/include -idirafter /usr/include

# No NDEBUG, so the engine's assertions are on.
ASAN_CFLAGS := -O1 -g -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all
TSAN_CFLAGS := -O1 -g -fsanitize=thread -Wno-tsan
ASAN_TESTS := tests/api tests/fabric tests/faults tests/fuzz tests/inprocess tests/transport \
	tests/live/test_programs.py tests/live/test_stress.py tests/live/test_placement.py tests/live/test_regions.py \
	tests/live/test_intrusion.py
# ASan disables mlockall, needs large stacks, reports the freed block, and cannot share a process with these tools.
ASAN_EXCLUDED := mlockall or a_small_stack or stayed_in_the_heap or exit_under_valgrind or holds_under_thread_sanitizer

BUILD_PACKAGES := gcc libc6-dev python3-dev python3-venv libibverbs-dev
TEST_PACKAGES := $(BUILD_PACKAGES) librdmacm-dev libibumad-dev libnl-route-3-dev python3-pyverbs \
	ibverbs-utils perftest rdmacm-utils qperf libfabric-bin ucx-utils infiniband-diags ibsim-utils \
	tshark graphviz chromium chromium-driver cmake gdb valgrind iproute2 libcap2-bin
.PHONY: demo test test-one-core stress fuzz sanitize conda corpus bench lint format build cross docs images clean

demo: build
	$(BIN)/hca-emu repro ehca-port-race

test: build $(VENV)/.test $(BIN)/opensm
	@scripts/need-packages $(TEST_PACKAGES)
	$(BIN)/pytest -n 2 $(ARGS)

# Processes that share a core meet at other points than those that have one each.
test-one-core: build $(VENV)/.test $(BIN)/opensm
	@scripts/need-packages $(TEST_PACKAGES)
	$(BIN)/pytest -n 2 --one-core $(or $(ARGS),tests/live)

stress: build $(VENV)/.test
	@scripts/need-packages $(TEST_PACKAGES)
	$(BIN)/pytest tests/live/test_stress.py --long --timeout 0 -s -v $(ARGS)

fuzz: build $(VENV)/.test
	$(BIN)/pytest tests/fuzz --long --timeout 0 -n 2 $(ARGS)

# Python frees little when it exits, so leaks are left to the stress runs. ASan must find the C++ runtime,
# which greenlet uses, when it starts.
sanitize: build $(VENV)/.test build/asan/.build build/tsan/.build
	@scripts/need-packages $(TEST_PACKAGES)
	$(BIN)/pytest tests/live/test_stress.py -k thread_sanitizer --tsan-shim $(abspath build/tsan/libhca_verbs.so)
	LD_PRELOAD=$$($(CC) -print-file-name=libasan.so):libstdc++.so.6 ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		build/asan/bin/python -P -m pytest -n 2 --capture=sys -k 'not ($(ASAN_EXCLUDED))' $(or $(ARGS),$(ASAN_TESTS))

conda:
	@scripts/need-packages $(BUILD_PACKAGES) rdmacm-utils
	scripts/check-conda

corpus: build $(VENV)/.test
	@scripts/need-packages $(TEST_PACKAGES)
	cd tests && ../$(BIN)/python -m corpus $(ARGS)

bench: build $(VENV)/.bench $(BIN)/opensm
	@scripts/need-packages $(TEST_PACKAGES)
	$(BIN)/python tests/bench/run.py $(ARGS)

lint: build $(VENV)/.lint $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(C_FILES)

build: $(VENV)/.build

# The engine and the shim, for 64-bit Arm. The verbs headers are the same on every architecture.
cross:
	@scripts/need-packages libibverbs-dev $(if $(filter aarch64,$(shell uname -m)),gcc,gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
	mkdir -p build/aarch64
	$(CROSS_CC) -o build/aarch64/libhca_engine.so -Ic_ext/engine c_ext/engine/*/*.c
	$(CROSS_CC) -o build/aarch64/libhca_verbs.so -Ic_ext/shim $$(find c_ext/shim -name '*.c') -Lbuild/aarch64 -lhca_engine \
		-Wl,--version-script=c_ext/shim/versions.map

# The source directory is the checkout, so that the README is the front page and links to examples/ resolve.
docs: build $(VENV)/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir build/doctrees . build/docs

images: build $(VENV)/.test
	$(BIN)/hca-emu states rc --format svg > docs/images/rc-states.svg
	@scripts/need-packages chromium chromium-driver pngquant
	$(BIN)/hca-emu repro ehca-port-race --timeline build/timeline.html > /dev/null
	$(BIN)/python tests/browser.py build/timeline.html build/timeline.png
	pngquant --force --nofs --strip --output docs/images/timeline.png 48 build/timeline.png

clean:
	rm -rf $(VENV) build dist

# The build tools stay in the venv so that a rebuild compiles only what changed.
$(VENV)/.tools:
	@scripts/need-packages $(BUILD_PACKAGES)
	$(PYTHON) -m venv --system-site-packages $(VENV)
	$(BIN)/pip install --quiet 'scikit-build-core>=0.10' 'cffi>=1.17' 'cmake>=3.26' ninja
	@touch $@

$(VENV)/.build: $(VENV)/.tools $(BUILD_INPUTS)
	PATH="$(abspath $(BIN)):$$PATH" SKBUILD_BUILD_DIR=build $(BIN)/pip install --quiet --no-build-isolation --editable .
	@touch $@

# Only the program: installing its package would start a subnet manager on any real card in this machine.
$(BIN)/opensm: | $(VENV)/.tools
	@scripts/need-packages libopensm9 libosmcomp5 libosmvendor5 libwrap0
	cd $(VENV) && apt-get download -qq opensm && dpkg-deb --extract opensm_*.deb opensm && rm opensm_*.deb
	ln -sf ../opensm/usr/sbin/opensm $@

# A second venv, which has its own build of the package and borrows everything else from the first.
build/asan/.build: $(VENV)/.tools $(BUILD_INPUTS)
	$(PYTHON) -m venv --system-site-packages --without-pip $(@D)
	realpath $(VENV)/lib/*/site-packages > "$$(echo $(@D)/lib/*/site-packages)/borrowed.pth"
	PATH="$(abspath $(BIN)):$$PATH" SKBUILD_BUILD_DIR=$(@D)/objects SKBUILD_CMAKE_BUILD_TYPE=None CFLAGS="$(ASAN_CFLAGS)" \
		$(@D)/bin/python -m pip install --quiet --no-build-isolation --no-deps --ignore-installed --editable .
	@touch $@

build/tsan/.build: $(VENV)/.tools $(BUILD_INPUTS)
	PATH="$(abspath $(BIN)):$$PATH" cmake -G Ninja -B $(@D) -DCMAKE_C_FLAGS="$(TSAN_CFLAGS)" --log-level=WARNING
	$(BIN)/cmake --build $(@D) --target hca_verbs
	@touch $@

$(VENV)/.test $(VENV)/.bench $(VENV)/.lint $(VENV)/.docs: $(VENV)/.%: $(VENV)/.tools pyproject.toml
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$*"], sep="\n")' \
		| $(BIN)/pip install --quiet --requirement /dev/stdin
	@touch $@
