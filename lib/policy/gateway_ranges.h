/* The `gateways` setting, and which pod routes for each of its ranges. Nothing here has effects. */
#pragma once

#include "lib/kube/store/store.h"
#include "lib/base/addr.h"
#include "lib/base/json.h"

/* The strings and the selector point into the JSON that it was read from. */
struct gateway_range {
	struct ip_prefix prefix;
	const char *namespace;
	const cJSON *pod_labels; /* all must match */
	bool routed;		 /* the network carries it to and from the gateway's node */

	const struct kube_pod *pod; /* a reference to the chosen pod, or NULL */
};

struct gateway_ranges {
	struct gateway_range *items;
	size_t count;
};

/* NULL is an empty list. Returns 0, -EINVAL or -ENOMEM. */
int gateway_ranges_parse(struct gateway_ranges *out, const cJSON *list, struct parse_error *error);
void gateway_ranges_clear(struct gateway_ranges *ranges);
#define auto_gateway_ranges_clear gateway_ranges_clear

/*
 * Gives each range one of the pods that it selects, the same on every node. Returns whether any
 * range now has another pod, or another version of its pod.
 */
bool gateway_ranges_choose(struct gateway_ranges *ranges, const struct store *store);
