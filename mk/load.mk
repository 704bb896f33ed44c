# The load tests at full length, with default settings. See docs/internals/load.md.

DURATION ?= 120
FAMILIES ?= dual
MODES ?= overlay vnet
DATAPLANE ?= weft
LOAD_JOBS ?= 1

$(BUILD)/weft-traffic: $(call objects,$(call sources,test/load)) $(LIB_ARCHIVE)
	$(CC) $(CFLAGS) $(HARDEN_LDFLAGS) $(LDFLAGS) $^ -o $@

test-netns: $(BUILD)/weft-traffic

.PHONY: test-load
test-load: all $(BUILD)/weft-traffic
	@tools/preflight
	@tools/setup lab test $(if $(filter weft,$(DATAPLANE)),,kubernetes kube-proxy)
	$(LAB_ENV) WEFT_NO_BUILD=1 WEFT_LOAD_SECONDS=$(DURATION) WEFT_LOAD_FAMILIES='$(FAMILIES)' \
		WEFT_LOAD_MODES='$(MODES)' WEFT_LOAD_DATAPLANE=$(DATAPLANE) \
		$(PYTHON) -m pytest --numprocesses=$(LOAD_JOBS) --verbose -rP --tb=short \
		-k '$(CASES)' test/netns/reliability/test_load.py
