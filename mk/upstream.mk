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
