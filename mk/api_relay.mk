# weft-api-relay, which watches the API server on behalf of the agents of a large cluster.

all: $(BUILD)/weft-api-relay

API_RELAY_LIBS := -levent_openssl -lssl -lcrypto

$(BUILD)/weft-api-relay: $(call objects,$(call sources,api-relay)) $(LIB_ARCHIVE)
	$(CC) $(CFLAGS) $(HARDEN_LDFLAGS) $(LDFLAGS) $^ $(LIBS) $(API_RELAY_LIBS) -o $@
