# libFuzzer under ASan and UBSan: one target for each test/fuzz/fuzz_NAME.c.
# See docs/internals/fuzzing.md.

FUZZ_SECONDS ?= 5
FUZZ_DIR := $(BUILD)/fuzz
FUZZERS := $(patsubst test/fuzz/fuzz_%.c,%,$(wildcard test/fuzz/fuzz_*.c))
FUZZ_CFLAGS := -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all
fuzzed = $(patsubst %.c,$(FUZZ_DIR)/obj/%.o,$(filter-out %/main.c,$(1)))

.PHONY: fuzz-setup
fuzz-setup:
	@tools/setup build fuzz

$(FUZZ_DIR)/obj/%.o: %.c | fuzz-setup
	@mkdir -p $(@D)
	$(CLANG) $(BASE_CFLAGS) $(FUZZ_CFLAGS) -fsanitize=fuzzer-no-link \
		-Wno-missing-field-initializers -MMD -MP -c $< -o $@

$(call fuzzed,$(AGENT_SOURCES)): | $(SKELETONS)
$(call embedders,$(FUZZ_DIR)/obj): $(EMBEDDED_FILES)

$(FUZZ_DIR)/libfuzzed.a: $(call fuzzed,test/fuzz/fuzz.c $(LIB_SOURCES) $(AGENT_SOURCES) \
	$(CLI_SOURCES) $(call sources,plugin controller api-relay))

$(FUZZ_DIR)/fuzz_%: $(FUZZ_DIR)/obj/test/fuzz/fuzz_%.o $(FUZZ_DIR)/libfuzzed.a
	$(CLANG) $(FUZZ_CFLAGS) -fsanitize=fuzzer $(filter %.o,$^) $(filter %.a,$^) \
		-Wl,--as-needed $(LIBS) -lresolv -o $@

.PHONY: fuzzers check-fuzzers fuzz $(FUZZERS:%=fuzz-%)
fuzzers: $(FUZZERS:%=$(FUZZ_DIR)/fuzz_%)

# For CI: shows that the fuzzers still build. Optimisation and sanitizers would only add time.
check-fuzzers:
	@$(MAKE) --no-print-directory fuzzers FUZZ_DIR=$(BUILD)/fuzz-check FUZZ_CFLAGS=-O0

fuzz: $(FUZZERS:%=fuzz-%)
$(FUZZERS:%=fuzz-%): fuzz-%: $(FUZZ_DIR)/fuzz_%
	@mkdir -p $(FUZZ_DIR)/corpus/$*
	@$< -max_total_time=$(FUZZ_SECONDS) -timeout=10 -rss_limit_mb=2048 -max_len=16384 \
		-close_fd_mask=3 -artifact_prefix=$(FUZZ_DIR)/$*- $(FUZZ_DIR)/corpus/$* \
		test/fuzz/seeds/$* 2> $<.log || { tail -n 60 $<.log; exit 1; }
	@sed -n 's/^Done/$*:/p' $<.log

-include $(shell find $(FUZZ_DIR)/obj -name '*.d' 2>/dev/null)
