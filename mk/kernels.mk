# The dataplane on other kernels, under QEMU. See docs/internals/kernels.md.

KERNELS ?= 6.1 6.12
KERNEL_SCENARIOS ?= overlay vnet
KERNEL_TESTS ?= $(patsubst %.c,$(BUILD)/%,$(wildcard test/bpf/test_*.c))
run_kernels = BUILD=$(BUILD) test/kernels/run $(addprefix --kernel ,$(KERNELS))

$(BUILD)/flood: $(call objects,test/kernels/flood.c)
	$(CC) $(CFLAGS) $(HARDEN_LDFLAGS) $^ -o $@

.PHONY: test-kernels test-kernels-bpf
test-kernels: all $(BUILD)/flood $(KERNEL_TESTS)
	$(run_kernels) $(addprefix --scenario ,$(KERNEL_SCENARIOS)) $(KERNEL_TESTS)
test-kernels-bpf: $(KERNEL_TESTS)
	$(run_kernels) $(KERNEL_TESTS)
