# Formatting and static checks. `make lint FILES="a.c b.py"` checks only the files named.

PYTHON ?= /usr/bin/python3
CLANG_FORMAT ?= clang-format-16
CLANG_TIDY ?= clang-tidy-16
RUFF ?= $(shell tools/setup path ruff)

FILES ?= $(wildcard $(shell git ls-files --cached --others --exclude-standard 2>/dev/null))
scripts = $(shell awk 'FNR == 1 && /^\#!.*$(1)/ { print FILENAME } { nextfile }' $(FILES) /dev/null)

LINT_C = $(filter %.c %.h,$(FILES))
LINT_BPF = $(filter bpf/%.c %.bpf.c,$(FILES))
LINT_HOST = $(filter-out $(LINT_BPF) tools/portable/%,$(filter %.c,$(FILES)))
LINT_SHELL = $(sort $(filter %.sh,$(FILES)) $(call scripts,sh$$))
LINT_PYTHON = $(sort $(filter %.py,$(FILES)) $(call scripts,python))

TIDY_BPF_FLAGS = -target bpf -std=gnu11 -O2 $(INCLUDES) -I/usr/include/$(shell $(CC) -dumpmachine)
tidy = printf '%s\n' $(1) | xargs -r -P "$$(nproc)" -I{} $(CLANG_TIDY) --quiet {} -- $(2) \
	-fno-caret-diagnostics

.PHONY: lint lint-layers lint-format lint-tidy lint-shell lint-python lint-go
lint: lint-format lint-layers lint-shell lint-python lint-go lint-tidy

lint-layers: compile
	@echo layers
	@tools/layers.py $(BUILD)/obj

lint-format:
	@echo clang-format
	@$(if $(LINT_C),$(CLANG_FORMAT) --dry-run --Werror $(LINT_C))

# The loader includes the generated skeletons, which mk/bpf.mk lists.
lint-tidy: $(SKELETONS)
	@echo clang-tidy
	@$(call tidy,$(LINT_HOST),$(BASE_CFLAGS))
	@$(call tidy,$(LINT_BPF),$(TIDY_BPF_FLAGS))

lint-shell:
	@echo shellcheck
	@$(if $(LINT_SHELL),shellcheck --external-sources $(LINT_SHELL))

lint-python:
	@echo ruff, mypy
	@$(if $(LINT_PYTHON),$(RUFF) check --quiet $(LINT_PYTHON))
	@$(if $(LINT_PYTHON),$(RUFF) format --quiet --diff $(LINT_PYTHON))
	@$(if $(filter tools/%.py,$(FILES)),$(PYTHON) -m mypy --no-error-summary)

lint-go:
ifneq ($(wildcard test/upstream/go.mod),)
	@echo gofmt, go vet
	@cd test/upstream && ! gofmt -l . | grep . && go vet ./...
endif
