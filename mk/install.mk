# Installing and publishing. See docs/reference/chart.md.

PREFIX ?= /usr/local
DIST := $(BUILD)/weft-$(VERSION).tar.gz
installed = $(DESTDIR)$(PREFIX)

.PHONY: install dist push docs chart compile
install: all
	install -D -t "$(installed)/bin" $(BUILD)/weft $(BUILD)/weftd $(BUILD)/weft-azure \
		$(BUILD)/weft-api-relay
	ln -sf weft "$(installed)/bin/kubectl-weft"
	install -D -t "$(installed)/lib/weft" $(BUILD)/weft-cni
	install -D -m 644 -t "$(installed)/lib/weft/$(PLUGIN_LIB_DIR)" $(PLUGIN_LIB_COPIES)
	$(BUILD)/weft manual >$(BUILD)/weft.1
	$(BUILD)/weft completion bash >$(BUILD)/weft.bash
	install -D -m 644 -t "$(installed)/share/man/man1" $(BUILD)/weft.1
	install -D -m 644 -t "$(installed)/share/man/man8" docs/man/weftd.8
	install -D -m 644 -t "$(installed)/share/doc/weft" $(BUILD)/gen/dagre-licences.txt
	install -D -m 644 $(BUILD)/weft.bash "$(installed)/share/bash-completion/completions/weft"

dist:
	@mkdir -p $(BUILD)
	git archive --prefix=weft-$(VERSION)/ --output=$(DIST) HEAD

# Publishes an image for each of ARCHITECTURES, or the archives that IMAGES names. ACR counts only
# on the command line, since a shell may have it set while REGISTRY is somewhere else.
ARCHITECTURES ?= amd64 arm64
native = $(filter $(ARCHITECTURE),$(ARCHITECTURES))
foreign = $(filter-out $(native),$(ARCHITECTURES))
archives = $(or $(IMAGES),$(if $(native),$(IMAGE)) $(foreign:%=$(BUILD)/%/images/weft.tar))
acr = $(if $(filter command line,$(origin ACR)),$(ACR))

# The build is a make of its own, since the makefiles look for the compiler as they are read.
push:
	$(if $(acr)$(REGISTRY),,$(error give a registry: make push ACR=NAME, or REGISTRY=HOST[/PATH]))
	tools/setup push $(if $(IMAGES),,build image $(if $(foreign),cross))
	+$(parallel_make) $(or $(IMAGES),$(if $(native),image) $(foreign:%=cross-%))
	tools/image/push.py $(PUSH_FLAGS) $(if $(acr),--acr $(acr)) '$(REGISTRY)' $(archives)

# Brings the docs' tables into step with the config keys and the commands. A test checks them.
docs: $(BUILD)/weftd $(BUILD)/weft
	tools/reference.py

# Brings the chart's schema into step with the agent's keys, and the kustomize base with the chart.
chart: $(BUILD)/weftd
	tools/image/chart_schema.py $< >$(BUILD)/values.schema.json
	cp $(BUILD)/values.schema.json conf/helm/weft/
	"$$(tools/setup path helm)" template weft conf/helm/weft --namespace kube-system --skip-tests \
		--set image.repository=weft >conf/kustomize/base/weft.yaml

compile: $(call objects,$(call sources,lib agent plugin controller api-relay tools/cli tools/node))
