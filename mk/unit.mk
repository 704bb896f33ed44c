# cmocka programs, under ASan and UBSan: one for each test/unit/*/test_*.c and test/bpf/test_*.c.
# The other C files in those folders are helpers that any of them may call.

SANITIZE := -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
sanitized = $(patsubst %.c,$(BUILD)/san/%.o,$(1))

UNIT_TESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard test/unit/*/test_*.c))
BPF_TESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard test/bpf/test_*.c))
TABLE_MODEL := test/unit/service/table_model.c
TEST_HELPERS := $(filter-out $(UNIT_TESTS:$(BUILD)/%=%.c) test/bpf/test_% $(TABLE_MODEL), \
	$(call sources,test/unit test/bpf))
TESTED_SOURCES := $(filter-out %/main.c,$(LIB_SOURCES) $(AGENT_SOURCES) $(CLI_SOURCES) \
	$(call sources,plugin controller))

$(BUILD)/san/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(BASE_CFLAGS) $(SANITIZE) -MMD -MP -c $< -o $@

$(BUILD)/san/libtested.a: $(call sanitized,$(TEST_HELPERS) $(TESTED_SOURCES))

# It replaces functions of the agent, so only the test that wants it may see it.
$(BUILD)/test/unit/service/test_proxy: $(call sanitized,$(TABLE_MODEL))

# It follows the decoders' look-ups.
$(BUILD)/test/unit/kube/test_fields: LIBS += $(foreach name,cJSON_GetObjectItemCaseSensitive \
	json_get json_string json_number json_bool,-Xlinker --wrap=$(name))

$(UNIT_TESTS) $(BPF_TESTS): $(BUILD)/%: $(BUILD)/san/%.o $(BUILD)/san/libtested.a
	@mkdir -p $(@D)
	$(CC) $(SANITIZE) $(filter %.o,$^) $(filter %.a,$^) -Wl,--as-needed $(LIBS) -lcmocka -o $@

# The agent, from the same objects, for test/netns/reliability/test_sanitizers.py.
.PHONY: sanitized
sanitized: $(BUILD)/san/weftd
$(BUILD)/san/weftd: $(call sanitized,$(AGENT_SOURCES) $(LIB_SOURCES))
	$(CC) $(SANITIZE) $^ -Wl,--as-needed $(LIBS) -o $@

run_each = @status=0; for t in $(1); do $$t || status=1; done; exit $$status

.PHONY: test-unit test-bpf
test-unit: $(UNIT_TESTS)
	$(call run_each,$^)
test-bpf: $(BPF_TESTS)
	$(call run_each,$^)
