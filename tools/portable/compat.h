/*
 * Weft is written for glibc. Every file of the portable builds starts with this one, which adds
 * what musl, macOS and Windows lack. What cannot be made to look alike is in lib/base/system.h.
 */
#pragma once

#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include "tools/portable/windows/posix.h"
#endif

#define TEMP_FAILURE_RETRY(call)                       \
	({                                             \
		__typeof__(call) result_;              \
		do                                     \
			result_ = (call);              \
		while (result_ < 0 && errno == EINTR); \
		result_;                               \
	})

#ifndef __APPLE__
void arc4random_buf(void *buffer, size_t size);
uint32_t arc4random_uniform(uint32_t bound);
#endif

#ifndef __linux__
#define program_invocation_short_name "kubectl-weft"
#define EKEYREJECTED EPERM
#define SOCK_CLOEXEC 0

/* From <arpa/nameser.h>, which is an empty file here. */
enum {
	ns_t_a = 1,
	ns_t_cname = 5,
	ns_t_aaaa = 28,
	ns_r_refused = 5
};

/* The name is in macOS's headers, but only 15.4 and later have the function. */
#define strchrnul compat_strchrnul
static inline char *compat_strchrnul(const char *text, char c)
{
	return (char *)text + strcspn(text, (char[]){ c, 0 });
}
#endif
