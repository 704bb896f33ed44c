/* Shared by the files that implement lib/linux/netlink.h. */
#pragma once

#include "lib/linux/netlink.h"

/* As netlink_attributes(), for any run of attributes. */
void index_attributes(const void *start, size_t size, const struct nlattr **table,
		      unsigned int max);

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
};

/* Sends the dump request that has been begun, again if it raced with a change. */
int listing_fill(struct listing *listing, struct netlink *netlink);

/* Fills a listing of `type`, then hands its items to `callback` until a result is not 0. */
#define listing_each(netlink, type, parser, callback, context)                          \
	({                                                                              \
		struct listing all_ = { .parse = (parser), .item_size = sizeof(type) }; \
		int result_ = listing_fill(&all_, netlink);                             \
		for (size_t i_ = 0; !result_ && i_ < all_.count; i_++)                  \
			result_ = (callback)((type *)all_.items + i_, context);         \
		free(all_.items);                                                       \
		result_;                                                                \
	})
