# The assembler embeds the service map's page, so the compiler's dependency files miss it.

$(BUILD)/obj/tools/cli/commands/map.o $(BUILD)/san/tools/cli/commands/map.o: $(wildcard tools/cli/commands/map/*)
