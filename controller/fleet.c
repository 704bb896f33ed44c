/*
 * A node needs an address for each pod that is bound to it, and some to spare. Its NIC is visited
 * when that need outgrows what was last seen there, when the node reboots or is made again, and
 * now and then in case something else took addresses away.
 */
#include "controller/fleet.h"

#include <errno.h>
#include <string.h>
#include <uthash.h>

#include "agent/api/metrics.h"
#include "controller/visit.h"
#include "lib/log.h"
#include "lib/pod_network.h"
#include "lib/text.h"

#define STOCK_KEY "weft.io/addresses"
#define STOCK_ERROR_KEY "weft.io/address-error"
#define PROVIDER_PREFIX "azure://"
#define VISITS_MAX 32
#define RETRY_MIN_MS 1000
#define RETRY_MAX_MS 60000
#define RETRY_AFTER_MAX_S 3600
#define REPUBLISH_MS 1000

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

static const struct {
	const char *reason; /* of the Event, and the metrics' label */
	const char *summary;
} faults[ARM_FAULT_COUNT] = {
	[ARM_OK] = { "Succeeded", "" },
	[ARM_BUSY] = { "Busy", "" },
	[ARM_DENIED] = { "AzureAccessDenied", "Azure denied access to the NIC" },
	[ARM_SUBNET_FULL] = { "SubnetFull", "the subnet is full" },
	[ARM_LIMIT] = { "AddressLimitReached", "the NIC is full" },
	[ARM_NO_NIC] = { "PodNICMissing", "the node has no NIC for its pods" },
	[ARM_FAILED] = { "AzureRequestFailed", "a request to Azure failed" },
};

struct member {
	struct fleet *fleet;
	const struct kube_node *node;
	const struct kube_node *visited; /* keeps the visit's strings */
	const struct pod_network *network;
	struct visit *visit;
	unsigned int pods;

	bool known; /* the next two are */
	unsigned int secondaries;
	unsigned int capacity;
	unsigned int step_max;
	unsigned int unassigned;
	enum arm_fault fault;
	char problem[320];

	uint64_t due_ms;
	uint64_t not_before_ms;
	uint64_t published_ms;
	unsigned int backoff_ms;
	bool surveyed;
	UT_hash_handle hh;
};

struct fleet {
	struct fleet_options options;
	struct pod_networks networks;
	struct nic_goal goal;
	unsigned int spare;
	uint64_t resync_ms;
	struct member *members;
	unsigned int visiting;
	uint64_t paused_until_ms;
	uint64_t visits[ARM_FAULT_COUNT];
	uint64_t writes;
	bool cannot_publish;
};

static const char *resource_id(const struct kube_node *node)
{
	size_t length = strlen(PROVIDER_PREFIX);

	return strncmp(node->provider_id, PROVIDER_PREFIX, length) ? ""
								   : node->provider_id + length;
}

static bool is_ours(const struct kube_node *node)
{
	enum resource_type type = resource_type_of(resource_id(node));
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

static void end_visit(struct member *member)
{
	if (!member->visit)
		return;
	visit_free(take(member->visit));
	kube_object_unref(&take(member->visited)->meta);
	member->fleet->visiting--;
}

static void start_over(struct member *member)
{
	end_visit(member);
	member->known = false;
	member->due_ms = member->backoff_ms = member->unassigned = 0;
	member->step_max = NIC_ADDRESSES_MAX;
	member->fault = ARM_OK;
	member->problem[0] = '\0';
}

static void drop_member(struct fleet *fleet, struct member *member)
{
	end_visit(member);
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
	start_over(member);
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
		start_over(member);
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

/* ---- Results ---- */

static void set_problem(struct member *member, enum arm_fault fault, const char *why)
{
	const struct fleet_options *options = &member->fleet->options;
	const char *name = member->node->meta.name;

	/* Azure's messages carry times and request ids, so only another kind of fault is news. */
	if (fault == member->fault)
		return;
	member->fault = fault;
	member->problem[0] = '\0';
	if (fault == ARM_OK) {
		log_info("node %s has no problem now", name);
		return;
	}
	snprintf(member->problem, sizeof(member->problem), "%s: %s", faults[fault].summary,
		 text_escape((char[sizeof(struct parse_error)]){ 0 }, sizeof(struct parse_error),
			     why));
	log_warn("cannot add addresses to node %s: %s", name, member->problem);
	if (!options->dry_run)
		cluster_event(options->cluster, &member->node->meta, KUBE_WARNING,
			      faults[fault].reason, "Cannot add pod addresses: %s",
			      member->problem);
}

static void back_off(struct member *member, unsigned int retry_after_s)
{
	unsigned int doubled = member->backoff_ms * 2 ?: RETRY_MIN_MS;

	member->backoff_ms = doubled < RETRY_MAX_MS ? doubled : RETRY_MAX_MS;
	member->due_ms = 0;
	member->not_before_ms = monotonic_ms() + member->backoff_ms / 2 +
				arc4random_uniform(member->backoff_ms / 2) +
				retry_after_s * 1000ULL;
}

static void print_plan(const struct member *member, const struct visit_result *result)
{
	printf("%s: %u pods, %u addresses", member->node->meta.name, member->pods,
	       result->secondaries);
	if (result->change.added)
		printf("; would add %u", result->change.added);
	if (result->change.regrouped)
		printf("; would set the security group");
	putchar('\n');
}

static void note_success(struct member *member, const struct visit_result *result)
{
	uint64_t resync_ms = member->fleet->resync_ms;

	member->unassigned = 0;
	if (result->wrote) {
		/* It is read again to learn what is there, but not in a loop if nothing stuck. */
		log_info("added %u addresses to node %s", result->change.added,
			 member->node->meta.name);
		back_off(member, 0);
		if (member->backoff_ms == RETRY_MIN_MS)
			member->not_before_ms = 0;
		return;
	}
	member->backoff_ms = 0;
	member->step_max = NIC_ADDRESSES_MAX;
	member->due_ms = monotonic_ms() + resync_ms - arc4random_uniform(resync_ms / 4);
	set_problem(member, ARM_OK, "");
	if (member->fleet->options.dry_run)
		print_plan(member, result);
}

static void on_visited(void *context, const struct visit_result *result)
{
	struct member *member = context;
	struct fleet *fleet = member->fleet;
	unsigned int wait_s = result->retry_after_s < RETRY_AFTER_MAX_S ? result->retry_after_s
									: RETRY_AFTER_MAX_S;

	fleet->visits[result->fault]++;
	fleet->writes += result->wrote;
	member->surveyed = result->fault != ARM_BUSY;
	if (result->counted) {
		if (result->secondaries > member->secondaries)
			member->backoff_ms = 0;
		member->known = true;
		member->secondaries = result->secondaries;
		member->capacity = result->pods;
	}
	if (result->throttles_all)
		fleet->paused_until_ms = monotonic_ms() + wait_s * 1000ULL;
	if (result->fault == ARM_SUBNET_FULL) {
		/* Fewer may still fit. */
		member->step_max = result->change.step / 2 ?: 1;
		member->unassigned = result->wrote ? result->change.added : member->unassigned;
		member->backoff_ms = result->change.step > 1 ? 0 : member->backoff_ms;
	} else if (result->wrote || (result->counted && result->fault == ARM_FAILED)) {
		/* The write may have taken effect, and then the last ipconfigs are real ones. */
		member->unassigned = 0;
	}

	if (result->fault == ARM_OK) {
		note_success(member, result);
	} else {
		back_off(member, wait_s);
		/* Busy for a minute is a failure like any other. */
		if (result->fault != ARM_BUSY || member->backoff_ms == RETRY_MAX_MS)
			set_problem(member, result->fault == ARM_BUSY ? ARM_FAILED : result->fault,
				    result->why.message);
	}
	/* Nothing but a fall in need, or the next resync, changes a full NIC's lot. */
	if (result->fault == ARM_LIMIT)
		member->due_ms = monotonic_ms() + fleet->resync_ms;
	end_visit(member);
}

static void on_published(void *context, const struct cluster_reply *reply)
{
	struct fleet *fleet = context;

	if (reply->error && !fleet->cannot_publish)
		log_warn("cannot annotate a Node: %s; trying again", reply->message);
	fleet->cannot_publish = reply->error;
}

/* The count tells the agent to read IMDS again, and the error goes into a failed ADD. */
static void publish(struct member *member, uint64_t now)
{
	const struct labels *shown = &member->node->meta.annotations;
	AUTO(cJSON_Delete) cJSON *patch = NULL;
	AUTO(free) char *path = NULL;
	cJSON *annotations;
	char count[12];

	snprintf(count, sizeof(count), "%u", member->secondaries);
	if ((!member->known && !member->fault) || now - member->published_ms < REPUBLISH_MS ||
	    ((!member->known || strcmp(labels_get(shown, STOCK_KEY) ?: "", count) == 0) &&
	     strcmp(labels_get(shown, STOCK_ERROR_KEY) ?: "", member->problem) == 0))
		return;

	member->published_ms = now;
	patch = cJSON_CreateObject();
	annotations =
		cJSON_AddObjectToObject(cJSON_AddObjectToObject(patch, "metadata"), "annotations");
	if (member->known)
		cJSON_AddStringToObject(annotations, STOCK_KEY, count);
	if (member->fault)
		cJSON_AddStringToObject(annotations, STOCK_ERROR_KEY, member->problem);
	else
		cJSON_AddNullToObject(annotations, STOCK_ERROR_KEY);
	path = kube_path(KUBE_NODE, NULL, member->node->meta.name);
	request_send(member->fleet->options.cluster, "PATCH", path, patch, KUBE_NODE, on_published,
		     member->fleet);
}

/* ---- Visits ---- */

static bool is_short(const struct member *member)
{
	return !member->known || member->capacity < member->pods + member->fleet->spare;
}

static bool wants_visit(const struct member *member, uint64_t now)
{
	if (member->visit || now < member->not_before_ms)
		return false;
	if (member->fleet->options.dry_run)
		return !member->surveyed;
	return now >= member->due_ms || is_short(member) != (member->fault == ARM_LIMIT);
}

static void visit(struct member *member)
{
	const struct pod_network *network = member->network;
	struct fleet *fleet = member->fleet;
	struct visit_plan plan = { .resource_id = resource_id(member->node),
				   .subnet_id = network ? network->subnet_id : "",
				   .goal = fleet->goal,
				   .unassigned = member->unassigned,
				   .may_write_until_ms = fleet->options.may_write_until_ms,
				   .dry_run = fleet->options.dry_run,
				   .on_done = on_visited,
				   .context = member };

	plan.goal.need = member->pods + fleet->spare;
	plan.goal.step_max = member->step_max;
	plan.goal.security_group_id = network ? network->security_group_id : "";
	if (visit_start(&member->visit, fleet->options.cluster->base, fleet->options.arm, &plan))
		return;
	member->visited = kube_as_node(kube_object_ref(&member->node->meta));
	fleet->visiting++;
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
			if (fleet->visiting < VISITS_MAX && wants_visit(member, now) &&
			    (round || is_short(member)))
				visit(member);
		}
	}
	for (member = fleet->members; member; member = member->hh.next) {
		if (!ready && *no_token && is_short(member)) {
			set_problem(member, ARM_DENIED, no_token);
			member->surveyed = true;
		}
		if (!fleet->options.dry_run && fleet->options.cluster->request_count < VISITS_MAX)
			publish(member, now);
	}
}

void fleet_forget(struct fleet *fleet)
{
	for (struct member *member = fleet->members; member; member = member->hh.next)
		start_over(member);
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
		metrics_sample(metrics, LABELS("reason", faults[fault].reason), nodes[fault]);
	metrics_family(metrics, "weft_azure_reconciles_total", METRIC_COUNTER,
		       "Attempts to read a NIC and bring it up to need.");
	for (enum arm_fault fault = 0; fault < ARM_FAULT_COUNT; fault++)
		metrics_sample(metrics, LABELS("result", faults[fault].reason),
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
