# Installing, publishing and building for arm64. See docs/reference/chart.md.

PREFIX ?= /usr/local
DIST := $(BUILD)/weft-$(VERSION).tar.gz
installed = $(DESTDIR)$(PREFIX)

.PHONY: install dist push docs chart cross-arm64 compile
install: all
	install -D -t "$(installed)/bin" $(BUILD)/weft $(BUILD)/weftd $(BUILD)/weft-azure
	ln -sf weft "$(installed)/bin/kubectl-weft"
	install -D -t "$(installed)/lib/weft" $(BUILD)/weft-cni
	install -D -m 644 -t "$(installed)/lib/weft/$(PLUGIN_LIB_DIR)" $(PLUGIN_LIB_COPIES)
	$(BUILD)/weft manual >$(BUILD)/weft.1
	$(BUILD)/weft completion bash >$(BUILD)/weft.bash
	install -D -m 644 -t "$(installed)/share/man/man1" $(BUILD)/weft.1
	install -D -m 644 -t "$(installed)/share/man/man8" docs/man/weftd.8
	install -D -m 644 $(BUILD)/weft.bash "$(installed)/share/bash-completion/completions/weft"

dist:
	@mkdir -p $(BUILD)
	git archive --prefix=weft-$(VERSION)/ --output=$(DIST) HEAD

# IMAGES may name one archive for each architecture.
IMAGES ?= $(IMAGE)
push: $(IMAGES)
	$(if $(REGISTRY),,$(error give a registry: make push REGISTRY=HOST[/PATH]))
	tools/setup push
	tools/image/push.py $(PUSH_FLAGS) $(REGISTRY) $(IMAGES)

# Brings the docs' tables into step with the config keys and the commands. A test checks them.
docs: $(BUILD)/weftd $(BUILD)/weft
	tools/reference.py

# Brings the chart's schema into step with the agent's keys, and the kustomize base with the chart.
chart: $(BUILD)/weftd
	tools/image/chart_schema.py $< >$(BUILD)/values.schema.json
	cp $(BUILD)/values.schema.json conf/helm/weft/
	"$$(tools/setup path helm)" template weft conf/helm/weft --namespace kube-system --skip-tests \
		--set image.repository=weft >conf/kustomize/base/weft.yaml

compile: $(call objects,$(call sources,lib agent plugin controller tools/cli tools/node))

# Compiles without linking, which would need every library for arm64 too. Their headers are the
# same on both 64-bit architectures.
native_headers = -idirafter /usr/include/$(shell $(CC) -dumpmachine)
cross-arm64:
	tools/setup build cross
	$(MAKE) compile BUILD=$(BUILD)/arm64 CC=aarch64-linux-gnu-gcc \
		CPPFLAGS="$(native_headers)" CLANG="$(CLANG) $(native_headers)"
