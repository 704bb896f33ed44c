/*
 * What a node tells the others in order to be sent encrypted traffic: a Lease named weft-key-NODE,
 * held and owned by the Node. It changes only when a key does, and is never renewed. These
 * functions have no effects.
 */
#pragma once

#include "lib/base/json.h"
#include "lib/kube/store/store.h"
#include "lib/linux/wireguard.h"
#include "weft/wireguard.h"

#define KEY_LEASE_PREFIX "weft-key-"

struct key_lease {
	struct wireguard_key keys[WIREGUARD_SLOTS]; /* public; both are set during a rotation */
	unsigned int current;			    /* the slot to send to */
	uint16_t port;				    /* of slot 0 */
	bool refuses_cleartext;
	const char *addresses; /* those of its NICs in the VNet, with spaces between; borrowed */
};

/* The Lease as the node's, if its name says that it is a key's and its holder agrees; or NULL. */
const char *key_lease_node(const struct kube_lease *lease);

/* The Lease with that node's name, whoever holds it; or NULL. */
const struct kube_lease *key_lease_find(const struct store *store, const char *namespace,
					const char *node);

/* -EPROTONOSUPPORT if the format is newer, -EINVAL if it is malformed. */
int key_lease_read(const struct kube_lease *lease, struct key_lease *out);
bool key_lease_equal(const struct key_lease *a, const struct key_lease *b);

/* `replaced` is the stored Lease, or NULL. The caller frees the result; NULL without memory. */
cJSON *key_lease_write(const struct key_lease *content, const struct kube_node *node,
		       const struct kube_lease *replaced);
