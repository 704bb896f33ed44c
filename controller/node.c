/*
 * A node needs an address for each pod that is bound to it, and some to spare. Its NIC is synced
 * when that need outgrows what was last seen there, when the node reboots or is made again, when
 * a surplus has lasted, when its agent has news, and now and then in any case.
 */
#include "controller/node.h"

#include <string.h>
#include <sys/param.h>

#include "lib/base/backoff.h"
#include "lib/base/log.h"
#include "lib/base/text.h"

#define PROVIDER_PREFIX "azure://"
#define RETRY_MIN_MS 1000
#define RETRY_MAX_MS 60000
#define RETRY_AFTER_MAX_S 3600
#define REPUBLISH_MS 1000
#define LATE_WRITE_MS 600000
#define AGENT_GAP_MS 2000 /* so that no agent can use up ARM's rate limit */

static const struct {
	const char *reason;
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

const char *fault_reason(enum arm_fault fault)
{
	return faults[fault].reason;
}

const char *node_resource_id(const struct kube_node *node)
{
	size_t length = strlen(PROVIDER_PREFIX);

	return strncmp(node->provider_id, PROVIDER_PREFIX, length) ? ""
								   : node->provider_id + length;
}

void node_end_sync(struct node *node)
{
	if (!node->sync)
		return;
	nic_sync_free(take(node->sync));
	kube_object_unref(&take(node->syncing_object)->meta);
	node->nodes->running_syncs--;
}

/* ARM may still carry out a write that has timed out, or that another leader sent. */
static void expect_late_write(struct node *node)
{
	node->unsure_until_ms = monotonic_ms() + MIN(node->nodes->release_delay_ms, LATE_WRITE_MS);
}

void node_reset(struct node *node)
{
	node_end_sync(node);
	expect_late_write(node);
	node->known = false;
	node->due_ms = node->backoff_ms = 0;
	node->request_id = node->set_aside = node->release_ms = node->lost_since_ms = 0;
	free(take(node->requested));
	free(take(node->refused));
	node->step_max = NIC_ADDRESSES_MAX;
	node->fault = ARM_OK;
	node->problem[0] = '\0';
}

static unsigned int target_of(const struct node *node)
{
	return nic_target(node->pods + node->nodes->spare, node->nodes->goal.batch);
}

/* ---- Results ---- */

void node_set_problem(struct node *node, enum arm_fault fault, const char *why)
{
	const struct nodes_options *options = node->nodes->options;
	const char *name = node->name;
	char text[KUBE_EVENT_MESSAGE_MAX];

	/* Azure's messages carry times and request ids, so only another kind of fault is news. */
	if (fault == node->fault)
		return;
	node->fault = fault;
	node->problem[0] = '\0';
	if (fault == ARM_OK) {
		log_info("node %s has no problem now", name);
		return;
	}
	snprintf(node->problem, sizeof(node->problem), "%s: %s", faults[fault].summary,
		 text_escape((char[sizeof(struct parse_error)]){ 0 }, sizeof(struct parse_error),
			     why));
	log_warn("cannot add addresses to node %s: %s", name, node->problem);
	snprintf(text, sizeof(text), "Cannot add pod addresses: %s", node->problem);
	if (!options->dry_run)
		kube_record_event(options->session->recorder, &node->object->meta, KUBE_WARNING,
				  faults[fault].reason, text);
}

static void back_off(struct node *node, unsigned int retry_after_s)
{
	unsigned int delay_ms = backoff_double(&node->backoff_ms, RETRY_MIN_MS, RETRY_MAX_MS);

	node->due_ms = 0;
	node->not_before_ms = monotonic_ms() + backoff_jitter(delay_ms) + retry_after_s * 1000ULL;
}

static void print_plan(const struct node *node, const struct nic_sync_result *result)
{
	printf("%s: %u pods, %u addresses", node->name, node->pods, result->secondaries);
	if (result->change.added)
		printf("; would add %u", result->change.added);
	if (result->secondaries > target_of(node))
		printf("; %u are surplus", result->secondaries - target_of(node));
	if (result->change.regrouped)
		printf("; would set the security group");
	putchar('\n');
}

static void note_success(struct node *node, const struct nic_sync_result *result)
{
	uint64_t resync_ms = node->nodes->resync_ms;

	if (result->wrote) {
		/* Read it back at once. If writes keep having no effect, the back-off grows. */
		if (*result->found.reclaimed.text)
			log_info("gave node %s its addresses back", node->name);
		else if (result->found.removed)
			log_info("removed %u addresses from node %s", result->found.removed,
				 node->name);
		else
			log_info("added %u addresses to node %s", result->change.added, node->name);
		back_off(node, 0);
		if (node->backoff_ms == RETRY_MIN_MS)
			node->not_before_ms = 0;
		return;
	}
	node->backoff_ms = 0;
	node->step_max = NIC_ADDRESSES_MAX;
	node->due_ms = monotonic_ms() + resync_ms - arc4random_uniform(resync_ms / 4);
	node_set_problem(node, ARM_OK, "");
	if (node->nodes->options->dry_run)
		print_plan(node, result);
}

static void use_addresses(struct node *node, const struct nic_sync_result *result)
{
	bool settled = !result->wrote && (result->fault == ARM_OK || result->fault == ARM_LIMIT);

	/* The request stands while a removal may be under way, and until it has been read back. */
	if (!result->found.removed)
		node_update_request(node, &result->found);
	else if (result->fault == ARM_FAILED)
		expect_late_write(node);
	if (settled || result->fault != ARM_OK)
		node_handle_losses(node, result->found.held.text, settled);
}

static void on_synced(void *context, const struct nic_sync_result *result)
{
	struct node *node = context;
	struct nodes *nodes = node->nodes;
	unsigned int wait_s = MIN(result->retry_after_s, RETRY_AFTER_MAX_S);

	nodes->syncs[result->fault]++;
	nodes->writes += result->wrote;
	node->checked = result->fault != ARM_BUSY;
	if (result->counted) {
		if (result->secondaries != node->secondaries)
			node->backoff_ms = 0;
		node->known = true;
		node->secondaries = result->secondaries;
	}
	if (result->throttles_all)
		nodes->paused_until_ms = monotonic_ms() + wait_s * 1000ULL;
	if (result->fault == ARM_SUBNET_FULL) {
		/* A smaller number of addresses may still fit. */
		node->step_max = result->change.added / 2 ?: 1;
		node->backoff_ms = result->change.added > 1 ? 0 : node->backoff_ms;
	}

	if (result->fault == ARM_OK) {
		note_success(node, result);
	} else if (*result->refused.text) {
		/* The others are asked for at once, before Azure gives them to someone else. */
		log_info("node %s cannot have an address back: %s", node->name,
			 result->why.message);
		node_note_refused(node, result->refused.text);
		node->due_ms = 0;
	} else {
		back_off(node, wait_s);
		/* Busy for a minute is a failure like any other. */
		if (result->fault != ARM_BUSY || node->backoff_ms == RETRY_MAX_MS)
			node_set_problem(node,
					 result->fault == ARM_BUSY ? ARM_FAILED : result->fault,
					 result->why.message);
	}
	/* A full NIC is left alone until the need falls or the next resync is due. */
	if (result->fault == ARM_LIMIT)
		node->due_ms = monotonic_ms() + nodes->resync_ms;
	if (result->listed && !nodes->options->dry_run)
		use_addresses(node, result);
	node_end_sync(node);
}

static void on_published(void *context, const struct kube_reply *reply)
{
	struct nodes *nodes = context;

	if (reply->error && !nodes->cannot_publish)
		log_warn("cannot annotate a Node: %s; trying again", reply->message);
	nodes->cannot_publish = reply->error;
}

static bool is_published(const struct node *node, const char *count)
{
	const struct labels *shown = &node->object->meta.annotations;

	if (!node->known && !node->fault)
		return true;
	return (!node->known || strcmp(labels_get(shown, ADDRESS_COUNT_KEY) ?: "", count) == 0) &&
	       strcmp(labels_get(shown, ADDRESS_ERROR_KEY) ?: "", node->problem) == 0 &&
	       (!node->request_id ||
		release_equal(node_request(node), release_read(&node->object->meta)));
}

/* The count tells the agent to read IMDS again, and the error goes into a failed ADD. */
void node_publish(struct node *node, uint64_t now)
{
	AUTO(cJSON_Delete) cJSON *patch = NULL;
	AUTO(free) char *path = NULL;
	cJSON *annotations;
	char count[12];

	snprintf(count, sizeof(count), "%u", node->secondaries);
	if (now - node->published_ms < REPUBLISH_MS || is_published(node, count))
		return;

	node->published_ms = now;
	patch = cJSON_CreateObject();
	annotations =
		cJSON_AddObjectToObject(cJSON_AddObjectToObject(patch, "metadata"), "annotations");
	if (node->known)
		cJSON_AddStringToObject(annotations, ADDRESS_COUNT_KEY, count);
	if (node->fault)
		cJSON_AddStringToObject(annotations, ADDRESS_ERROR_KEY, node->problem);
	else
		cJSON_AddNullToObject(annotations, ADDRESS_ERROR_KEY);
	if (node->request_id && !release_write(annotations, node_request(node)))
		return;
	path = kube_path(KUBE_NODE, NULL, node->name);
	kube_requests_send(&node->nodes->options->session->requests, "PATCH", path, patch,
			   KUBE_NODE, on_published, node->nodes);
}

/* ---- Syncs ---- */

bool node_is_short(const struct node *node)
{
	return !node->known ||
	       node->secondaries < node->pods + node->nodes->spare + node->set_aside;
}

void node_time_surplus(struct node *node, uint64_t now)
{
	if (!node->known || node->secondaries <= target_of(node))
		node->release_ms = 0;
	else if (!node->release_ms)
		node->release_ms = now + node->nodes->release_delay_ms;
}

bool node_needs_sync(const struct node *node, uint64_t now)
{
	if (node->sync || now < node->not_before_ms)
		return false;
	if (node->nodes->options->dry_run)
		return !node->checked;
	if (node->started_ms < node->release_ms && now >= node->release_ms)
		return true;
	if (node->set_aside && node->started_ms < node->unsure_until_ms &&
	    now >= node->unsure_until_ms)
		return true;
	if (node->agent_wrote && now - node->started_ms >= AGENT_GAP_MS)
		return true;
	/* A shortage calls for a sync. If the NIC is full, the end of the shortage does. */
	return now >= node->due_ms || node_is_short(node) != (node->fault == ARM_LIMIT);
}

void node_start_sync(struct node *node)
{
	const struct pod_network *network = node->network;
	struct nodes *nodes = node->nodes;
	struct nic_sync_plan plan = { .resource_id = node_resource_id(node->object),
				      .subnet_id = network ? network->subnet_id : "",
				      .goal = nodes->goal,
				      .may_write_until_ms = nodes->options->may_write_until_ms,
				      .dry_run = nodes->options->dry_run,
				      .on_done = on_synced,
				      .context = node };

	node->started_ms = monotonic_ms();
	node->agent_wrote = false;
	if (!node_reports_missing(node))
		node->lost_since_ms = 0;
	node_describe_usage(node, &plan.usage);
	plan.needs_addresses =
		plan.usage.may_release || *plan.usage.requested.text || node_reports_missing(node);
	plan.goal.need = node->pods + nodes->spare;
	plan.goal.step_max = node->step_max;
	plan.goal.security_group_id = network ? network->security_group_id : "";
	if (nic_sync_start(&node->sync, nodes->options->base, nodes->options->arm, &plan))
		return;
	node->syncing_object = kube_as_node(kube_object_ref(&node->object->meta));
	nodes->running_syncs++;
}
