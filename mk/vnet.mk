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
