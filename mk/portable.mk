# `make lint-portable` shows that the cluster commands need nothing of Linux. It builds weft
# without tools/node, lib/linux, libmnl and libbpf, and with __linux__ undefined.

PORTABLE_SOURCES := $(filter-out lib/linux/%,$(LIB_SOURCES)) $(call sources,tools/cli)
PORTABLE_CFLAGS := $(BASE_CFLAGS) -U__linux__
portable_objects = $(patsubst %.c,$(BUILD)/portable/%.o,$(filter $(1)/%,$(PORTABLE_SOURCES)))

$(BUILD)/portable/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(PORTABLE_CFLAGS) -MMD -MP -c $< -o $@

$(BUILD)/portable/libweft.a: $(call portable_objects,lib)
$(BUILD)/portable/weft: $(call portable_objects,tools/cli) $(BUILD)/portable/libweft.a
	$(CC) $^ $(filter-out -lbpf -lmnl,$(LIBS)) -o $@

.PHONY: lint-portable
lint: lint-portable
lint-portable: $(BUILD)/portable/weft
	@echo portable
	@tools/portable.py $< $(CC) $(PORTABLE_CFLAGS) $(PORTABLE_SOURCES)
