# The previous release, built from git history, which the upgrade tests start from. Its sources are
# unpacked under the commit's name, and $(PREVIOUS_RELEASE) is a link to its build folder.

PREVIOUS_COMMIT := 46dae9e75ce4eec52ddddd9dd35d386a000a1491
PREVIOUS_SOURCES := $(BUILD)/releases/$(PREVIOUS_COMMIT)
PREVIOUS_RELEASE := $(BUILD)/previous-release

$(PREVIOUS_SOURCES)/Makefile:
	@git cat-file -e '$(PREVIOUS_COMMIT)^{commit}' 2>/dev/null || { \
		echo "The upgrade tests build commit $(PREVIOUS_COMMIT), which is not here." >&2; \
		echo "Run them in a clone with its history: git fetch --unshallow" >&2; exit 1; }
	@rm -rf $(@D) $(@D).tmp && mkdir -p $(@D).tmp
	git archive $(PREVIOUS_COMMIT) | tar -x -C $(@D).tmp
	@mv $(@D).tmp $(@D)

.PHONY: previous-release previous-image
previous-release: $(PREVIOUS_SOURCES)/Makefile
	@$(MAKE) --no-print-directory -C $(PREVIOUS_SOURCES) BUILD=build all
	@ln -sfn releases/$(PREVIOUS_COMMIT)/build $(PREVIOUS_RELEASE)

previous-image: previous-release
	@$(MAKE) --no-print-directory -C $(PREVIOUS_SOURCES) BUILD=build image

test-netns: previous-release
