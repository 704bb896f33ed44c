/* Times as RFC 3339 writes them. */
#pragma once

#include <stdint.h>

/*
 * Takes "2024-05-06T07:08:09.123+02:00", where the fraction is optional and the zone may be Z, +02
 * or +0200, or a date alone, which is in UTC. `fraction_ns` may be NULL. Returns 0 or -EINVAL.
 */
int timestamp_parse(const char *text, int64_t *seconds, uint32_t *fraction_ns);
