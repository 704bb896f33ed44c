/*
 * A node needs an address for each pod that is bound to it, and some to spare. Its NIC is visited
 * when that need outgrows what was last seen there, when the node reboots or is made again, and
 * now and then in case something else took addresses away.
 */
#include "controller/node.h"

#include <string.h>

#include "lib/base/log.h"
#include "lib/base/text.h"

#define STOCK_KEY "weft.io/addresses"
#define STOCK_ERROR_KEY "weft.io/address-error"
#define PROVIDER_PREFIX "azure://"
#define RETRY_MIN_MS 1000
#define RETRY_MAX_MS 60000
#define RETRY_AFTER_MAX_S 3600
#define REPUBLISH_MS 1000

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

void member_end_visit(struct member *member)
{
	if (!member->visit)
		return;
	visit_free(take(member->visit));
	kube_object_unref(&take(member->visited)->meta);
	member->fleet->visiting--;
}

void member_start_over(struct member *member)
{
	member_end_visit(member);
	member->known = false;
	member->due_ms = member->backoff_ms = member->unassigned = 0;
	member->step_max = NIC_ADDRESSES_MAX;
	member->fault = ARM_OK;
	member->problem[0] = '\0';
}

/* ---- Results ---- */

void member_set_problem(struct member *member, enum arm_fault fault, const char *why)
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
	member_set_problem(member, ARM_OK, "");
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
			member_set_problem(member,
					   result->fault == ARM_BUSY ? ARM_FAILED : result->fault,
					   result->why.message);
	}
	/* Nothing but a fall in need, or the next resync, changes a full NIC's lot. */
	if (result->fault == ARM_LIMIT)
		member->due_ms = monotonic_ms() + fleet->resync_ms;
	member_end_visit(member);
}

static void on_published(void *context, const struct cluster_reply *reply)
{
	struct fleet *fleet = context;

	if (reply->error && !fleet->cannot_publish)
		log_warn("cannot annotate a Node: %s; trying again", reply->message);
	fleet->cannot_publish = reply->error;
}

/* The count tells the agent to read IMDS again, and the error goes into a failed ADD. */
void member_publish(struct member *member, uint64_t now)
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

bool member_is_short(const struct member *member)
{
	return !member->known || member->capacity < member->pods + member->fleet->spare;
}

bool member_wants_visit(const struct member *member, uint64_t now)
{
	if (member->visit || now < member->not_before_ms)
		return false;
	if (member->fleet->options.dry_run)
		return !member->surveyed;
	return now >= member->due_ms || member_is_short(member) != (member->fault == ARM_LIMIT);
}

void member_visit(struct member *member)
{
	const struct pod_network *network = member->network;
	struct fleet *fleet = member->fleet;
	struct visit_plan plan = { .resource_id = node_resource_id(member->node),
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
