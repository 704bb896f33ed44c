# The assembler embeds the service map's page, so the compiler's dependency files miss it.

$(BUILD)/obj/tools/cli/map.o $(BUILD)/san/tools/cli/map.o: $(wildcard tools/cli/map/*)
