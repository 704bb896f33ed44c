#include "lib/flow/aggregate/total_key.h"

#include <string.h>

#include "lib/base/hash_index.h"

/* The kubelet's static pods have their Node for an owner. */
static bool has_workload(const struct flow_name *name)
{
	return flow_name_kind(name) == NAME_POD && *name->workload &&
	       strcmp(name->workload_kind, "Node") != 0;
}

static const struct ip_addr *address_of(const struct flow *flow, enum flow_slot end)
{
	return end == FLOW_SOURCE ? &flow->tuple.saddr : &flow->tuple.daddr;
}

/* The server's port, and all else that tells the totals of one pair apart. */
static uint64_t traits_of(const struct flow *flow)
{
	__be16 port = flow->flags & FLOW_REPLY ? flow->tuple.sport : flow->tuple.dport;
	const uint8_t traits[8] = {
		flow->proto,
		flow->verdict,
		flow->event == EVENT_DROP ? flow->reason : flow->via == VIA_POD,
		flow->flags & (FLOW_REPLY | FLOW_INGRESS),
		flow_has_ports(flow) ? port >> 8 : 0,
		flow_has_ports(flow) ? port & 0xff : 0,
	};
	uint64_t packed;

	memcpy(&packed, traits, sizeof(packed));
	return packed;
}

uint32_t total_key_hash(const struct flow *flow)
{
	uint64_t parts[3] = { [2] = traits_of(flow) };

	for (enum flow_slot end = FLOW_SOURCE; end <= FLOW_DESTINATION; end++) {
		const struct flow_name *name = flow->names[end];

		if (flow_name_kind(name) == NAME_POD)
			parts[end] = has_workload(name) ? name->workload_hash : name->hash;
		else
			parts[end] = hash_bytes(address_of(flow, end), sizeof(struct ip_addr));
	}
	return hash_bytes(parts, sizeof(parts));
}

/* A pod without a workload is known to policy by its labels, so it is another when they change. */
static bool same_name(const struct flow_name *a, const struct flow_name *b)
{
	if (a == b || !a || !b)
		return a == b;
	if (a->kind != b->kind || strcmp(a->namespace, b->namespace) != 0 ||
	    strcmp(a->workload, b->workload) != 0 ||
	    strcmp(a->workload_kind, b->workload_kind) != 0)
		return false;
	if (has_workload(a))
		return true;
	for (size_t i = 0; i < a->item_count && i < b->item_count; i++)
		if (strcmp(a->items[i], b->items[i]) != 0)
			return false;
	return a->item_count == b->item_count && strcmp(a->name, b->name) == 0;
}

bool total_key_equal(const struct flow *a, const struct flow *b)
{
	for (enum flow_slot end = FLOW_SOURCE; end <= FLOW_DESTINATION; end++)
		if (!same_name(a->names[end], b->names[end]) ||
		    (flow_name_kind(a->names[end]) != NAME_POD &&
		     !addr_equal(address_of(a, end), address_of(b, end))))
			return false;
	return traits_of(a) == traits_of(b);
}
