# The container image, and the images that the lab's pods run. See docs/reference/chart.md.

IMAGE := $(BUILD)/images/weft.tar
IMAGE_ROOT := $(BUILD)/images/weft
IMAGE_TOOLS := $(filter-out %.py %/__pycache__,$(wildcard tools/image/*))

.PHONY: image lab-images
image: $(IMAGE)

$(IMAGE): $(BUILD)/weftd $(BUILD)/weft $(BUILD)/weft-cni $(BUILD)/weft-azure \
	$(BUILD)/weft-api-relay $(IMAGE_TOOLS)
	@command -v umoci >/dev/null && test -d /usr/share/ca-certificates/mozilla || tools/setup image
	CC='$(CC)' SYSROOT='$(SYSROOT)' tools/image/root $(BUILD) $(IMAGE_ROOT)
	tools/image/pack $(IMAGE_ROOT) $(VERSION) $@ --config.env PATH=/usr/bin \
		--architecture $(ARCHITECTURE) \
		--config.cmd weftd --config.label org.opencontainers.image.title=weft \
		--config.label org.opencontainers.image.version=$(VERSION) \
		--config.label org.opencontainers.image.licenses=Apache-2.0

# `make cross-arm64` builds the programs and the image in $(BUILD)/arm64, and `make cross-amd64`
# does the same on an arm64 machine.

TRIPLET_amd64 := x86_64-linux-gnu
TRIPLET_arm64 := aarch64-linux-gnu
# Until the compiler is installed, the machine says what it will compile for.
ARCHITECTURE = $(if $(filter aarch64%,$(shell $(CC) -dumpmachine 2>/dev/null || uname -m)),arm64,amd64)
sysroot = $(abspath $(BUILD)/$*/sysroot)

$(BUILD)/%/sysroot: tools/setup tools/image/sysroot
	tools/image/sysroot $* $@ $$(tools/setup libraries) libcmocka-dev

# The BPF programs are the same on both architectures, and are built with this machine's headers.
cross_settings = BUILD=$(BUILD)/$* SYSROOT=$(sysroot) AR=$(TRIPLET_$*)-ar \
	CC='$(TRIPLET_$*)-gcc --sysroot=$(sysroot)' \
	CLANG="$(CLANG) -idirafter /usr/include/$$($(CC) -dumpmachine)"

.PHONY: cross-amd64 cross-arm64
cross-amd64 cross-arm64: cross-%: $(BUILD)/%/sysroot
	tools/setup build image cross
	$(MAKE) image $(cross_settings)

lab-images: $(BUILD)/images/busybox.tar $(BUILD)/images/coredns.tar

$(BUILD)/images/busybox.tar: $(IMAGE_TOOLS)
	tools/image/lab-image $@ 'sleep 2147483647'

$(BUILD)/images/coredns.tar $(BUILD)/images/traefik.tar: $(BUILD)/images/%.tar: $(IMAGE_TOOLS)
	tools/image/lab-image $@ /$* "$$(tools/setup path $*)"
