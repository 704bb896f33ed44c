# The demo, the whole test suite and the benchmarks. Each installs what it needs, and so builds
# through a second make, which sees the new compilers. See docs/internals/lab.md.

PYTHON ?= /usr/bin/python3
CORES := $(shell nproc)
LAB_ENV := WEFT_BUILD=$(BUILD) PYTHONPATH=tools
PYTEST = $(LAB_ENV) $(PYTHON) -m pytest --numprocesses=$(TEST_JOBS) \
	--dist=loadfile --durations=10 $(PYTEST_ARGS)
# Tests wait for about half of their time, so there is one more job than cores.
TEST_JOBS ?= $(if $(filter 1,$(CORES)),2,$(if $(filter 2,$(CORES)),3,4))
TEST_GROUPS := build lab kubernetes kube-proxy kubelet test wireguard http
NETNS_NEEDS := all sanitized $(addprefix $(BUILD)/weft-,load lookups flood traffic) image lab-images \
	previous-release wireguard-stand-in
parallel_make = $(MAKE) --no-print-directory --silent $(if $(findstring -j,$(MAKEFLAGS)),,-j$(CORES))

$(BUILD)/weft-lookups: $(call objects,tools/bench/lookups.c) $(LIB_ARCHIVE)
	$(CC) $(CFLAGS) $(HARDEN_LDFLAGS) $(LDFLAGS) $^ -o $@

$(BUILD)/weft-watchers: $(call objects,tools/bench/watchers.c) $(LIB_ARCHIVE)
	$(CC) $(CFLAGS) $(HARDEN_LDFLAGS) $(LDFLAGS) $^ $(LIBS) -o $@

$(BUILD)/weft-traffic: $(call objects,$(call sources,test/load)) $(LIB_ARCHIVE)
	$(CC) $(CFLAGS) $(HARDEN_LDFLAGS) $(LDFLAGS) $^ -o $@

$(BUILD)/obj/tools/bench/flood.o: $(BUILD)/gen/flood.skel.h
$(BUILD)/obj/tools/bench/wire.o: $(BUILD)/gen/wire.skel.h
$(addprefix $(BUILD)/weft-,load flood wire): $(BUILD)/weft-%: $(call objects,tools/bench/%.c) \
	$(LIB_ARCHIVE)
	$(CC) $(CFLAGS) $(HARDEN_LDFLAGS) $(LDFLAGS) $^ -lbpf -o $@

.PHONY: wireguard-stand-in
wireguard-stand-in: $(BUILD)/wireguard-stand-in.so
$(BUILD)/wireguard-stand-in.so: tools/weftlab/wireguard_stand_in.c
	$(CC) $(BASE_CFLAGS) $(CFLAGS) -fPIC -shared $< -lmnl -lcrypto -o $@

.PHONY: demo test test-netns bench
demo:
	@$(LAB_ENV) tools/demo

test:
	@tools/preflight
	@tools/setup $(TEST_GROUPS)
	@echo building
	@+$(parallel_make) $(NETNS_NEEDS) $(UNIT_TESTS) $(BPF_TESTS)
	@+$(parallel_make) --output-sync=target test-unit test-bpf
	@$(MAKE) --no-print-directory test-netns

test-netns: $(NETNS_NEEDS)
	$(PYTEST) -m 'not slow'

bench:
	@tools/preflight
	@tools/setup build lab kubernetes kube-proxy coredns http browser
	@+$(parallel_make) all $(addprefix $(BUILD)/weft-,watchers load lookups flood wire)
	@$(LAB_ENV) $(PYTHON) -m bench $(BENCH)

# The previous release, built from git history, which the upgrade tests start from. Its sources are
# unpacked under the commit's name, and $(PREVIOUS_RELEASE) is a link to its build folder.

PREVIOUS_COMMIT := 46dae9e75ce4eec52ddddd9dd35d386a000a1491
PREVIOUS_SOURCES := $(BUILD)/releases/$(PREVIOUS_COMMIT)
PREVIOUS_RELEASE := $(BUILD)/previous-release

$(PREVIOUS_SOURCES)/Makefile:
	@git cat-file -e '$(PREVIOUS_COMMIT)^{commit}' 2>/dev/null || { \
		echo "The upgrade tests build commit $(PREVIOUS_COMMIT), which is not here." >&2; \
		echo "Run them in a clone with its history: git fetch --unshallow" >&2; exit 1; }
	@rm -rf $(@D) $(@D).tmp && mkdir -p $(@D).tmp
	git archive $(PREVIOUS_COMMIT) | tar -x -C $(@D).tmp
	@mv $(@D).tmp $(@D)

.PHONY: previous-release previous-image
previous-release: $(PREVIOUS_SOURCES)/Makefile
	@$(MAKE) --no-print-directory -C $(PREVIOUS_SOURCES) BUILD=build all
	@ln -sfn releases/$(PREVIOUS_COMMIT)/build $(PREVIOUS_RELEASE)

previous-image: previous-release
	@$(MAKE) --no-print-directory -C $(PREVIOUS_SOURCES) BUILD=build image
