# Other projects' suites, on the lab. UPSTREAM_FLAGS="-test.run Cyclonus" runs one.

UPSTREAM_SOURCES := $(wildcard test/upstream/go.* test/upstream/*.go test/upstream/*/*.go)
upstream_go = cd test/upstream && CGO_ENABLED=0 go

$(BUILD)/upstream/suites: $(UPSTREAM_SOURCES)
	$(upstream_go) test -c -o $(abspath $@) .

$(BUILD)/upstream/agnhost: $(UPSTREAM_SOURCES)
	$(upstream_go) build -ldflags=-s -o $(abspath $@) ./agnhost
	ln -sf agnhost $(@D)/worker

$(BUILD)/images/agnhost.tar: $(BUILD)/upstream/agnhost $(IMAGE_TOOLS)
	tools/setup kubelet
	tools/image/lab-image $@ '/agnhost pause' $< $(<D)/worker

$(BUILD)/upstream/libcni: $(UPSTREAM_SOURCES)
	$(upstream_go) test -c -o $(abspath $@) ./libcni

.PHONY: test-upstream
test-upstream: $(BUILD)/upstream/suites $(BUILD)/upstream/libcni $(BUILD)/images/agnhost.tar
	WEFT_BUILD=$(BUILD) test/upstream/run $(UPSTREAM_FLAGS)
