/* The peers of an item of a Cilium policy, and CiliumCIDRGroup. */
#include <stdio.h>
#include <string.h>

#include "lib/kube/decode/cilium.h"

#define KEY_SIZE 24

struct peer_list {
	struct cilium_reader *r;
	struct decode_list list;
	bool everyone;
};

static void peer_start(struct kube_peer *peer, enum kube_peer_kind kind)
{
	memset(peer, 0, sizeof(*peer));
	peer->kind = kind;
}

static void add_kind(struct peer_list *peers, enum kube_peer_kind kind)
{
	struct kube_peer peer;

	peer_start(&peer, kind);
	decode_list_push(peers->r->d, &peers->list, &peer);
}

void cilium_set_only_peer(struct decoder *d, struct kube_rule *rule, enum kube_peer_kind kind)
{
	struct kube_peer peer;

	peer_start(&peer, kind);
	rule->peers = decode_seal(d, d->held_count, &peer, sizeof(peer));
	rule->peer_count = rule->peers ? 1 : 0;
}

static void add_world(struct peer_list *peers, enum family family)
{
	struct ip_addr any = addr_wildcard(family);
	struct kube_peer peer;

	peer_start(&peer, KUBE_PEER_NETWORK);
	peer.outside = true;
	peer.cidr = prefix_make(&any, 0);
	decode_list_push(peers->r->d, &peers->list, &peer);
}

/* ---- Entities and endpoints ---- */

enum entity_part {
	PART_PODS = 1 << 0,
	PART_HOST = 1 << 1,
	PART_REMOTE_NODES = 1 << 2,
	PART_API_SERVER = 1 << 3,
	PART_WORLD_V4 = 1 << 4,
	PART_WORLD_V6 = 1 << 5,
	PART_INGRESS_PROXY = 1 << 6,
	PART_EVERYONE = 1 << 7,
};

#define PARTS_OF_CLUSTER (PART_PODS | PART_HOST | PART_REMOTE_NODES | PART_API_SERVER)

static const struct {
	const char *name;
	unsigned int parts;
	bool is_label; /* a selector can name it as "reserved:NAME" */
} entities[] = {
	{ "all", PART_EVERYONE, false },
	{ "cluster", PARTS_OF_CLUSTER, false },
	{ "cluster-mesh", PARTS_OF_CLUSTER, false },
	{ "host", PART_HOST, true },
	{ "remote-node", PART_REMOTE_NODES, true },
	{ "kube-apiserver", PART_API_SERVER, true },
	{ "world", PART_WORLD_V4 | PART_WORLD_V6, true },
	{ "world-ipv4", PART_WORLD_V4, true },
	{ "world-ipv6", PART_WORLD_V6, true },
	{ "ingress", PART_INGRESS_PROXY, true },
	/* Every pod has its labels and its rules before its first packet. */
	{ "init", 0, true },
	{ "unmanaged", 0, true },
	{ "health", 0, true },
	{ "none", 0, false },
};

static void note_sources(struct cilium_reader *r, unsigned int parts)
{
	if (r->egress)
		return;
	if (parts == PART_INGRESS_PROXY && !r->deny)
		cilium_remark(
			r, false,
			"the entity ingress is Cilium's own proxy: allow the pods of the controller that replaces it");
	if (parts == PART_API_SERVER && !r->deny)
		cilium_remark(
			r, false,
			"on AKS, the API server's calls come from the konnectivity-agent pods, and not from the entity kube-apiserver");
}

static void add_parts(struct peer_list *peers, unsigned int parts)
{
	note_sources(peers->r, parts);
	peers->everyone |= parts & PART_EVERYONE;
	if (parts & PART_PODS)
		add_kind(peers, KUBE_PEER_PODS);
	if (parts & PART_HOST)
		add_kind(peers, KUBE_PEER_HOST);
	if (parts & PART_REMOTE_NODES)
		add_kind(peers, KUBE_PEER_REMOTE_NODES);
	if (parts & PART_API_SERVER)
		add_kind(peers, KUBE_PEER_API_SERVER);
	if (parts & PART_WORLD_V4)
		add_world(peers, FAMILY_V4);
	if (parts & PART_WORLD_V6)
		add_world(peers, FAMILY_V6);
}

static void add_entity(struct peer_list *peers, const cJSON *value)
{
	const char *name = decode_text_of(peers->r->d, value);

	for (size_t i = 0; i < ARRAY_SIZE(entities); i++) {
		if (strcmp(name, entities[i].name) == 0) {
			add_parts(peers, entities[i].parts);
			return;
		}
	}
	decode_fail(peers->r->d, value, "\"%.40s\" is not an entity", name);
}

/* The world has the label "world" in a cluster of one family, and one for each in a cluster of two.
 */
static unsigned int reserved_parts(const struct cilium_selector *selector)
{
	unsigned int parts = 0;

	for (size_t i = 0; i < ARRAY_SIZE(entities); i++) {
		if (entities[i].is_label && cilium_selects_reserved(selector, entities[i].name))
			parts |= entities[i].parts;
	}
	if (!cilium_selects_reserved(selector, "world") && cilium_selects_reserved(selector, ""))
		parts &= ~(PART_WORLD_V4 | PART_WORLD_V6 | PART_API_SERVER);
	return parts;
}

/* A selector stays in the policy's namespace, unless it has any term about namespaces. */
static void add_endpoints(struct peer_list *peers, const cJSON *value)
{
	struct cilium_reader *r = peers->r;
	struct cilium_selector selector;
	struct kube_peer peer;

	if (!decode_is_mapping(r->d, value))
		return;
	selector = decode_cilium_selector(r->d, value);
	cilium_check_selector(r, &selector);
	if (selector.has_reserved)
		add_parts(peers, reserved_parts(&selector));
	if (selector.no_pod || (selector.names_cluster && !r->deny))
		return;
	peer_start(&peer, KUBE_PEER_PODS);
	peer.same_namespace = r->namespaced && !selector.names_namespace && !selector.has_reserved;
	peer.namespaces = selector.pods.namespaces;
	peer.selector = selector.pods.pods;
	peer.accounts = selector.pods.accounts;
	decode_list_push(r->d, &peers->list, &peer);
}

/* Cilium never counts a pod's own node among these. */
static void add_nodes(struct peer_list *peers, const cJSON *value)
{
	struct decoder *d = peers->r->d;
	struct kube_peer peer;

	if (!decode_is_mapping(d, value))
		return;
	peer_start(&peer, KUBE_PEER_REMOTE_NODES);
	peer.selector = decode_cilium_labels(d, value, "node:");
	decode_list_push(d, &peers->list, &peer);
}

/* ---- Addresses ---- */

static bool parse_cidr_or_address(const char *text, struct ip_prefix *out)
{
	struct ip_addr addr;

	if (addr_parse(text, &addr))
		return prefix_parse(text, out) == 0;
	*out = prefix_of_addr(&addr);
	return true;
}

static bool read_cidr(struct decoder *d, const cJSON *value, void *item)
{
	return parse_cidr_or_address(decode_text_of(d, value), item) ||
	       decode_prefix_item(d, value, item);
}

static void add_cidr(struct peer_list *peers, const cJSON *value)
{
	struct kube_peer peer;

	peer_start(&peer, KUBE_PEER_NETWORK);
	peer.outside = true;
	if (read_cidr(peers->r->d, value, &peer.cidr))
		decode_list_push(peers->r->d, &peers->list, &peer);
}

static void add_cidr_set(struct peer_list *peers, const cJSON *value)
{
	struct decoder *d = peers->r->d;
	const cJSON *selector = decode_mapping(d, value, "cidrGroupSelector");
	const char *group = decode_text(d, value, "cidrGroupRef");
	bool has_cidr = *decode_text(d, value, "cidr");
	struct kube_peer peer;

	decode_only(d, value, WORDS("cidr", "cidrGroupRef", "cidrGroupSelector", "except"));
	if (has_cidr + !!*group + !!selector != 1) {
		decode_fail(d, value, "needs one of cidr, cidrGroupRef and cidrGroupSelector");
		return;
	}
	peer_start(&peer, has_cidr ? KUBE_PEER_NETWORK : KUBE_PEER_CIDR_GROUPS);
	peer.outside = true;
	peer.name = *group ? decode_intern(d, group) : NULL;
	peer.selector = decode_cilium_labels(d, selector, "cidrgroup:");
	peer.except = decode_items(d, value, "except", sizeof(*peer.except), read_cidr,
				   &peer.except_count);
	if (has_cidr && !read_cidr(d, decode_member(d, value, "cidr"), &peer.cidr))
		return;
	for (size_t i = 0; has_cidr && i < peer.except_count; i++) {
		if (!prefix_covers(&peer.cidr, &peer.except[i]))
			decode_fail(d, decode_member(d, value, "except"), "%s is not within %s",
				    prefix_text(&peer.except[i]), prefix_text(&peer.cidr));
	}
	decode_list_push(d, &peers->list, &peer);
}

static void add_cloud_group(struct peer_list *peers, const cJSON *value)
{
	cilium_remark(peers->r, true, "Weft cannot look up a cloud's groups, so this %s",
		      peers->r->deny ? "denies the whole world" : "allows nothing");
	if (peers->r->deny) {
		add_world(peers, FAMILY_V4);
		add_world(peers, FAMILY_V6);
	}
}

/* As in Cilium, a group from the API server loses only the entries that are not CIDRs. */
static bool read_group_cidr(struct decoder *d, const cJSON *value, void *item)
{
	return d->from_file ? read_cidr(d, value, item)
			    : parse_cidr_or_address(json_string(value, "", ""), item);
}

void decode_cidr_group(struct decoder *d, struct kube_object *object)
{
	struct kube_cidr_group *group = (struct kube_cidr_group *)object;
	const cJSON *spec = decode_mapping(d, d->root, "spec");

	decode_only(d, spec, WORDS("externalCIDRs"));
	group->cidrs = decode_items(d, spec, "externalCIDRs", sizeof(*group->cidrs),
				    read_group_cidr, &group->cidr_count);
}

/* ---- Services and names ---- */

/* Without a namespace it means the Services of every namespace, even in a namespaced policy. */
static void add_service(struct peer_list *peers, const cJSON *value)
{
	struct decoder *d = peers->r->d;
	const cJSON *selecting = decode_mapping(d, value, "k8sServiceSelector");
	const cJSON *naming = decode_mapping(d, value, "k8sService");
	const char *namespace = decode_text(d, selecting ?: naming, "namespace");
	struct kube_peer peer;

	decode_only(d, value, WORDS("k8sService", "k8sServiceSelector"));
	decode_only(d, naming, WORDS("serviceName", "namespace"));
	decode_only(d, selecting, WORDS("selector", "namespace"));
	if (!decode_is_mapping(d, value) || (!selecting && !naming) ||
	    (selecting && !decode_require(d, selecting, "selector")))
		return;
	peer_start(&peer, KUBE_PEER_SERVICES);
	peer.namespace = *namespace ? decode_intern(d, namespace) : NULL;
	if (selecting)
		peer.selector =
			decode_cilium_labels(d, decode_mapping(d, selecting, "selector"), "k8s:");
	else
		peer.name = decode_string(d, naming, "serviceName");
	decode_list_push(d, &peers->list, &peer);
}

bool cilium_read_name(struct decoder *d, const cJSON *value, void *item)
{
	const char *name = decode_text(d, value, "matchName");
	const char *key = *name ? "matchName" : "matchPattern";

	decode_only(d, value, WORDS("matchName", "matchPattern"));
	if (!*name == !*decode_text(d, value, "matchPattern"))
		decode_fail(d, value, "needs either a matchName or a matchPattern");
	else if (strchr(name, '*'))
		decode_fail(d, decode_member(d, value, key), "a star needs matchPattern");
	else
		return decode_name_pattern(d, decode_member(d, value, key), KUBE_NAMES_CILIUM,
					   item);
	return false;
}

static void add_names(struct peer_list *peers, const cJSON *item)
{
	struct kube_peer peer;

	peer_start(&peer, KUBE_PEER_DOMAINS);
	peer.domains = decode_items(peers->r->d, item, "toFQDNs", sizeof(*peer.domains),
				    cilium_read_name, &peer.domain_count);
	if (peer.domain_count)
		decode_list_push(peers->r->d, &peers->list, &peer);
}

/* ---- The whole item ---- */

static const struct {
	const char *key; /* after "from" or "to" */
	void (*add)(struct peer_list *peers, const cJSON *value);
	bool empty_is_nobody; /* and not as if it were absent */
} members[] = {
	{ "Endpoints", add_endpoints, true }, { "Entities", add_entity, true },
	{ "CIDR", add_cidr, true },	      { "CIDRSet", add_cidr_set, true },
	{ "Nodes", add_nodes, true },	      { "Groups", add_cloud_group, false },
	{ "Services", add_service, false },
};

void cilium_read_peers(struct cilium_reader *r, const cJSON *item, bool has_ports,
		       struct kube_rule *rule)
{
	struct peer_list peers = { r, .list = decode_list_start(r->d, sizeof(*rule->peers)) };
	unsigned int kinds = 0;
	bool nobody = false;

	for (size_t i = 0; i < ARRAY_SIZE(members); i++) {
		const cJSON *values, *value;
		char key[KEY_SIZE];

		snprintf(key, sizeof(key), "%s%s", r->egress ? "to" : "from", members[i].key);
		values = decode_array(r->d, item, key);
		nobody |= values && !values->child && members[i].empty_is_nobody;
		kinds += values && values->child && members[i].add != add_cloud_group;
		cJSON_ArrayForEach(value, values)
			members[i].add(&peers, value);
		has_ports &= !values || !values->child;
	}
	if (kinds + !!cJSON_GetArraySize(decode_array(r->d, item, "toFQDNs")) > 1)
		decode_fail(r->d, item, "each kind of peer needs an item of its own");
	add_names(&peers, item);
	peers.everyone |= has_ports && !peers.list.count;
	if (nobody || peers.everyone)
		peers.list.count = 0;
	if (nobody || (!peers.everyone && !peers.list.count))
		add_kind(&peers, KUBE_PEER_NOBODY);
	rule->peers = decode_list_end(r->d, &peers.list, &rule->peer_count);
}
