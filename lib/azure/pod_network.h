/* Pod networks: which nodes take their pods' addresses from which subnet. Nothing here logs. */
#pragma once

#include "lib/base/addr.h"
#include "lib/base/json.h"

#define POD_NETWORKS_MAX 64

/* weft-azure's annotations on a Node: its NIC's secondary addresses, and why it cannot add more. */
#define ADDRESS_COUNT_KEY "weft.io/addresses"
#define ADDRESS_ERROR_KEY "weft.io/address-error"

/* Points into the JSON that it was read from. An absent string is "". */
struct pod_network {
	const char *name;
	const cJSON *node_selector;	       /* labels that must all match; NULL for every node */
	struct ip_prefix subnet[FAMILY_COUNT]; /* the IPv6 one is all zeroes if it was not given */
	const char *subnet_id;
	const char *security_group_id;
};

struct pod_networks {
	size_t count;
	struct pod_network items[POD_NETWORKS_MAX];
};

/* NULL is an empty list. Returns 0 or -EINVAL. */
int pod_networks_parse(struct pod_networks *out, const cJSON *list, struct parse_error *error);

/* The first network that selects a node, or NULL. label() gives NULL for a key that it lacks. */
const struct pod_network *
pod_networks_match(const struct pod_networks *networks,
		   const char *(*label)(const void *node, const char *key), const void *node);
