/* The functions that compat.h declares, and one that Mbed TLS calls. */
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

#ifdef __linux__
/* Mbed TLS's source of entropy, which it asks for at most 128 bytes. */
int mbedtls_hardware_poll(void *context, unsigned char *out, size_t size, size_t *written)
{
	arc4random_buf(out, size);
	*written = size;
	return 0;
}
#endif
