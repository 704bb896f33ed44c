/* WebSocket frames from the API server. */
#include "tools/cli/cluster/channels.h"
#include "test/fuzz/fuzz.h"

static int receive(enum channel channel, const void *data, size_t size, void *context)
{
	size_t *total = context;

	for (size_t i = 0; i < size; i++)
		*total += ((const uint8_t *)data)[i] + 1;
	return 0;
}

static size_t feed(const uint8_t *data, size_t size, size_t step)
{
	struct channels channels = {};
	size_t total = 0;
	int err = 0;

	for (size_t at = 0; !err && at < size; at += step)
		err = channels_parse(&channels, data + at, step < size - at ? step : size - at,
				     receive, &total);
	return total;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (feed(data, size, size) != feed(data, size, 1))
		abort();
	return 0;
}
