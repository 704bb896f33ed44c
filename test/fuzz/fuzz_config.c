/* The agent's config file and --set. A config that was accepted must print as one that is. */

/* The keys come from the table of modules, and libFuzzer has its own main(). */
#define main weftd_main
#include "agent/main.c" // NOLINT(bugprone-suspicious-include)
#undef main

#include "test/fuzz/fuzz.h"

static void read_back(const struct config *config)
{
	AUTO(config_free) struct config *again = NULL;
	AUTO(free) char *text = NULL;
	size_t size;
	FILE *out = open_memstream(&text, &size);

	config_print(config, out);
	fclose(out);
	if (agent_config_new(&again, modules) ||
	    config_load_file(again, fuzz_file((uint8_t *)text, size)))
		abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	AUTO(config_free) struct config *config = NULL;
	AUTO(free) char *text = fuzz_text(data, size);

	if (agent_config_new(&config, modules))
		abort();
	if (config_load_file(config, fuzz_file(data, size)) == 0)
		read_back(config);
	config_assign(config, text);
	cJSON_Delete(config_to_json(config));
	return 0;
}
