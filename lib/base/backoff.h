/* Exponential back-off, for requests that are tried again after a failure. */
#pragma once

#include <stdlib.h>

/* Doubles a delay, up to max_ms, and returns it. 0, as after a success, becomes min_ms. */
static inline unsigned int backoff_double(unsigned int *delay_ms, unsigned int min_ms,
					  unsigned int max_ms)
{
	unsigned int doubled = *delay_ms ? 2 * *delay_ms : min_ms;

	*delay_ms = doubled < max_ms ? doubled : max_ms;
	return *delay_ms;
}

/* Picks from half to all of a delay, so that clients that failed together do not retry together. */
static inline unsigned int backoff_jitter(unsigned int delay)
{
	return delay - arc4random_uniform(delay / 2 + 1);
}
