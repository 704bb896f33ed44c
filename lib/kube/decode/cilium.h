/* What the decoders of CiliumNetworkPolicy and CiliumClusterwideNetworkPolicy share. */
#pragma once

#include "lib/kube/decode/cilium_selector.h"

#define REMARKS_MAX 16
#define REMARK_SIZE 320
#define PLACE_SIZE 64

struct cilium_reader {
	struct decoder *d;
	bool namespaced;
	bool allows_nothing; /* the present spec may select more pods than it should */

	/* The item that is being read. */
	char place[PLACE_SIZE]; /* such as "specs[1].egressDeny[0]" */
	bool egress;
	bool deny;

	struct {
		char text[REMARK_SIZE];
		bool differs;
	} remarks[REMARKS_MAX];
	size_t remark_count;
};

/* Notes something about the present item. `differs` says that Cilium would decide otherwise. */
void cilium_remark(struct cilium_reader *r, bool differs, const char *format, ...) PRINTF(3, 4);

/* Remarks on the terms that cannot be relied on to select the same pods as under Cilium. */
void cilium_check_selector(struct cilium_reader *r, const struct cilium_selector *selector);

/* The members of an item that name peers. */
#define CILIUM_INGRESS_PEERS \
	"fromEndpoints", "fromEntities", "fromCIDR", "fromCIDRSet", "fromNodes", "fromGroups"
#define CILIUM_EGRESS_PEERS \
	"toEndpoints", "toEntities", "toCIDR", "toCIDRSet", "toNodes", "toGroups", "toServices"

/* Sets the rule's peers from an item. With `has_ports`, an item that names none means all. */
void cilium_read_peers(struct cilium_reader *r, const cJSON *item, bool has_ports,
		       struct kube_rule *rule);

/* Gives the rule a single peer, of a kind that needs no other field. */
void cilium_set_only_peer(struct decoder *d, struct kube_rule *rule, enum kube_peer_kind kind);

/* The entries of an item's toPorts, by what it takes to enforce them. */
enum cilium_ports {
	PORTS_PLAIN, /* with the item's icmps */
	PORTS_OF_DNS,
	PORTS_OF_PROXY,
	PORTS_KIND_COUNT,
};

/* Sets the rule's ports to those of one kind. */
void cilium_read_ports(struct cilium_reader *r, const cJSON *item, enum cilium_ports kind,
		       struct kube_rule *rule);

/* Reads a mapping that has a matchName or a matchPattern into a struct kube_name_pattern. */
bool cilium_read_name(struct decoder *d, const cJSON *value, void *item);
