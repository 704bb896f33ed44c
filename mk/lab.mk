# The demo, the whole test suite and the benchmarks. Each installs what it needs, and so builds
# through a second make, which sees the new compilers. See docs/internals/lab.md.

PYTHON ?= /usr/bin/python3
CORES := $(shell nproc)
LAB_ENV := WEFT_BUILD=$(BUILD) PYTHONPATH=tools
PYTEST = $(LAB_ENV) $(PYTHON) -m pytest --numprocesses=$(TEST_JOBS) \
	--dist=loadfile --durations=10 $(PYTEST_ARGS)
TEST_JOBS ?= $(if $(filter 1 2 3,$(CORES)),$(CORES),4)
TEST_GROUPS := build lab kubernetes kube-proxy kubelet test
parallel_make = $(MAKE) --no-print-directory --silent $(if $(findstring -j,$(MAKEFLAGS)),,-j$(CORES))

$(BUILD)/weft-load: $(call objects,tools/bench/load.c) $(LIB_ARCHIVE)
	$(CC) $(CFLAGS) $(HARDEN_LDFLAGS) $(LDFLAGS) $^ -o $@

$(BUILD)/obj/tools/bench/flood.o: $(BUILD)/gen/flood.skel.h
$(BUILD)/weft-flood: $(call objects,tools/bench/flood.c) $(LIB_ARCHIVE)
	$(CC) $(CFLAGS) $(HARDEN_LDFLAGS) $(LDFLAGS) $^ -lbpf -o $@

.PHONY: demo test test-netns test-slow bench
demo:
	@$(LAB_ENV) tools/demo

test:
	@tools/preflight
	@tools/setup $(TEST_GROUPS)
	@echo building
	@+$(parallel_make) all $(BUILD)/weft-load $(BUILD)/weft-flood $(UNIT_TESTS) $(BPF_TESTS)
	@$(MAKE) --no-print-directory test-unit test-bpf test-netns

test-netns: all image lab-images
	$(PYTEST) -m 'not slow'

test-slow:
	@tools/preflight
	@tools/setup $(TEST_GROUPS) deploy
	@+$(parallel_make) all $(BUILD)/weft-load $(BUILD)/weft-flood
	$(PYTEST) -m slow

bench:
	@tools/preflight
	@tools/setup build lab kubernetes kube-proxy
	@+$(parallel_make) all $(BUILD)/weft-load $(BUILD)/weft-flood
	@$(LAB_ENV) $(PYTHON) -m bench $(BENCH)
