# A long run of the chaos test. See docs/reference/reliability.md.

FAULTS ?= 200
SEED ?= 1

.PHONY: soak
soak: all
	@tools/preflight
	@tools/setup lab kubernetes test
	$(LAB_ENV) WEFT_NO_BUILD=1 WEFT_FAULTS=$(FAULTS) WEFT_SEED=$(SEED) \
		$(PYTHON) -m pytest --capture=no --quiet test/netns/reliability/test_chaos.py
