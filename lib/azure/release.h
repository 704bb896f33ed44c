/*
 * How weft-azure and an agent agree to take addresses off a NIC.
 *
 * 1. weft-azure asks for addresses in annotations of the Node. Each request has a higher id.
 * 2. The agent gives none of them to a new pod for as long as that is the newest request. It
 * answers in the same annotations of its own Lease, with those that IMDS lists and no sandbox has.
 * 3. weft-azure removes only what is in the answer to its newest request. A removed address stays
 *    in the request until it leaves the answer, because IMDS may go on listing it for a while.
 */
#pragma once

#include "lib/azure/addr_list.h"
#include "lib/base/json.h"
#include "lib/kube/objects/objects.h"

#define RELEASE_KEY "weft.io/release"
#define RELEASE_ID_KEY "weft.io/release-id"

/* On the Lease: addresses in use that IMDS does not list, and MISSING_ALL if it lists none. */
#define MISSING_KEY "weft.io/missing"
#define MISSING_ALL "all"

/* With those: the host's own address on the NIC that lacks them, by which ARM knows that NIC too.
 */
#define MISSING_FROM_KEY "weft.io/missing-from"

/* The Node's name follows. */
#define VNET_LEASE_PREFIX "weft-vnet-"

/* A request or an answer. */
struct release {
	int64_t id; /* 0 if there is none */
	const char *addrs;
};

/* Points into the Node or the Lease, which may be NULL. */
struct release release_read(const struct kube_object *object);

/* Returns false without memory. */
bool release_write(cJSON *annotations, struct release release);
bool release_equal(struct release a, struct release b);

/* The Lease of a Node's agent. NULL if it does not exist. */
struct store;
const struct kube_lease *vnet_lease_find(const struct store *store, const char *namespace,
					 const char *node);

/* Both give "" for NULL. */
const char *vnet_lease_missing(const struct kube_lease *lease);
const char *vnet_lease_missing_from(const struct kube_lease *lease);
