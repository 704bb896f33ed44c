# Compiler settings and the C programs. Every other target has its own file under mk/.

VERSION := $(shell cat VERSION)
BUILD ?= build
CLANG ?= clang-16
LLVM_STRIP ?= llvm-strip-16
BPFTOOL ?= $(firstword $(shell command -v bpftool) /usr/sbin/bpftool)

# The folder with dagre.min.js, which lays out the service map, and dagre-licences.txt.
LAYOUT := $(shell tools/setup layout-folder)

CFLAGS ?= -O2 -g
WARNINGS := -Wall -Wextra -Wshadow -Wvla -Wformat=2 -Wno-unused-parameter -Werror
INCLUDES := -Iinclude -I. -I$(BUILD)/gen
BASE_CFLAGS := -std=gnu11 -D_GNU_SOURCE -DWEFT_VERSION='"$(VERSION)"' $(INCLUDES) $(WARNINGS)
HARDEN_CFLAGS := -fPIE -fstack-protector-strong -fstack-clash-protection -D_FORTIFY_SOURCE=2 \
	-ffunction-sections -fdata-sections
HARDEN_LDFLAGS := -pie -Wl,-z,relro,-z,now,-z,noexecstack -Wl,--as-needed -Wl,--gc-sections
LIBS := -lbpf -lmnl -lcjson -lcurl -levent -lyaml -lz -lm

sources = $(sort $(shell find $(1) -name '*.c' 2>/dev/null))
objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))

LIB_SOURCES := $(call sources,lib)
AGENT_SOURCES := $(call sources,agent)
CLI_SOURCES := $(call sources,tools/cli tools/node)

# An archive lets each program take only the objects, and so only the libraries, that it uses.
LIB_ARCHIVE := $(BUILD)/obj/libweft.a

.DELETE_ON_ERROR:
.SECONDARY:
.PHONY: all clean
all: $(BUILD)/weftd $(BUILD)/weft

$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(BASE_CFLAGS) $(HARDEN_CFLAGS) $(CPPFLAGS) $(CFLAGS) -MMD -MP -c $< -o $@

$(LIB_ARCHIVE): $(call objects,$(LIB_SOURCES))
%.a:
	@rm -f $@
	$(AR) rcs $@ $^

$(BUILD)/weftd: $(call objects,$(AGENT_SOURCES)) $(LIB_ARCHIVE)
$(BUILD)/weft: $(call objects,$(filter-out tools/cli/main.c,$(CLI_SOURCES))) $(LIB_ARCHIVE)
$(BUILD)/weftd $(BUILD)/weft:
	$(CC) $(CFLAGS) $(HARDEN_LDFLAGS) $(LDFLAGS) $^ $(LIBS) -o $@

# The files that lib/base/embed.h puts into programs, and the objects under a folder that hold them.
EMBEDDED_FILES := $(wildcard tools/cli/map/web/*) $(BUILD)/gen/dagre.min.js
embedders = $(1)/tools/cli/map/page.o
$(foreach kind,obj san portable,$(call embedders,$(BUILD)/$(kind))): $(EMBEDDED_FILES)

$(BUILD)/gen/dagre.min.js: $(LAYOUT)/dagre.min.js
	@mkdir -p $(@D)
	cp $(LAYOUT)/dagre-licences.txt $< $(@D)

$(LAYOUT)/dagre.min.js:
	tools/setup layout

clean:
	rm -rf $(BUILD)

include $(sort $(wildcard mk/*.mk))
-include $(shell find $(BUILD)/obj $(BUILD)/san $(BUILD)/bpf $(BUILD)/portable -name '*.d' 2>/dev/null)
