# Run this after changing a config key or a command: a test holds the docs to them.

.PHONY: docs
docs: $(BUILD)/weftd $(BUILD)/weft
	tools/reference.py
