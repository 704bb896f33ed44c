# weft-azure, the controller that adds VNet addresses to NICs.

all: $(BUILD)/weft-azure

$(BUILD)/weft-azure: $(call objects,$(call sources,controller)) $(LIB_ARCHIVE)
	$(CC) $(CFLAGS) $(HARDEN_LDFLAGS) $(LDFLAGS) $^ $(LIBS) -o $@
