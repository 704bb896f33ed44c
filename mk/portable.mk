# `make lint-portable` shows that the cluster commands need nothing of Linux. It builds weft
# without tools/node, lib/linux, libmnl and libbpf, and with __linux__ undefined.

PORTABLE_SOURCES := $(filter-out lib/linux/%,$(LIB_SOURCES)) $(call sources,tools/cli)
# Only the agent calls these, so the builds for other systems leave them out.
NODE_ONLY_SOURCES := lib/azure/% lib/flow/record/dns.c lib/kube/manifest/list_folder.c \
	lib/kube/session/% lib/kube/watch/%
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
	@tools/portable/lint.py $< $(CC) $(PORTABLE_CFLAGS) $(PORTABLE_SOURCES)
