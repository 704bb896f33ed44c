/* Overlay blocks: follows Nodes and Leases, and carries out the plan one write at a time. */
#include <errno.h>
#include <string.h>

#include "agent/cluster/cluster.h"
#include "agent/core/reconciler.h"
#include "agent/host/host.h"
#include "agent/ipam/claim.h"
#include "agent/ipam/plan.h"
#include "agent/ipam/source.h"
#include "lib/base/backoff.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"

/* Pods too, because their published addresses must not be handed out. */
#define NEEDED_KINDS (KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_LEASE) | KUBE_BIT(KUBE_POD))

/* Losing a race for a block is ordinary, so these many tries in a row follow at once. */
#define CONFLICTS_WITHOUT_PAUSE 32
#define BACKOFF_MIN_MS 250
#define BACKOFF_MAX_MS 15000

struct overlay {
	struct agent *agent;
	struct plan_input input;
	struct plan plan;
	struct pod_address_check pod_check;
	supply_publish_fn *publish;
	struct reconciler *reconciler;
	struct event *pause_over;
	bool synced;
	bool store_changed; /* in the present batch, in a field that the plan depends on */
	size_t block_count[FAMILY_COUNT]; /* in the last plan */

	/* The write in flight, or the pause after it failed. */
	bool busy;
	enum plan_action action;
	char name[CLAIM_NAME_SIZE];

	unsigned int conflicts;
	unsigned int backoff_ms;
	char failure[SUPPLY_TEXT_SIZE]; /* of the last write; empty if it succeeded */
};

static void mark(struct overlay *overlay)
{
	reconciler_mark(overlay->reconciler);
}

static void resume(struct overlay *overlay)
{
	overlay->busy = false;
	mark(overlay);
}

static void on_pause_over(evutil_socket_t fd, short what, void *context)
{
	resume(context);
}

static void back_off(struct overlay *overlay, const char *cause)
{
	unsigned int delay_ms =
		backoff_double(&overlay->backoff_ms, BACKOFF_MIN_MS, BACKOFF_MAX_MS);

	snprintf(overlay->failure, sizeof(overlay->failure), "cannot write the Lease %s: %s",
		 overlay->name, cause);
	timer_arm(overlay->pause_over, delay_ms / 2 + backoff_jitter(delay_ms));
	mark(overlay);
}

static void on_reread(void *context, const struct kube_reply *reply)
{
	resume(context);
}

static void on_written(void *context, const struct kube_reply *reply)
{
	struct overlay *overlay = context;
	bool conflict = reply->error == -EEXIST || reply->error == -ENOENT;

	if (!reply->error) {
		log_info("%s the Lease %s", overlay->action == PLAN_DELETE ? "gave up" : "claimed",
			 overlay->name);
		overlay->conflicts = overlay->backoff_ms = 0;
		overlay->failure[0] = '\0';
		resume(overlay);
		return;
	}

	/* The Lease that won may even be this node's, from a write whose answer was lost. */
	if (conflict && ++overlay->conflicts <= CONFLICTS_WITHOUT_PAUSE &&
	    !cluster_get(overlay->agent->cluster, KUBE_LEASE, overlay->input.lease_namespace,
			 overlay->name, on_reread, overlay))
		return;
	back_off(overlay, reply->message);
}

static int write_lease(struct overlay *overlay)
{
	struct kube_requests *requests = &cluster_session(overlay->agent->cluster)->requests;
	const struct plan_input *input = &overlay->input;
	const struct plan *plan = &overlay->plan;
	AUTO(free)
	char *path =
		kube_path(KUBE_LEASE, input->lease_namespace, plan->lease ? overlay->name : NULL);
	AUTO(cJSON_Delete) cJSON *body = NULL;

	if (plan->action == PLAN_DELETE)
		body = claim_delete_options(plan->lease);
	else
		body = claim_to_lease(store_node(input->store, input->node_name),
				      &input->family[plan->family].range,
				      input->family[plan->family].block_length, plan->index,
				      plan->lease);
	if (!body)
		return -ENOMEM;
	if (plan->action == PLAN_DELETE)
		return kube_requests_send(requests, "DELETE", path, body, KUBE_NO_REPLY, on_written,
					  overlay);
	return kube_requests_send(requests, plan->lease ? "PUT" : "POST", path, body, KUBE_LEASE,
				  on_written, overlay);
}

static void start_write(struct overlay *overlay)
{
	int err;

	overlay->busy = true;
	overlay->action = overlay->plan.action;
	claim_name(overlay->name, overlay->plan.family, overlay->plan.index);
	err = write_lease(overlay);
	if (err)
		back_off(overlay, strerror(-err));
}

/* Goes by the plan, not by replies: a write may succeed although its answer is lost. */
static bool clear_met_requests(struct overlay *overlay)
{
	const struct prefix_list *blocks = &overlay->plan.supply.blocks;
	size_t count[FAMILY_COUNT] = {};
	bool met = false;

	for (size_t i = 0; i < blocks->count; i++)
		count[prefix_family(&blocks->items[i])]++;
	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		if (count[family] > overlay->block_count[family] &&
		    overlay->input.family[family].wants_more) {
			overlay->input.family[family].wants_more = false;
			met = true;
		}
		overlay->block_count[family] = count[family];
	}
	return met;
}

static int step(void *context, uint64_t deadline_ns)
{
	struct overlay *overlay = context;
	struct plan *plan = &overlay->plan;
	struct supply_problem *problem;

	if (!overlay->synced)
		return RECONCILE_DONE;
	plan_make(&overlay->input, plan);
	if (clear_met_requests(overlay))
		plan_make(&overlay->input, plan);

	problem = &plan->supply.family[plan->family].problem;
	if (plan->action == PLAN_NOTHING) {
		overlay->failure[0] = '\0';
	} else if (overlay->failure[0] && !problem->reason) {
		problem->reason = "BlockClaimFailed";
		problem->remedy = "Check that the agent can reach the API server and write Leases.";
		memcpy(problem->text, overlay->failure, sizeof(problem->text));
	}
	if (plan->action != PLAN_NOTHING && !overlay->busy)
		start_write(overlay);
	overlay->publish(overlay->agent->ipam, &plan->supply);
	return RECONCILE_DONE;
}

static bool node_matters(const struct overlay *overlay, const struct kube_node *old,
			 const struct kube_node *new)
{
	const struct kube_node *node = new ? new : old;

	if ((old ? old->pod_cidrs : NULL) != (new ? new->pod_cidrs : NULL))
		return true;
	return strcmp(node->meta.name, overlay->input.node_name) == 0;
}

static void on_change(void *context, const struct kube_object *old, const struct kube_object *new)
{
	struct overlay *overlay = context;
	enum kube_kind kind = (new ? new : old)->kind;

	if (kind == KUBE_LEASE || node_matters(overlay, kube_as_node(old), kube_as_node(new)))
		overlay->store_changed = true;
}

static void on_batch(void *context)
{
	struct overlay *overlay = context;

	if (!store_synced(overlay->input.store, NEEDED_KINDS) ||
	    (overlay->synced && !overlay->store_changed))
		return;
	overlay->synced = true;
	overlay->store_changed = false;
	mark(overlay);
}

static void overlay_want(void *source, enum family family, bool more)
{
	struct overlay *overlay = source;

	if (overlay->input.family[family].wants_more == more)
		return;
	overlay->input.family[family].wants_more = more;
	mark(overlay);
}

static bool is_host_addr(const struct ip_addr *addr, void *context)
{
	return !addr_is_unset(addr) && host_has_addr(context, addr);
}

static int read_ranges(struct plan_input *input, const struct config *config)
{
	const struct ip_prefix *ranges;
	size_t count = config_prefixes(config, "podCIDRs", &ranges);

	if (!count)
		return fail(-EINVAL, "podCIDRs: the overlay needs a range");
	for (size_t i = 0; i < count; i++) {
		enum family family = prefix_family(&ranges[i]);
		unsigned int length = config_int(config, family == FAMILY_V4 ? "blockSize.ipv4"
									     : "blockSize.ipv6");

		if (input->family[family].configured)
			return fail(-EINVAL, "podCIDRs: %s is a second %s range; give one at most",
				    prefix_text(&ranges[i]), family_name(family));
		input->family[family].configured = true;
		input->family[family].range = ranges[i];
		input->family[family].block_length =
			length > prefix_length(&ranges[i]) ? length : prefix_length(&ranges[i]);
	}
	return 0;
}

static int overlay_check(const struct config *config)
{
	struct plan_input input = {};

	return read_ranges(&input, config);
}

static void overlay_close(void *source)
{
	struct overlay *overlay = source;

	store_check_pod_addresses(overlay->agent->store, NULL);
	store_unsubscribe(overlay->agent->store, overlay);
	cluster_cancel(overlay->agent->cluster, overlay);
	timer_free(overlay->pause_over);
	free(overlay);
}
DEFINE_AUTO(struct overlay *, overlay_close)

static int overlay_open(void **out, struct agent *agent, const struct pool *pool,
			supply_publish_fn *publish)
{
	static const struct reconciler_ops ops = { .name = "address blocks", .step = step };
	AUTO(overlay_close) struct overlay *overlay = calloc(1, sizeof(*overlay));
	const struct store_subscriber subscriber = {
		.kinds = KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_LEASE),
		.on_change = on_change,
		.on_batch = on_batch,
		.context = overlay,
	};
	int err;

	if (!overlay)
		return fail_errno(-ENOMEM, "cannot follow the overlay's blocks");
	overlay->agent = agent;
	overlay->publish = publish;
	overlay->input.store = agent->store;
	overlay->input.pool = pool;
	overlay->input.is_host_addr = is_host_addr;
	overlay->input.context = agent->host;
	overlay->input.node_name = agent->node_name;
	/* A block that this node chose for itself might be one of the old plugin's. */
	if (cluster_has_api(agent->cluster) && !config_bool(agent->config, "migration.enabled"))
		overlay->input.lease_namespace = cluster_session(agent->cluster)->namespace;
	err = read_ranges(&overlay->input, agent->config);
	if (err)
		return err;

	/* The old plugin may keep its blocks where Weft cannot read them, so its Pods count. */
	overlay->pod_check = (struct pod_address_check){ plan_pod_may_have, &overlay->input };
	if (config_bool(agent->config, "migration.enabled"))
		store_need_all_pods(agent->store, POD_NEED_MIGRATION, true);
	else
		store_check_pod_addresses(agent->store, &overlay->pod_check);

	overlay->pause_over = evtimer_new(agent->base, on_pause_over, overlay);
	if (!overlay->pause_over || reconciler_new(&overlay->reconciler, agent, &ops, overlay) ||
	    store_subscribe(agent->store, &subscriber))
		return fail_errno(-ENOMEM, "cannot follow the overlay's blocks");
	on_batch(overlay);
	*out = take(overlay);
	return 0;
}

const struct ipam_source overlay_source = {
	.check = overlay_check,
	.open = overlay_open,
	.close = overlay_close,
	.want = overlay_want,
	.unit = "address block",
	.awaited = "claiming one",
	.remedy_when_full = "Lower the kubelet's maxPods, or use larger blocks.",
};
