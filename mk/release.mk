# kubectl-weft for laptops: one file for each platform, with its libraries inside.
# See docs/internals/portable.md.
#
#   make cli-windows-amd64   $(BUILD)/cli/windows-amd64/kubectl-weft.exe
#   make dist-cli            every platform's archive, their checksums and a krew manifest

PLATFORMS ?= darwin-amd64 darwin-arm64 linux-amd64 linux-arm64 windows-amd64
ZIG_TARGET_darwin-amd64 := x86_64-macos.12.0
ZIG_TARGET_darwin-arm64 := aarch64-macos.12.0
ZIG_TARGET_linux-amd64 := x86_64-linux-musl
ZIG_TARGET_linux-arm64 := aarch64-linux-musl
ZIG_TARGET_windows-amd64 := x86_64-windows-gnu

CLI_BUILD := $(BUILD)/cli
VENDOR := $(CLI_BUILD)/sources
VENDOR_PACKAGES := cjson curl libevent libyaml mbedtls uthash zlib
VENDOR_FOLDERS := $(VENDOR_PACKAGES:%=$(VENDOR)/%)

.PHONY: cli-tools
cli-tools:
	@tools/setup cli

$(VENDOR_FOLDERS) &: | cli-tools
	tools/portable/sources $(VENDOR) $(VENDOR_PACKAGES)

CLI_GOALS := $(patsubst ZIG_TARGET_%,cli-%,$(filter ZIG_TARGET_%,$(.VARIABLES)))
.PHONY: dist-cli $(CLI_GOALS)
$(CLI_GOALS): cli-%: cli-tools $(VENDOR_FOLDERS)
	@$(MAKE) --no-print-directory CLI_PLATFORM=$* cli-program

# RELEASE_URL is where the archives will be, for the krew manifest.
dist-cli: $(PLATFORMS:%=cli-%)
	tools/portable/package.py $(if $(RELEASE_URL),--url '$(RELEASE_URL)') \
		--zig "$$(tools/setup path zig)" $(CLI_BUILD) $(BUILD)/dist $(PLATFORMS)

# The rest is for the make that builds one platform.
ifdef CLI_PLATFORM

ZIG := $(shell tools/setup path zig)
CLI_SYSTEM := $(firstword $(subst -, ,$(CLI_PLATFORM)))
CLI_OUT := $(CLI_BUILD)/$(CLI_PLATFORM)
CLI_PROGRAM := $(CLI_OUT)/kubectl-weft
CLI_FILES := $(filter-out $(NODE_ONLY_SOURCES),$(PORTABLE_SOURCES)) tools/portable/compat.c
CLI_CC := $(ZIG) cc -target $(ZIG_TARGET_$(CLI_PLATFORM)) -g0 -fPIE -fstack-protector-strong \
	-ffunction-sections -fdata-sections -ffile-prefix-map=$(VENDOR)/= \
	-isystem tools/portable/config -isystem $(VENDOR) -isystem $(VENDOR)/uthash/src \
	-isystem $(VENDOR)/zlib $(patsubst %,-isystem $(VENDOR)/%/include,curl libevent libyaml mbedtls) \
	-DCJSON_HIDE_SYMBOLS -DCURL_STATICLIB -DYAML_DECLARE_STATIC \
	-DMBEDTLS_CONFIG_FILE="<mbedtls_client.h>"
CLI_CFLAGS := $(BASE_CFLAGS) -O2 -UNDEBUG -include tools/portable/compat.h \
	-isystem $(CLI_OUT)/include

# musl's threads have small stacks unless the program says otherwise, and Windows' main one too.
CLI_LDFLAGS_linux := -static -pie -Wl,--gc-sections -Wl,-z,stack-size=8388608
CLI_LDFLAGS_darwin := -Wl,-dead_strip
CLI_LDFLAGS_windows := -Wl,--gc-sections -Wl,--stack,8388608 -lws2_32 -lbcrypt -lcrypt32 -liphlpapi

ifeq ($(CLI_SYSTEM),windows)
CLI_PROGRAM := $(CLI_PROGRAM).exe
CLI_FILES := $(filter-out lib/base/process.c lib/base/system.c lib/http/unix_client.c,$(CLI_FILES)) \
	$(wildcard tools/portable/windows/*.c)

# Zig could read the script too, but would first spend minutes building a compiler for it.
CLI_RESOURCES := $(CLI_OUT)/resources.res
$(CLI_RESOURCES): tools/portable/windows/resources.rc tools/portable/windows/manifest.xml
	@mkdir -p $(@D)
	llvm-rc-16 -no-preprocess -FO $@ $<

# Without the intrinsics that windows.h would bring, a file compiles several times faster.
CLI_CC += -D__X86INTRIN_H -D_WIN32_WINNT=0x0a00 -D_FILE_OFFSET_BITS=64
CLI_CFLAGS += -mno-ms-bitfields -D_POSIX_C_SOURCE=200809L
endif

# What the code uses of these missing headers is in tools/portable/compat.h.
MISSING_darwin := arpa/nameser
MISSING_windows := arpa/inet arpa/nameser fnmatch netinet/in sys/ioctl sys/socket
EMPTY_HEADERS := $(MISSING_$(CLI_SYSTEM):%=$(CLI_OUT)/include/%.h)
$(CLI_OUT)/include/%.h:
	@mkdir -p $(@D) && touch $@

cli_objects = $(patsubst %.c,$(CLI_OUT)/%.o,$(filter $(1)/%,$(CLI_FILES)))

$(CLI_OUT)/%.o: %.c | $(EMPTY_HEADERS)
	@mkdir -p $(@D)
	$(CLI_CC) $(CLI_CFLAGS) -MMD -MP -c $< -o $@

$(call embedders,$(CLI_OUT)): $(EMBEDDED_FILES)

$(CLI_OUT)/libweft.a: AR := $(ZIG) ar
$(CLI_OUT)/libweft.a: $(call cli_objects,lib)

.PHONY: cli-program cli-libraries
cli-program: $(CLI_PROGRAM)
$(CLI_OUT)/libraries.a: cli-libraries ;
cli-libraries:
	@$(MAKE) --no-print-directory --silent -f tools/portable/libraries.mk CC='$(CLI_CC)' \
		AR='$(ZIG) ar' SYSTEM=$(CLI_SYSTEM) SOURCES=$(VENDOR) OUT=$(CLI_OUT)

$(CLI_PROGRAM): $(call cli_objects,tools) $(CLI_RESOURCES) $(CLI_OUT)/libweft.a $(CLI_OUT)/libraries.a
	$(CLI_CC) -O2 -s $^ $(CLI_LDFLAGS_$(CLI_SYSTEM)) -o $@

-include $(wildcard $(CLI_FILES:%.c=$(CLI_OUT)/%.d))
endif
