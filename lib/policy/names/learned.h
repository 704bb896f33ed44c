/* What a pod has learned from DNS: that a name has an address. */
#pragma once

#include <stdint.h>

#include "lib/base/array.h"
#include "weft/names.h"

struct learned_name {
	char name[NAME_TEXT_MAX + 1];
	bool trusted; /* false if only a namespace's policy vouches for the resolver */
	struct ip_addr addr;
	uint32_t seconds_left;
};

ARRAY(learned_names, struct learned_name);
