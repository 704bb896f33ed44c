# The CNI binary. Hosts have glibc but lack its other two libraries, which travel in a folder next to
# it. The folder is named after their content, so an upgrade never changes a library in use.

PLUGIN_LIBRARIES := $(foreach name,libmnl.so.0 libcjson.so.1,$(shell $(CC) -print-file-name=$(name)))
PLUGIN_LIB_DIR := weft-cni-lib-$(shell cat $(PLUGIN_LIBRARIES) 2>/dev/null | sha256sum | cut -c1-12)
PLUGIN_LIB_COPIES := $(addprefix $(BUILD)/$(PLUGIN_LIB_DIR)/,$(notdir $(PLUGIN_LIBRARIES)))

# The loader needs /proc to resolve $ORIGIN, so the usual place is named too.
PLUGIN_RUNPATH := $$ORIGIN/$(PLUGIN_LIB_DIR):/opt/cni/bin/$(PLUGIN_LIB_DIR)

all: $(BUILD)/weft-cni

$(PLUGIN_LIB_COPIES) &:
	@rm -rf $(BUILD)/weft-cni-lib-*
	install -D -m 644 -t $(BUILD)/$(PLUGIN_LIB_DIR) $(PLUGIN_LIBRARIES)

$(BUILD)/weft-cni: $(call objects,$(call sources,plugin)) $(LIB_ARCHIVE) $(PLUGIN_LIB_COPIES)
	$(CC) $(CFLAGS) $(HARDEN_LDFLAGS) $(LDFLAGS) -Wl,-rpath,'$(PLUGIN_RUNPATH)' \
		$(filter %.o %.a,$^) -lmnl -lcjson -o $@
