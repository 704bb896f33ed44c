/* The functions that compat.h declares. */
#ifndef __APPLE__
#include <unistd.h>

/* Callers ask for a few bytes, well under the 256 that getentropy() gives at once. */
void arc4random_buf(void *buffer, size_t size)
{
	if (getentropy(buffer, size))
		abort();
}

uint32_t arc4random_uniform(uint32_t bound)
{
	uint64_t value;

	arc4random_buf(&value, sizeof(value));
	return bound ? value % bound : 0;
}
#endif
