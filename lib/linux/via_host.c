#include "lib/linux/via_host.h"

const struct ip_prefix link_local_ranges[FAMILY_COUNT] = {
	[FAMILY_V4] = { ADDR_V4_OFFSET_BITS + 16,
			{ { 0, 0, CONSTANT_HTONL(0xffff), CONSTANT_HTONL(0xa9fe0000) } } },
	[FAMILY_V6] = { 10, { { CONSTANT_HTONL(0xfe800000) } } },
};

bool route_goes_via_host(const struct ip_prefix *range, const struct ip_prefix *extra, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (prefix_covers(&extra[i], range))
			return true;
	return prefix_covers(&link_local_ranges[prefix_family(range)], range);
}
