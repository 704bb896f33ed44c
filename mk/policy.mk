# How long a new pod or label takes to be in force on another node. Needs root.

.PHONY: policy-delay
policy-delay: all
	PYTHONPATH=tools:test/netns/support $(PYTHON) test/netns/policy/delay.py
