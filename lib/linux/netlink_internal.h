/* Shared by the files that implement lib/linux/netlink.h. */
#pragma once

#include "lib/linux/netlink.h"

/* An absent or ill-sized attribute reads as 0, or leaves the output alone. */
uint32_t attribute_u32(const struct nlattr *attribute);
void attribute_text(const struct nlattr *attribute, char *out, size_t size);
void attribute_mac(const struct nlattr *attribute, uint8_t *out);

/* The parsed messages of a dump. Those that parse() refuses are left out. */
struct listing {
	int (*parse)(const struct nlmsghdr *message, void *item);
	size_t item_size;
	void *items;
	size_t count;
	size_t capacity;
};

/* Sends the dump request that has been begun, again if it raced with a change. */
int listing_fill(struct listing *listing, struct netlink *netlink);

static inline void auto_listing_clear(struct listing *listing)
{
	free(listing->items);
}
