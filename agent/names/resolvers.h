/* Keeps weft_resolvers equal to the addresses and Services of policy.names.resolvers. */
#pragma once

#include "agent/core/reconciler.h"
#include "lib/base/array.h"
#include "weft/names.h"

struct resolver {
	struct ip_addr addr; /* unset for a Service */
	char *namespace;
	const char *name; /* in the same allocation */
};

struct resolvers {
	struct agent *agent;
	struct reconciler *reconciler;
	ARRAY(, struct resolver) configured;
};

/* `resolvers` starts as zeroes. It logs a failure. */
int resolvers_open(struct resolvers *resolvers, struct agent *agent);
void resolvers_close(struct resolvers *resolvers);
