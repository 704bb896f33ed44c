/* Scoped cleanup and small macros for every program. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF(format_index, first_index) __attribute__((format(printf, format_index, first_index)))

/* Lets AUTO(destructor) release a local of this pointer type when it leaves scope. */
#define DEFINE_AUTO(type, destructor)                     \
	static inline void auto_##destructor(type *local) \
	{                                                 \
		if (*local)                               \
			destructor(*local);               \
	}

#define AUTO(destructor) __attribute__((cleanup(auto_##destructor)))

static inline void auto_free(void *local)
{
	free(*(void **)local);
}

static inline void auto_close(const int *fd)
{
	if (*fd >= 0)
		close(*fd);
}

/* Moves ownership out of a local that AUTO() would release. */
#define take(pointer)                                   \
	({                                              \
		__typeof__(pointer) taken_ = (pointer); \
		(pointer) = NULL;                       \
		taken_;                                 \
	})

static inline int take_fd(int *fd)
{
	int taken = *fd;

	*fd = -1;
	return taken;
}

static inline uint64_t clock_ns(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static inline uint64_t monotonic_ms(void)
{
	return clock_ns(CLOCK_MONOTONIC) / 1000000;
}
