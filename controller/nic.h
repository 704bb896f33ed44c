/*
 * A NIC as ARM describes it: a networkInterfaces resource, or one of a scale-set instance's
 * networkInterfaceConfigurations. Edits leave every other field alone. Nothing here has effects.
 */
#pragma once

#include "lib/base/json.h"
#include "weft/addr.h"

#define NIC_ADDRESSES_MAX 256
#define INSTANCE_NICS "properties.networkProfileConfiguration.networkInterfaceConfigurations"

enum resource_type {
	RESOURCE_OTHER,
	RESOURCE_INSTANCE, /* of a uniform scale set */
	RESOURCE_VM,
	RESOURCE_NIC,
};

/* RESOURCE_OTHER for any id that would not be a plain path in a URL. */
enum resource_type resource_type_of(const char *id);

/* Whether it is in this subnet; with "", whether it is the primary NIC or `alone`. */
bool nic_is_wanted(const cJSON *nic, const char *subnet_id, bool alone);

/* Addresses that pods can use: all IPv4 ones but the host's. A NIC has at most one of IPv6. */
unsigned int nic_secondaries(const cJSON *nic);
unsigned int nic_size(const cJSON *nic);

struct nic_goal {
	unsigned int need;
	unsigned int batch;
	unsigned int step_max; /* the most to add in one write */
	const char *security_group_id;
	bool standalone; /* a networkInterfaces resource, not a part of an instance */
};

struct nic_change {
	unsigned int added;
	bool regrouped; /* its security group was set */
	bool at_limit;	/* the need is not met, and nothing more fits */
};

/* Returns 0, -ENOMEM, or -EINVAL if it has no ipconfig with a subnet. */
int nic_grow(cJSON *nic, const struct nic_goal *goal, struct nic_change *out);

/* Removes up to `count` of the ipconfigs that nic_grow() added last. Returns how many. */
unsigned int nic_take_back(cJSON *nic, unsigned int count);

/* The body of a PUT that changes an instance's NICs and nothing else. */
cJSON *instance_update(const cJSON *instance);
