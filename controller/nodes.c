/* Which nodes there are and how many pods each has, and whose turn it is for a visit. */
#include "controller/nodes.h"

#include <errno.h>
#include <string.h>

#include "lib/http/metrics.h"
#include "controller/node.h"
#include "lib/base/log.h"

#define VISITS_MAX 32

const struct config_key fleet_keys[] = {
	{ "podCIDRs", CONFIG_PREFIXES, "10.224.0.0/16",
	  .help = "As the agents have it. Only its families matter here." },
	{ "vnet.podNetworks", CONFIG_JSON, .help = "As the agents have it." },
	{ "spareAddresses", CONFIG_INT, "16",
	  "How many addresses of each family a node keeps beyond those of its pods.", 1, 255,
	  NULL },
	{ "batchSize", CONFIG_INT, "16", "A node's stock grows to a multiple of this.", 1, 255,
	  NULL },
	{ "resyncInterval", CONFIG_DURATION, "10m", "How often every NIC is read again.", 1000,
	  86400000, NULL },
	{},
};

static bool is_ours(const struct kube_node *node)
{
	enum resource_type type = resource_type_of(node_resource_id(node));
	const char *os = labels_get(&node->meta.labels, "kubernetes.io/os") ?: "linux";

	return (type == RESOURCE_INSTANCE || type == RESOURCE_VM) && strcmp(os, "linux") == 0;
}

static const char *node_label(const void *node, const char *key)
{
	return labels_get(&((const struct kube_object *)node)->labels, key);
}

static struct member *find_member(const struct fleet *fleet, const char *name)
{
	struct member *member;

	HASH_FIND_STR(fleet->members, name, member);
	return member;
}

static void drop_member(struct fleet *fleet, struct member *member)
{
	member_end_visit(member);
	HASH_DEL(fleet->members, member);
	kube_object_unref(&member->node->meta);
	free(member);
}

static void add_member(struct fleet *fleet, const struct kube_node *node,
		       const struct pod_network *network)
{
	const struct kube_pod *pod = store_first_pod_on(fleet->options.store, node->meta.name);
	struct member *member = calloc(1, sizeof(*member));

	if (!member) {
		log_errno(-ENOMEM, "cannot follow node %s", node->meta.name);
		return;
	}
	member->fleet = fleet;
	member->node = kube_as_node(kube_object_ref(&node->meta));
	member->network = network;
	for (; pod; pod = store_next_pod_on(pod))
		member->pods += kube_pod_holds_addresses(pod);
	member_start_over(member);
	HASH_ADD_KEYPTR(hh, fleet->members, node->meta.name, strlen(node->meta.name), member);
}

static void on_node(struct fleet *fleet, const char *name, const struct kube_node *node)
{
	struct member *member = find_member(fleet, name);
	const struct pod_network *network;
	const struct kube_node *old;

	if (!node || !is_ours(node)) {
		if (member)
			drop_member(fleet, member);
		return;
	}
	network = pod_networks_match(&fleet->networks, node_label, node);
	if (!member) {
		add_member(fleet, node, network);
		return;
	}
	/* A reimage shows as a reboot, and may have taken the addresses away. */
	old = member->node;
	if (old->meta.uid != node->meta.uid || old->boot_id != node->boot_id ||
	    old->provider_id != node->provider_id || member->network != network)
		member_start_over(member);
	member->network = network;
	member->node = kube_as_node(kube_object_ref(&node->meta));
	kube_object_unref(&old->meta);
}

static void count_pod(struct fleet *fleet, const struct kube_pod *pod, int change)
{
	struct member *member = pod ? find_member(fleet, pod->node) : NULL;

	if (member && kube_pod_holds_addresses(pod))
		member->pods += change;
}

static void on_change(void *context, const struct kube_object *old, const struct kube_object *new)
{
	const struct kube_object *either = new ?: old;

	if (kube_as_node(either))
		on_node(context, either->name, kube_as_node(new));
	count_pod(context, kube_as_pod(old), -1);
	count_pod(context, kube_as_pod(new), 1);
}

void fleet_tend(struct fleet *fleet)
{
	const char *no_token = arm_token_failure(fleet->options.arm);
	bool ready = arm_ready(fleet->options.arm);
	uint64_t now = monotonic_ms();
	struct member *member;

	/* Nodes that are short of addresses go before routine reads. */
	for (int round = 0; round < 2 && ready && now >= fleet->paused_until_ms; round++) {
		for (member = fleet->members; member; member = member->hh.next) {
			if (fleet->visiting < VISITS_MAX && member_wants_visit(member, now) &&
			    (round || member_is_short(member)))
				member_visit(member);
		}
	}
	for (member = fleet->members; member; member = member->hh.next) {
		if (!ready && *no_token && member_is_short(member)) {
			member_set_problem(member, ARM_DENIED, no_token);
			member->surveyed = true;
		}
		if (!fleet->options.dry_run && fleet->options.cluster->request_count < VISITS_MAX)
			member_publish(member, now);
	}
}

void fleet_forget(struct fleet *fleet)
{
	for (struct member *member = fleet->members; member; member = member->hh.next)
		member_start_over(member);
}

bool fleet_surveyed(const struct fleet *fleet, size_t *failures)
{
	*failures = 0;
	for (const struct member *member = fleet->members; member; member = member->hh.next) {
		if (!member->surveyed)
			return false;
		*failures += member->fault != ARM_OK;
	}
	return true;
}

void fleet_metrics(const struct fleet *fleet, struct metrics *metrics)
{
	unsigned int nodes[ARM_FAULT_COUNT] = {};
	unsigned int addresses = 0;

	for (const struct member *member = fleet->members; member; member = member->hh.next) {
		nodes[member->fault]++;
		addresses += member->known ? member->secondaries : 0;
	}
	metrics_gauge(metrics, "weft_azure_nodes", "Linux nodes that are Azure VMs.",
		      HASH_COUNT(fleet->members));
	metrics_gauge(metrics, "weft_azure_addresses", "Secondary addresses on their NICs.",
		      addresses);
	metrics_counter(metrics, "weft_azure_writes_total", "Writes that ARM accepted.",
			fleet->writes);
	metrics_family(metrics, "weft_azure_failing_nodes", METRIC_GAUGE,
		       "Nodes whose stock cannot grow.");
	for (enum arm_fault fault = ARM_DENIED; fault < ARM_FAULT_COUNT; fault++)
		metrics_sample(metrics, LABELS("reason", fault_reason(fault)), nodes[fault]);
	metrics_family(metrics, "weft_azure_reconciles_total", METRIC_COUNTER,
		       "Attempts to read a NIC and bring it up to need.");
	for (enum arm_fault fault = 0; fault < ARM_FAULT_COUNT; fault++)
		metrics_sample(metrics, LABELS("result", fault_reason(fault)),
			       fleet->visits[fault]);
}

int fleet_open(struct fleet **out, const struct fleet_options *options)
{
	struct fleet *fleet = *out = calloc(1, sizeof(*fleet));
	struct store_subscriber subscriber = { KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_POD), on_change,
					       NULL, fleet };
	const struct ip_prefix *ranges;
	struct parse_error error;

	if (!fleet || store_subscribe(options->store, &subscriber))
		return fail_errno(-ENOMEM, "cannot start");
	fleet->options = *options;
	fleet->spare = config_int(options->config, "spareAddresses");
	fleet->resync_ms = config_duration_ms(options->config, "resyncInterval");
	fleet->goal.batch = config_int(options->config, "batchSize");
	for (size_t i = config_prefixes(options->config, "podCIDRs", &ranges); i-- > 0;)
		fleet->goal.families |= 1u << prefix_family(&ranges[i]);
	if (!fleet->goal.families)
		return fail(-EINVAL, "podCIDRs is empty");

	if (pod_networks_parse(&fleet->networks, config_json(options->config, "vnet.podNetworks"),
			       &error))
		return fail(-EINVAL, "vnet.podNetworks: %s", error.message);
	for (size_t i = 0; i < fleet->networks.count; i++) {
		if (!*fleet->networks.items[i].subnet_id)
			return fail(-EINVAL,
				    "vnet.podNetworks: %s needs a subnetID, to find its NICs by",
				    fleet->networks.items[i].name);
	}
	return 0;
}

void fleet_close(struct fleet *fleet)
{
	while (fleet && fleet->members)
		drop_member(fleet, fleet->members);
	free(fleet);
}
