/*
 * Names for addresses, Services and decisions, as of a time on CLOCK_MONOTONIC. Results are
 * borrowed until the next call, and NULL means that nothing is known.
 */
#pragma once

#include "agent/core/agent.h"
#include "lib/flow/record/dns.h"

/* A name holds an object's first labels. */
#define NAMING_LABELS_MAX 64

struct naming;

/* Without `remote_pods` those stay unnamed even while policy has them watched. */
int naming_open(struct naming **out, struct agent *agent, bool remote_pods);
void naming_close(struct naming *naming);
DEFINE_AUTO(struct naming *, naming_close)

/* A pod or a node. */
struct flow_name *naming_holder(struct naming *naming, const struct ip_addr *addr,
				uint64_t time_ns);

struct flow_name *naming_service(struct naming *naming, const struct ip_addr *addr, __be16 port,
				 uint8_t proto, uint64_t time_ns);

struct flow_name *naming_policies(struct naming *naming, uint32_t decision);

/* Each pod has its own view of DNS, so none can put a name on another's traffic. */
void naming_learn(struct naming *naming, const struct flow_name *client,
		  const struct dns_message *answer, uint64_t time_ns);
struct flow_name *naming_domain(struct naming *naming, const struct flow_name *client,
				const struct ip_addr *addr, uint64_t time_ns);
