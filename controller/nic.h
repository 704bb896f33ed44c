/*
 * A NIC as ARM describes it: a networkInterfaces resource, or one of a scale-set instance's
 * networkInterfaceConfigurations. Edits leave every other field alone. Nothing here has effects.
 */
#pragma once

#include "lib/base/json.h"
#include "weft/addr.h"

#define NIC_ADDRESSES_MAX 256
#define NIC_CONFIG_PREFIX "weft-" /* of the names of the ipconfigs that weft-azure adds */
#define INSTANCE_NICS "properties.networkProfileConfiguration.networkInterfaceConfigurations"

enum resource_type {
	RESOURCE_OTHER,
	RESOURCE_INSTANCE, /* of a uniform scale set */
	RESOURCE_VM,
	RESOURCE_NIC,
};

/* RESOURCE_OTHER for any id that would not be a plain path in a URL. */
enum resource_type resource_type_of(const char *id);

/* These accept and may return NULL. Azure's names ignore case. */
cJSON *nic_configs(const cJSON *nic);
const cJSON *nic_primary_config(const cJSON *nic);
const cJSON *nic_find_named(const cJSON *list, const char *name);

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

/* How many addresses a NIC grows or shrinks to. */
unsigned int nic_target(unsigned int need, unsigned int batch);

/* With a NULL `addr` Azure chooses one. `number` starts at 0. Returns false without memory. */
bool nic_add_config(cJSON *nic, bool standalone, const char *addr, unsigned int *number);

/* The body of a PUT that changes an instance's NICs and nothing else. */
cJSON *instance_update(const cJSON *instance);
