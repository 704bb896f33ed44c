/* Works out the devices' peers, and what weft_encrypted should hold. Nothing here has effects. */
#pragma once

#include "agent/fabric/encryption/device.h"
#include "agent/fabric/encryption/key_lease.h"
#include "agent/fabric/route_plan.h"

/* Another node. It holds a reference to each object. */
struct member {
	const struct kube_node *node;
	const struct kube_lease *lease; /* may be NULL */
	struct key_lease published;	/* valid unless there is a fault */
	const char *fault;		/* why nothing can be encrypted to it, or NULL */

	/* plan_paths() sets these. */
	uint8_t path;		  /* enum wireguard_path_flag */
	bool knows_key;		  /* it has completed a handshake with this node's current key */
	int64_t old_handshake_s;  /* its latest with the previous key */
	struct ip_addr contested; /* an address that it and another node both claim; or unset */
};

/* In order of name. */
struct members {
	struct member *items;
	size_t count;

	bool planned; /* the last table was made from these */

	/*
	 * Nodes contend for a key or an address, or pods route for ranges. Otherwise a node's
	 * change affects only the entries that lead to it.
	 */
	bool contended;
	ARRAY(, __be32) stale; /* the addresses of the nodes that have changed since */
};

struct plan_inputs {
	const struct store *store;
	const char *node_name;
	const char *namespace;	      /* of the Leases */
	const struct device *devices; /* by slot */
	unsigned int current;	      /* the slot of the newer key */
	bool required;		      /* this node sends and accepts no cleartext */
	bool overlay;
	const struct ip_prefix *pod_ranges;
	size_t pod_range_count;
	const struct ip_prefix *except;
	size_t except_count;
	const struct gateway_ranges *gateways; /* may be NULL */
	const struct route_list *routes;
	const struct route_list *previous; /* the last result of plan_paths(); may be NULL */
};

/* Each returns 0 or -ENOMEM. The caller clears or frees the outputs, even after a failure. */
int plan_members(const struct plan_inputs *inputs, struct members *out,
		 struct wireguard_peers *peers);
void members_clear(struct members *members);

/* Uses the devices' handshakes, so it follows the writing of their peers. The store may be NULL. */
int plan_paths(const struct plan_inputs *inputs, struct members *members, struct route_list *out);

/*
 * These two reach the same results from the previous ones, and read only what has changed.
 * -EAGAIN means that the change may affect other nodes, so both of those above must run instead.
 */
int plan_member(const struct plan_inputs *inputs, const char *name, struct members *members,
		struct wireguard_peers *peers);

/* For members that are `planned`. -EALREADY means that the previous table is still right. */
int plan_changed_paths(const struct plan_inputs *inputs, struct members *members,
		       struct route_list *out);

/* ---- What members.c has for plan.c ---- */

struct member *member_find(const struct members *members, const char *name);

static inline __be32 member_address(const struct member *member)
{
	return member->node->internal_ip[FAMILY_V4].word[3];
}
