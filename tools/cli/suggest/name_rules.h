/* Prints the egress rules that allow a workload's destinations by DNS name. */
#pragma once

#include "lib/flow/aggregate/observations.h"

bool has_name_rules(const struct observations *observations, const struct observed_peer *subject);

/* The `egress` of a CiliumNetworkPolicy or else a ClusterNetworkPolicy, with a rule for each port.
 */
void print_name_rules(const struct observations *observations, const struct observed_peer *subject,
		      bool cilium);
