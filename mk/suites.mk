# The suites that take too long for `make test`. Fuzzing is in mk/fuzz.mk.

SUITES ?= test-slow test-vnet test-load test-compare soak test-kernels test-upstream fuzz
MODES ?= overlay vnet encryption
SEED ?= 1

# Runs every suite, even after one has failed, and ends with a summary.
.PHONY: test-all
test-all:
	@status=0; summary=; \
	for suite in $(SUITES); do \
		echo "==== $$suite"; start=$$(date +%s); result=passed; \
		$(MAKE) --no-print-directory $$suite || { result=FAILED; status=1; }; \
		summary="$$summary $$suite $$result $$(($$(date +%s) - start))"; \
	done; \
	echo "==== summary"; printf '%-14s %s in %s s\n' $$summary; exit $$status

# The lab tests that are marked slow.

.PHONY: test-slow
test-slow:
	@tools/preflight
	@tools/setup $(TEST_GROUPS) deploy
	@+$(parallel_make) all $(addprefix $(BUILD)/weft-,load flood wire)
	$(PYTEST) -m slow

# The Service, policy, flow and load suites once more, with pods that have VNet addresses.
# The Service table has a column for each mode already.

VNET_SUITES := $(filter-out %/test_table.py,$(wildcard $(patsubst %,test/netns/%/test_*.py,service policy flow)))
VNET_SUITES += test/netns/reliability/test_load.py test/netns/node/test_links.py

.PHONY: test-vnet
test-vnet:
	@tools/preflight
	@tools/setup $(TEST_GROUPS)
	@+$(parallel_make) all $(BUILD)/weft-load $(BUILD)/weft-traffic
	WEFT_IPAM=vnet $(PYTEST) -m 'not slow' $(VNET_SUITES)

# The load tests at full length, with default settings. See docs/internals/load.md.

DURATION ?= 120
FAMILIES ?= dual
DATAPLANE ?= weft
LOAD_JOBS ?= 1

.PHONY: test-load
test-load: all $(BUILD)/weft-traffic
	@tools/preflight
	@tools/setup lab test $(if $(filter weft,$(DATAPLANE)),,kubernetes kube-proxy)
	$(LAB_ENV) WEFT_NO_BUILD=1 WEFT_LOAD_SECONDS=$(DURATION) WEFT_LOAD_FAMILIES='$(FAMILIES)' \
		WEFT_LOAD_MODES='$(MODES)' WEFT_LOAD_DATAPLANE=$(DATAPLANE) \
		$(PYTHON) -m pytest --numprocesses=$(LOAD_JOBS) --verbose -rP --tb=short \
		-k '$(CASES)' test/netns/reliability/test_load.py

# A long run of the differential test against kube-proxy. See docs/reference/kube-proxy.md.

SCENARIOS ?= 800

.PHONY: test-compare
test-compare: all $(BUILD)/weft-traffic
	@tools/preflight
	@tools/setup lab kubernetes kube-proxy test
	$(LAB_ENV) WEFT_NO_BUILD=1 WEFT_SEED=$(SEED) WEFT_SCENARIOS=$(SCENARIOS) WEFT_MODES='$(MODES)' \
		WEFT_ONLY='$(ONLY)' $(PYTHON) -m pytest --quiet -rP --show-capture=stdout \
		test/netns/compare/test_compare.py

# A long run of the chaos test. See docs/internals/testing.md.

FAULTS ?= 200
RELAY ?= 1

.PHONY: soak
soak: all wireguard-stand-in
	@tools/preflight
	@tools/setup lab kubernetes test wireguard
	$(LAB_ENV) WEFT_NO_BUILD=1 WEFT_FAULTS=$(FAULTS) WEFT_RELAY=$(RELAY) WEFT_SEED=$(SEED) \
		$(PYTHON) -m pytest --capture=no --quiet test/netns/reliability/test_chaos.py

# The dataplane on other kernels, under QEMU. See docs/internals/kernels.md.

KERNELS ?= 6.1 6.12
KERNEL_SCENARIOS ?= overlay vnet
KERNEL_TESTS ?= $(patsubst %.c,$(BUILD)/%,$(wildcard test/bpf/test_*.c))
run_kernels = BUILD=$(BUILD) test/kernels/run --arch $(ARCHITECTURE) $(addprefix --kernel ,$(KERNELS))

$(BUILD)/flood: $(call objects,test/kernels/flood.c)
	$(CC) $(CFLAGS) $(HARDEN_LDFLAGS) $^ -o $@

.PHONY: test-kernels test-kernels-bpf
test-kernels: all $(BUILD)/flood $(KERNEL_TESTS)
	$(run_kernels) $(addprefix --scenario ,$(KERNEL_SCENARIOS)) $(KERNEL_TESTS)
test-kernels-bpf: $(KERNEL_TESTS)
	$(run_kernels) $(KERNEL_TESTS)

# The same for the architecture that this machine is not. ASan is too slow under that emulation.
.PHONY: test-kernels-amd64 test-kernels-arm64
test-kernels-amd64 test-kernels-arm64: test-kernels-%: $(BUILD)/%/sysroot
	tools/setup build cross
	$(MAKE) test-kernels $(cross_settings) \
		SANITIZE='-O1 -fsanitize=undefined -fno-sanitize-recover=all -static-libubsan'

# Other projects' suites, on the lab. UPSTREAM_FLAGS="-test.run Cyclonus" runs one.

UPSTREAM_SOURCES := $(wildcard test/upstream/go.* test/upstream/*.go test/upstream/*/*.go)
upstream_go = cd test/upstream && CGO_ENABLED=0 go

$(BUILD)/upstream/suites: $(UPSTREAM_SOURCES)
	$(upstream_go) test -c -o $(abspath $@) .

$(BUILD)/upstream/agnhost: $(UPSTREAM_SOURCES)
	$(upstream_go) build -ldflags=-s -o $(abspath $@) ./agnhost
	ln -sf agnhost $(@D)/worker

$(BUILD)/images/agnhost.tar: $(BUILD)/upstream/agnhost $(IMAGE_TOOLS)
	tools/setup kubelet upstream
	tools/image/lab-image $@ '/agnhost pause' $< $(<D)/worker /bin/bash /usr/bin/curl \
		/usr/bin/dig /usr/bin/getent /bin/nc \
		"$$($(upstream_go) list -f '{{.Dir}}' k8s.io/kubernetes/test/images/agnhost/porter)"/localhost.*

$(BUILD)/upstream/libcni: $(UPSTREAM_SOURCES)
	$(upstream_go) test -c -o $(abspath $@) ./libcni

# Without optimisation, Kubernetes compiles in far less time.
$(BUILD)/upstream/e2e: $(wildcard test/upstream/e2e/*)
	cd test/upstream/e2e && CGO_ENABLED=0 go test -c -vet=off -gcflags='all=-N -l' -ldflags='-s -w' \
		-o $(abspath $@) .

.PHONY: test-upstream
test-upstream: $(addprefix $(BUILD)/upstream/,suites libcni e2e) $(BUILD)/images/agnhost.tar
	WEFT_BUILD=$(BUILD) test/upstream/run $(UPSTREAM_FLAGS)

# How long a new pod or label takes to be in force on another node. Needs root.

.PHONY: policy-delay
policy-delay: all
	PYTHONPATH=tools:test/netns/support $(PYTHON) test/netns/policy/delay.py
