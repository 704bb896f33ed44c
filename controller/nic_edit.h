/* What one sync changes on a NIC, given which address each ipconfig has. Nothing here has effects.
 */
#pragma once

#include "controller/nic.h"
#include "lib/azure/addr_list.h"

/* What the cluster says about a node's addresses. */
struct nic_usage {
	struct addr_list published; /* by its Pods */
	struct addr_list requested; /* the agent has been asked to release these */
	struct addr_list agreed;    /* and these may be removed */
	struct addr_list unsure;    /* an earlier write may yet remove these */
	struct addr_list missing; /* pods have them, and Azure has not refused to give them back */
	bool may_release;
};

struct nic_findings {
	struct addr_list held;	    /* before the edit */
	struct addr_list surplus;   /* what to ask the agent for */
	struct addr_list reclaimed; /* what the edit asks Azure to give back */
	unsigned int set_aside;	    /* the size of `surplus` */
	unsigned int removed;
};

/*
 * In these, `live` is the network provider's description of the NIC, which has the addresses. For a
 * standalone NIC it is `nic` itself.
 */

/* Whether it names the host's address, as a complete description does. */
bool nic_has_addresses(const cJSON *live);

/* Whether it has an address for every ipconfig that weft-azure added. It may lag behind `nic`. */
bool nic_is_assigned(const cJSON *nic, const cJSON *live);

/* Whether it has every Pod's address, but for those that the agent misses too. */
bool nic_explains_pods(const cJSON *live, const struct nic_usage *usage);

/* Removes the ipconfigs that a failed write left without an address. Returns how many. */
unsigned int nic_drop_unassigned(cJSON *nic, const cJSON *live);

/* Asks for missing addresses back, or else removes the agreed surplus. Returns 0 or -ENOMEM. */
int nic_edit(cJSON *nic, const cJSON *live, const struct nic_goal *goal,
	     const struct nic_usage *usage, struct nic_findings *out);
