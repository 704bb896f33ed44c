# A long run of the differential test against kube-proxy. See docs/reference/kube-proxy.md.

SEED ?= 1
SCENARIOS ?= 800
MODES ?= overlay vnet

.PHONY: test-compare
test-compare: all $(BUILD)/weft-traffic
	@tools/preflight
	@tools/setup lab kubernetes kube-proxy test
	$(LAB_ENV) WEFT_NO_BUILD=1 WEFT_SEED=$(SEED) WEFT_SCENARIOS=$(SCENARIOS) WEFT_MODES='$(MODES)' \
		WEFT_ONLY='$(ONLY)' $(PYTHON) -m pytest --quiet -rP --show-capture=stdout \
		test/netns/compare/test_compare.py
