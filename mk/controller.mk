# weft-azure. It takes the store, the watches and the config reader from the agent's archive.

all: $(BUILD)/weft-azure

$(BUILD)/weft-azure: $(call objects,$(call sources,controller)) $(AGENT_ARCHIVE) $(LIB_ARCHIVE)
	$(CC) $(CFLAGS) $(HARDEN_LDFLAGS) $(LDFLAGS) $^ $(LIBS) -o $@
