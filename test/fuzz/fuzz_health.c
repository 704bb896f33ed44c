/* The health checks' answers that an earlier agent saved, and services.healthAddress. */
#include <stdio.h>

#include "agent/service/health.h"
#include "lib/base/intern.h"
#include "test/fuzz/fuzz.h"

static char folder[] = "/tmp/weft-fuzz-XXXXXX";
static char path[sizeof(folder) + sizeof("/health.json")];

static void clean_up(void)
{
	unlink(path);
	rmdir(folder);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct agent agent = { .run_dir = folder };
	AUTO(free) char *text = fuzz_text(data, size);
	const char *input = fuzz_file(data, size);
	struct health health = { .agent = &agent };

	if (!*path) {
		snprintf(path, sizeof(path), "%s/health.json", mkdtemp(folder));
		if (atexit(clean_up) || symlink(input, path))
			abort();
	}
	health_restore(&health);
	for (const struct health_port *port = health.ports; port; port = port->next)
		assert(port->number);
	health_drop_restored(&health);
	assert(!health.ports && !health.unbound_count && intern_count() == 0);
	health_clear(&health);
	assert(health_address_port(text) <= UINT16_MAX);
	return 0;
}
