/*
 * Pods' packets normally skip the host's network stack, and so its netfilter rules. These are the
 * destinations for which they do not. The agent routes by this, and `weft doctor` checks by it.
 */
#pragma once

#include <stddef.h>

#include "lib/base/addr.h"

/* 169.254.0.0/16 and fe80::/10, which always go through the host. */
extern const struct ip_prefix link_local_ranges[FAMILY_COUNT];

/* Whether all of `range` goes through the host. `extra` is the viaHost setting. */
bool route_goes_via_host(const struct ip_prefix *range, const struct ip_prefix *extra,
			 size_t count);
