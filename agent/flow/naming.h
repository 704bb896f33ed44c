/*
 * Names for addresses, Services and policy decisions, as of a time on CLOCK_MONOTONIC. Results are
 * borrowed until the next call, and NULL means that nothing is known.
 */
#pragma once

#include "agent/core/agent.h"
#include "lib/flow/record/dns.h"

struct naming;

/* Without `remote_pods`, other nodes' pods get no names, even if they are in the store. */
int naming_open(struct naming **out, struct agent *agent, bool remote_pods);
void naming_close(struct naming *naming);
DEFINE_AUTO(struct naming *, naming_close)

/* The pod or node that had the address. */
struct flow_name *naming_address(struct naming *naming, const struct ip_addr *addr,
				 uint64_t time_ns);

struct flow_name *naming_service(struct naming *naming, const struct ip_addr *addr, __be16 port,
				 uint8_t proto, uint64_t time_ns);

struct flow_name *naming_policies(struct naming *naming, uint32_t decision);

/* DNS answers are remembered for each pod, so that none can put a name on another's traffic. */
void naming_learn_dns(struct naming *naming, const struct flow_name *client,
		      const struct dns_message *answer, uint64_t time_ns);
struct flow_name *naming_domain(struct naming *naming, const struct flow_name *client,
				const struct ip_addr *addr, uint64_t time_ns);

/*
 * The name that the dataplane has kept for a local pod, whose answer this agent may not have seen.
 * It costs a system call. The caller takes the reference.
 */
struct flow_name *naming_learned(const struct naming *naming, const struct ip_addr *client,
				 const struct ip_addr *addr);
