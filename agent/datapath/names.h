/* What the dataplane keeps for policy by DNS name. weft/names.h describes the tables. */
#pragma once

#include "agent/datapath/datapath.h"
#include "lib/policy/names/learned.h"

/* The live value. Its salt has been drawn, and lasts as long as the pinned maps. */
struct name_settings *datapath_name_settings(struct datapath *datapath);

/* Summed over the CPUs. */
int datapath_name_counts(struct datapath *datapath, struct name_counts *out);

/* Appends the records of a pod that have not expired, by name and then by address. */
int datapath_learned_names(struct datapath *datapath, uint32_t ifindex, struct learned_names *out);

/* The name that a pod has most lately used for an address, expired or not; or -ENOENT. */
int datapath_learned_name(struct datapath *datapath, uint32_t ifindex, const struct ip_addr *addr,
			  struct learned_name *out);
