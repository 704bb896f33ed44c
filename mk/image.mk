# The container image, and the images that the lab's pods run. See docs/reference/chart.md.

IMAGE := $(BUILD)/images/weft.tar
IMAGE_ROOT := $(BUILD)/images/weft
IMAGE_TOOLS := $(filter-out %.py %/__pycache__,$(wildcard tools/image/*))

.PHONY: image lab-images
image: $(IMAGE)

$(IMAGE): $(BUILD)/weftd $(BUILD)/weft $(BUILD)/weft-cni $(BUILD)/weft-azure $(IMAGE_TOOLS)
	@command -v umoci >/dev/null && test -d /usr/share/ca-certificates/mozilla || tools/setup image
	tools/image/root $(BUILD) $(IMAGE_ROOT)
	tools/image/pack $(IMAGE_ROOT) $(VERSION) $@ --config.env PATH=/usr/bin \
		--config.cmd weftd --config.label org.opencontainers.image.title=weft \
		--config.label org.opencontainers.image.version=$(VERSION) \
		--config.label org.opencontainers.image.licenses=Apache-2.0

lab-images: $(BUILD)/images/busybox.tar $(BUILD)/images/coredns.tar

$(BUILD)/images/busybox.tar: $(IMAGE_TOOLS)
	tools/image/lab-image $@ 'sleep 2147483647'

$(BUILD)/images/coredns.tar $(BUILD)/images/traefik.tar: $(BUILD)/images/%.tar: $(IMAGE_TOOLS)
	tools/image/lab-image $@ /$* "$$(tools/setup path $*)"
