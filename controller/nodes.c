/* Which nodes there are and how many pods each has, and which of their NICs are synced next. */
#include "controller/nodes.h"

#include <errno.h>
#include <string.h>
#include <utlist.h>

#include "lib/http/metrics.h"
#include "controller/node.h"
#include "lib/base/log.h"

#define SYNCS_MAX 32 /* at one time */

const struct config_key nodes_keys[] = {
	{ "podCIDRs", CONFIG_PREFIXES, "10.224.0.0/16",
	  .help = "As the agents have it. IPv6 is refused, since a NIC has only one such address." },
	{ "vnet.podNetworks", CONFIG_JSON, .help = "As the agents have it." },
	{ "spareAddresses", CONFIG_INT, "16",
	  "How many addresses a node keeps beyond those of its pods.", .min = 1, .max = 255 },
	{ "batchSize", CONFIG_INT, "16",
	  "A node's number of addresses grows to a multiple of this.", .min = 1, .max = 255 },
	{ "releaseDelay", CONFIG_DURATION, "10m",
	  "How long a node has a surplus of addresses before it gives them back.", .min = 1000,
	  .max = 365 * 86400000LL },
	{ "resyncInterval", CONFIG_DURATION, "10m", "How often every NIC is read again.",
	  .min = 1000, .max = 86400000 },
	{},
};

static bool is_linux_azure_vm(const struct kube_node *object)
{
	enum resource_type type = resource_type_of(node_resource_id(object));
	const char *os = labels_get(&object->meta.labels, "kubernetes.io/os") ?: "linux";

	return (type == RESOURCE_INSTANCE || type == RESOURCE_VM) && strcmp(os, "linux") == 0;
}

static const char *node_label(const void *node, const char *key)
{
	return labels_get(&((const struct kube_object *)node)->labels, key);
}

static void drop_node(struct nodes *nodes, struct node *node)
{
	node_reset(node);
	hash_remove(&nodes->by_name, node);
	DL_DELETE(nodes->list, node);
	kube_object_unref(&node->object->meta);
	free(node);
}

static void add_node(struct nodes *nodes, const struct kube_node *object,
		     const struct pod_network *network)
{
	const struct kube_pod *pod = store_first_pod_on(nodes->options->store, object->meta.name);
	struct node *node = calloc(1, sizeof(*node));

	if (!node) {
		log_errno(-ENOMEM, "cannot follow node %s", object->meta.name);
		return;
	}
	node->nodes = nodes;
	node->object = kube_as_node(kube_object_ref(&object->meta));
	node->network = network;
	for (; pod; pod = store_next_pod_on(pod))
		node->pods += kube_pod_holds_addresses(pod);
	node_reset(node);
	node->name = object->meta.name;
	hash_add_string(&nodes->by_name, node, by_name, name);
	DL_APPEND(nodes->list, node);
}

static void on_node(struct nodes *nodes, const char *name, const struct kube_node *object)
{
	struct node *node = hash_find_string(&nodes->by_name, name);
	const struct pod_network *network;
	const struct kube_node *old;

	if (!object || !is_linux_azure_vm(object)) {
		if (node)
			drop_node(nodes, node);
		return;
	}
	network = pod_networks_match(&nodes->networks, node_label, object);
	if (!node) {
		add_node(nodes, object, network);
		return;
	}
	/* A reimage shows as a reboot, and may have taken the addresses away. */
	old = node->object;
	if (old->meta.uid != object->meta.uid || old->boot_id != object->boot_id ||
	    old->provider_id != object->provider_id || node->network != network)
		node_reset(node);
	node->network = network;
	node->object = kube_as_node(kube_object_ref(&object->meta));
	kube_object_unref(&old->meta);
}

static void count_pod(struct nodes *nodes, const struct kube_pod *pod, int change)
{
	struct node *node = pod ? hash_find_string(&nodes->by_name, pod->node) : NULL;

	if (node && kube_pod_holds_addresses(pod))
		node->pods += change;
}

/* The news is a lost address, or an answer that may be awaited or was meant for another leader. */
static void on_lease(struct nodes *nodes, const struct kube_lease *lease)
{
	struct node *node = hash_find_string(&nodes->by_name, lease->holder);

	if (node &&
	    (node->set_aside || node->sync || !node->request_id || node_reports_missing(node)))
		node->agent_wrote = true;
}

static void on_change(void *context, const struct kube_object *old, const struct kube_object *new)
{
	const struct kube_object *either = new ?: old;

	if (kube_as_node(either))
		on_node(context, either->name, kube_as_node(new));
	if (kube_as_lease(new))
		on_lease(context, kube_as_lease(new));
	count_pod(context, kube_as_pod(old), -1);
	count_pod(context, kube_as_pod(new), 1);
}

void nodes_reconcile(struct nodes *nodes)
{
	const char *no_token = arm_token_failure(nodes->options->arm);
	bool ready = arm_ready(nodes->options->arm);
	uint64_t now = monotonic_ms();
	struct node *node;

	/* Nodes that are short of addresses go before routine reads. */
	for (int round = 0; round < 2 && ready && now >= nodes->paused_until_ms; round++) {
		for (node = nodes->list; node; node = node->next) {
			if (nodes->running_syncs < SYNCS_MAX && node_needs_sync(node, now) &&
			    (round || node_is_short(node)))
				node_start_sync(node);
		}
	}
	for (node = nodes->list; node; node = node->next) {
		node_time_surplus(node, now);
		if (!ready && *no_token && node_is_short(node)) {
			node_set_problem(node, ARM_DENIED, no_token);
			node->checked = true;
		}
		if (!nodes->options->dry_run && nodes->options->session->requests.count < SYNCS_MAX)
			node_publish(node, now);
	}
}

void nodes_forget(struct nodes *nodes)
{
	for (struct node *node = nodes->list; node; node = node->next)
		node_reset(node);
}

bool nodes_all_checked(const struct nodes *nodes, size_t *failures)
{
	*failures = 0;
	for (const struct node *node = nodes->list; node; node = node->next) {
		if (!node->checked)
			return false;
		*failures += node->fault != ARM_OK;
	}
	return true;
}

void nodes_metrics(const struct nodes *nodes, struct metrics *metrics)
{
	unsigned int failing[ARM_FAULT_COUNT] = {};
	unsigned int addresses = 0;

	for (const struct node *node = nodes->list; node; node = node->next) {
		failing[node->fault]++;
		addresses += node->known ? node->secondaries : 0;
	}
	metrics_gauge(metrics, "weft_azure_nodes", "Linux nodes that are Azure VMs.",
		      nodes->by_name.count);
	metrics_gauge(metrics, "weft_azure_addresses", "Secondary addresses on their NICs.",
		      addresses);
	metrics_counter(metrics, "weft_azure_writes_total", "Writes that ARM accepted.",
			nodes->writes);
	metrics_family(metrics, "weft_azure_failing_nodes", METRIC_GAUGE,
		       "Nodes that cannot be given more addresses.");
	for (enum arm_fault fault = ARM_DENIED; fault < ARM_FAULT_COUNT; fault++)
		metrics_sample(metrics, LABELS("reason", fault_reason(fault)), failing[fault]);
	metrics_family(metrics, "weft_azure_reconciles_total", METRIC_COUNTER,
		       "Attempts to read a NIC and bring it up to need.");
	for (enum arm_fault fault = 0; fault < ARM_FAULT_COUNT; fault++)
		metrics_sample(metrics, LABELS("result", fault_reason(fault)), nodes->syncs[fault]);
}

int nodes_open(struct nodes **out, const struct nodes_options *options)
{
	struct nodes *nodes = *out = calloc(1, sizeof(*nodes));
	struct store_subscriber subscriber = { KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_POD) |
						       KUBE_BIT(KUBE_LEASE),
					       on_change, NULL, nodes };
	const struct ip_prefix *ranges;
	struct parse_error error;

	if (!nodes || store_subscribe(options->store, &subscriber))
		return fail_errno(-ENOMEM, "cannot start");
	nodes->options = options;
	nodes->spare = config_int(options->config, "spareAddresses");
	nodes->resync_ms = config_duration_ms(options->config, "resyncInterval");
	nodes->release_delay_ms = config_duration_ms(options->config, "releaseDelay");
	nodes->goal.batch = config_int(options->config, "batchSize");
	for (size_t i = config_prefixes(options->config, "podCIDRs", &ranges); i-- > 0;) {
		if (prefix_family(&ranges[i]) == FAMILY_V6)
			return fail(-EINVAL,
				    "podCIDRs has %s, but Azure gives a NIC only one IPv6 address, "
				    "which is the node's: remove the prefix, or use ipam: overlay",
				    prefix_text(&ranges[i]));
	}

	if (pod_networks_parse(&nodes->networks, config_json(options->config, "vnet.podNetworks"),
			       &error))
		return fail(-EINVAL, "vnet.podNetworks: %s", error.message);
	for (size_t i = 0; i < nodes->networks.count; i++) {
		if (!*nodes->networks.items[i].subnet_id)
			return fail(-EINVAL,
				    "vnet.podNetworks: %s needs a subnetID, to find its NICs by",
				    nodes->networks.items[i].name);
	}
	return 0;
}

void nodes_close(struct nodes *nodes)
{
	while (nodes && nodes->list)
		drop_node(nodes, nodes->list);
	free(nodes);
}
