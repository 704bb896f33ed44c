/*
 * What the agent keeps of each Kubernetes object, with the API's defaults filled in.
 *
 * Objects are immutable: a change makes a new one. Strings are interned and never NULL (absent is
 * ""), so == compares them. Arrays are interned too: equal contents have equal pointers, and an
 * empty one is NULL. Ports are in host order, and protocols are IPPROTO_ numbers.
 */
#pragma once

#include <stdint.h>

#include "lib/kube/objects/selector.h"
#include "lib/base/hash_index.h"
#include "lib/base/util.h"
#include "weft/addr.h"

enum kube_kind {
	KUBE_NODE,
	KUBE_NAMESPACE,
	KUBE_POD,
	KUBE_SERVICE,
	KUBE_SLICE,
	KUBE_POLICY,
	KUBE_CLUSTER_POLICY,
	KUBE_CILIUM_POLICY,
	KUBE_CILIUM_CLUSTER_POLICY,
	KUBE_CIDR_GROUP,
	KUBE_LEASE,
	KUBE_SERVICE_CIDR,
	KUBE_EGRESS_POLICY,
	KUBE_KIND_COUNT,
};

#define KUBE_BIT(kind) (1u << (kind))

/* The kinds that are decoded into a struct kube_policy. */
#define KUBE_CILIUM_POLICY_KINDS \
	(KUBE_BIT(KUBE_CILIUM_POLICY) | KUBE_BIT(KUBE_CILIUM_CLUSTER_POLICY))
#define KUBE_POLICY_KINDS \
	(KUBE_BIT(KUBE_POLICY) | KUBE_BIT(KUBE_CLUSTER_POLICY) | KUBE_CILIUM_POLICY_KINDS)

/* The first member, `meta`, of every struct kube_KIND. */
struct kube_object {
	/* The store's bookkeeping, which takes no part in comparisons. */
	struct hash_node by_name, by_address;
	struct kube_object *prev, *next;
	struct kube_object *prev_of_owner, *next_of_owner;
	uint64_t version; /* resourceVersion; 0 from a file */
	uint32_t references;
	uint32_t sweep;	      /* the last one in which it was fresh */
	uint16_t held;	      /* which members are references: see kube_object_new() */
	uint8_t origin : 2;   /* enum store_origin */
	bool came_second : 1; /* a Node that reported its InternalIP while another had it */

	bool deleting : 1;     /* has a deletionTimestamp */
	uint8_t kind;	       /* enum kube_kind */
	uint32_t created_s;    /* Unix time; 0 if unknown */
	const char *namespace; /* "" for cluster-wide kinds */
	const char *name;
	const char *uid; /* may be "" in a file; see also kube_decode_for_node() */
	struct labels labels;
	/* Only those that fields.c lists. */
	struct labels annotations;
	/*
	 * Why a policy could not be read in full, else "". It is then stored in a form that fails
	 * closed, and needs no special handling. Other kinds keep their last good version instead.
	 */
	const char *error;
};

struct kube_node_address {
	struct ip_addr addr;
	bool internal; /* InternalIP, not ExternalIP */
};

struct kube_node {
	struct kube_object meta;
	struct ip_addr internal_ip[FAMILY_COUNT]; /* the first of each family; may be unset */
	const struct kube_node_address *addresses;
	size_t address_count;
	const struct ip_prefix *pod_cidrs;
	size_t pod_cidr_count;
	const char *zone; /* topology.kubernetes.io/zone */
	const char *provider_id;
	const char *boot_id;
	bool to_be_deleted; /* has the ToBeDeletedByClusterAutoscaler taint */
	bool unreachable;   /* has the taint of a Node whose kubelet is silent */
};

static inline bool kube_node_is_leaving(const struct kube_node *node)
{
	return node->to_be_deleted || node->meta.deleting;
}

/* Its labels always include kubernetes.io/metadata.name. */
struct kube_namespace {
	struct kube_object meta;
};

enum kube_phase {
	KUBE_PENDING,
	KUBE_RUNNING,
	KUBE_SUCCEEDED,
	KUBE_FAILED,
	KUBE_PHASE_UNKNOWN,
};

/* A port of a container or a sidecar that has a name or a hostPort. */
struct kube_pod_port {
	const char *name;
	struct ip_addr host_ip; /* see has_host_ip */
	uint16_t port;
	uint16_t host_port; /* 0 if none */
	uint8_t protocol;
	bool has_host_ip; /* hostIP was given, perhaps as 0.0.0.0 or :: */
};

/* There may be 150,000 of these. Pointers come first, where kube_object_new() looks for them. */
struct kube_pod {
	struct kube_object meta;
	const char *node;
	const struct kube_pod_port *ports;
	const char *workload_kind; /* its controller: "Deployment" rather than its ReplicaSet */
	const char *workload_name;
	const char *service_account;
	struct ip_addr ip[FAMILY_COUNT]; /* from its status; may be unset */
	uint32_t port_count;
	uint8_t phase; /* enum kube_phase */
	bool host_network;
};

enum kube_service_type {
	KUBE_CLUSTER_IP,
	KUBE_NODE_PORT,
	KUBE_LOAD_BALANCER,
	KUBE_EXTERNAL_NAME,
};

struct kube_service_port {
	const char *name;
	const char *target_name; /* a named targetPort */
	uint16_t port;
	uint16_t target_port; /* 0 if named */
	uint16_t node_port;   /* 0 if none */
	uint8_t protocol;
};

/* An entry of status.loadBalancer.ingress that has an address. */
struct kube_ingress {
	struct ip_addr addr;
	bool proxy; /* ipMode is Proxy, not VIP */
};

struct kube_service {
	struct kube_object meta;
	enum kube_service_type type;
	struct ip_addr cluster_ip[FAMILY_COUNT]; /* may be unset */
	const struct kube_service_port *ports;
	size_t port_count;
	const struct ip_addr *external_ips;
	size_t external_ip_count;
	const struct kube_ingress *ingress;
	size_t ingress_count;
	const struct ip_prefix *source_ranges; /* loadBalancerSourceRanges */
	size_t source_range_count;
	const char *warning; /* about an address that is not used as it was written, or NULL */
	struct labels selector;
	const char *traffic_distribution;
	uint32_t affinity_timeout_s; /* 0 unless sessionAffinity is ClientIP */
	uint16_t health_check_node_port;
	bool source_range_lost; /* one could not be read, so no family may be taken as open */
	bool headless;
	bool external_local; /* externalTrafficPolicy */
	bool internal_local; /* internalTrafficPolicy */
	bool other_proxy;    /* has the service.kubernetes.io/service-proxy-name label */
	bool topology_auto;  /* an annotation asks for topology-aware routing */
};

struct kube_service_cidr {
	struct kube_object meta;
	const struct ip_prefix *cidrs;
	size_t cidr_count;
};

struct kube_cidr_group {
	struct kube_object meta;
	const struct ip_prefix *cidrs;
	size_t cidr_count;
};

/* Ports without a number are left out. */
struct kube_slice_port {
	const char *name;
	uint16_t port;
	uint8_t protocol;
};

struct kube_endpoint {
	struct ip_addr addr; /* the first of its addresses, as kube-proxy takes it */
	const char *node;
	const char *const *hints; /* the zones, and then the nodes */
	uint16_t zone_hint_count;
	uint16_t node_hint_count;
	bool ready;   /* true if absent */
	bool serving; /* true if absent */
	bool terminating;
};

/* A slice of FQDNs has no endpoints. */
struct kube_slice {
	struct kube_object meta;
	const char *service; /* kubernetes.io/service-name */
	enum family family;
	const struct kube_slice_port *ports;
	size_t port_count;
	const struct kube_endpoint *endpoints;
	size_t endpoint_count;
};

/* What a star means in a pattern of DNS names. */
enum kube_name_dialect {
	/* Only a leading "*." occurs, for one or more whole labels. */
	KUBE_NAMES_STANDARD,
	/*
	 * A star is any run of characters within one label. A leading "**." is one or more whole
	 * labels, and a pattern of stars alone matches every name.
	 */
	KUBE_NAMES_CILIUM,
};

struct kube_name_pattern {
	const char *text; /* of a-z, 0-9, "-", "_", "*" and inner dots; never empty */
	enum kube_name_dialect dialect;
};

enum kube_peer_kind {
	KUBE_PEER_PODS,
	KUBE_PEER_NETWORK, /* an ipBlock, or one entry of `networks` */
	KUBE_PEER_NODES,
	KUBE_PEER_DOMAINS,	/* the addresses that the subject has looked up under these names */
	KUBE_PEER_HOST,		/* the subject's own node, at any of its addresses */
	KUBE_PEER_REMOTE_NODES, /* as NODES, but never the subject's own */
	KUBE_PEER_NOBODY,

	/* These stand for other objects, and lib/policy/resolve.h replaces them. */
	KUBE_PEER_API_SERVER,
	KUBE_PEER_SERVICES,
	KUBE_PEER_CIDR_GROUPS,

	/*
	 * It must fail closed: an Accept rule with one matches nothing, and a Deny or Pass rule
	 * denies everything.
	 */
	KUBE_PEER_UNKNOWN,
};

struct kube_peer {
	enum kube_peer_kind kind;
	bool same_namespace;	    /* PODS: the policy's own, in place of `namespaces` */
	bool outside;		    /* NETWORK: it matches no pod and no node */
	struct selector namespaces; /* PODS */
	struct selector selector;   /* over the pods, nodes, Services or groups */
	struct selector accounts;   /* PODS: see struct pod_selector */
	struct ip_prefix cidr;	    /* NETWORK; host bits are cleared */
	const struct ip_prefix *except;
	size_t except_count;
	const struct kube_name_pattern *domains;
	size_t domain_count;
	const char *namespace; /* of the Services; NULL for any */
	const char *name;      /* of the Service or the group; NULL for any */
};

struct kube_rule_port {
	const char *name; /* a named port, and then first and last are 0 */
	uint16_t first;	  /* inclusive; every port is 0 to 65535 */
	uint16_t last;
	uint8_t protocol; /* 0 for TCP, UDP and SCTP alike. ICMP's ports are its types. */

	/*
	 * Cilium's rules.dns: the peer is a resolver, and on this port the rule accepts only
	 * queries for these names. A port without any accepts everything.
	 */
	const struct kube_name_pattern *queries;
	size_t query_count;
};

enum kube_action {
	KUBE_ACCEPT,
	KUBE_DENY,
	KUBE_PASS,
};

/* As in the API, no peers means every peer and no ports means all traffic. */
struct kube_rule {
	const char *name;	 /* ClusterNetworkPolicy only */
	enum kube_action action; /* KUBE_ACCEPT in a NetworkPolicy */
	bool binds_host;	 /* an ingress deny that applies even to the pod's own node */
	/* Only Cilium's rules have these, since they do not match its items one for one. */
	uint32_t index;	   /* of the item in its own list */
	const char *place; /* such as "specs[1].egressDeny[0]"; NULL in other kinds */
	const struct kube_peer *peers;
	size_t peer_count;
	const struct kube_rule_port *ports;
	size_t port_count;
};

/* In the object's order, so that an index names a rule. */
struct kube_rules {
	const struct kube_rule *items;
	size_t count;
};

static inline int kube_rule_index(const struct kube_rules *rules, size_t position)
{
	return (int)(rules->items[position].place ? rules->items[position].index : position);
}

/* In the order of evaluation. */
enum kube_tier {
	KUBE_TIER_ADMIN,
	KUBE_TIER_NAMESPACE, /* NetworkPolicy and Cilium's kinds; any deny beats any accept */
	KUBE_TIER_BASELINE,
	KUBE_TIER_COUNT,
};

/* A subject with its rules. */
struct kube_policy_spec {
	/* A policy that has a namespace applies only to pods of that one. */
	struct pod_selector subject;

	/* Whether the subject's traffic is dropped unless the namespace tier accepts it. */
	bool isolates_ingress;
	bool isolates_egress;
	struct kube_rules ingress;
	struct kube_rules egress;
};

/* Something that a user who comes from Cilium should know about a policy. */
struct kube_remark {
	const char *text;
	bool differs; /* Weft does not enforce this part as Cilium does */
};

/* The one rule model, into which every policy language is decoded. */
struct kube_policy {
	struct kube_object meta;
	enum kube_tier tier;
	int32_t priority;		      /* within the tier; the lower goes first */
	const struct kube_policy_spec *specs; /* only Cilium's kinds have other than one */
	size_t spec_count;
	const struct kube_remark *remarks;
	size_t remark_count;
};

/* Only Leases with this label, in the agent's namespace, are watched. */
#define KUBE_LEASE_LABEL "weft.io/block"

struct kube_lease {
	struct kube_object meta;
	const char *holder;
	const char *owner_name; /* the Node that owns it */
	const char *owner_uid;
};

/* kube_as_pod(object) and so on. Each gives NULL for NULL or for another kind. */
#define KUBE_DEFINE_CAST(type, of_kind)                                                          \
	static inline const struct kube_##type *kube_as_##type(const struct kube_object *object) \
	{                                                                                        \
		return object && object->kind == (of_kind) ? (const void *)object : NULL;        \
	}
KUBE_DEFINE_CAST(node, KUBE_NODE)
KUBE_DEFINE_CAST(namespace, KUBE_NAMESPACE)
KUBE_DEFINE_CAST(pod, KUBE_POD)
KUBE_DEFINE_CAST(service, KUBE_SERVICE)
KUBE_DEFINE_CAST(slice, KUBE_SLICE)
KUBE_DEFINE_CAST(cidr_group, KUBE_CIDR_GROUP)
KUBE_DEFINE_CAST(lease, KUBE_LEASE)
KUBE_DEFINE_CAST(service_cidr, KUBE_SERVICE_CIDR)

static inline const struct kube_policy *kube_as_policy(const struct kube_object *object)
{
	return object && KUBE_BIT(object->kind) & KUBE_POLICY_KINDS ? (const void *)object : NULL;
}

/* Whether the addresses in a pod's status are its own: not the node's, and not given back. */
static inline bool kube_pod_holds_addresses(const struct kube_pod *pod)
{
	return !pod->host_network && pod->phase != KUBE_SUCCEEDED && pod->phase != KUBE_FAILED;
}

struct kube_kind_info {
	const char *name;	 /* "EndpointSlice" */
	const char *api_version; /* "discovery.k8s.io/v1" */
	const char *resource;	 /* "endpointslices" */
	size_t size;
	bool namespaced;
	/* Set for a kind that a server may lack: another version with the same fields. */
	const char *other_api_version;
};

extern const struct kube_kind_info kube_kinds[KUBE_KIND_COUNT];

/*
 * Copies a struct kube_KIND, and takes over these references to the interned values that it points
 * to, unless it returns NULL for want of memory. It reorders them.
 */
struct kube_object *kube_object_new(const struct kube_object *draft, const void **held,
				    size_t held_count);

/* A reference keeps an object, and all that it points to, after the store has dropped it. */
const struct kube_object *kube_object_ref(const struct kube_object *object);
void kube_object_unref(const struct kube_object *object);
DEFINE_AUTO(const struct kube_object *, kube_object_unref)

bool kube_object_equal(const struct kube_object *a, const struct kube_object *b);
