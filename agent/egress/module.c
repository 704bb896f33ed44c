/*
 * The egress gateway module applies CiliumEgressGatewayPolicies: for this node's pods, and as a
 * gateway for any node's. Until the cluster has been read, an earlier agent's tables stay as they
 * are.
 */
#include <errno.h>
#include <string.h>

#include "agent/egress/internal.h"
#include "agent/fabric/tunnel.h"
#include "agent/host/host.h"
#include "agent/policy/leftovers.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"
#include "lib/http/metrics.h"

#define KINDS                                                                            \
	(KUBE_BIT(KUBE_EGRESS_POLICY) | KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_NAMESPACE) | \
	 KUBE_BIT(KUBE_POD))

#define LOAD_POLL_MS 10
#define LEFTOVERS_MARKER "egress-leftovers"

static const struct config_key keys[] = {
	{ "egressGateway.enabled", CONFIG_BOOL, "true",
	  .help = "Apply CiliumEgressGatewayPolicies. If false, the pods that they select leave by their own nodes. Unless this is set, an upgrade from a release that ignored them goes on ignoring them until the cluster has none." },
	{},
};

static const char *const health_names[] = {
	[EGRESS_SILENT] = "silent",
	[EGRESS_UNPROBED] = "unprobed",
	[EGRESS_ANSWERS] = "answers",
};

static bool is_idle(const struct egress *egress)
{
	return !egress->pods.count && !store_count(egress->agent->store, KUBE_EGRESS_POLICY);
}

static void mark_pod(struct egress *egress, uint32_t ifindex)
{
	must(array_push(egress->marked.items, egress->marked.count, ifindex));
	reconciler_mark(egress->reconciler);
}

static int compare_ifindexes(const void *a, const void *b)
{
	return ORDER(*(const uint32_t *)a, *(const uint32_t *)b);
}

/* Those that have gone are applied first, which frees their room. */
static void mark_all_pods(struct egress *egress)
{
	const struct endpoint *each = NULL;

	while ((each = endpoint_next(egress->agent->endpoints, each)))
		if (!is_idle(egress) || each->value.flags & ENDPOINT_EGRESS_CLOSED)
			mark_pod(egress, each->value.ifindex);
	array_sort_unique(egress->marked.items, egress->marked.count, compare_ifindexes);
	for (size_t i = 0; i < egress->pods.count; i++)
		if (!endpoint_by_ifindex(egress->agent->endpoints, egress->pods.items[i].ifindex))
			mark_pod(egress, egress->pods.items[i].ifindex);
}

static void mark_plans(void *context)
{
	struct egress *egress = context;

	egress->plans_stale = true;
	reconciler_mark(egress->reconciler);
}

static void on_load_timer(evutil_socket_t fd, short what, void *egress)
{
	mark_plans(egress);
}

/* The programs get the code for gateways with the first policy. ADDs wait until they have it. */
static void load_programs(struct egress *egress)
{
	struct datapath *datapath = egress->agent->datapath;
	bool needed =
		!egress->view.disabled && store_count(egress->agent->store, KUBE_EGRESS_POLICY);
	int err = needed || egress->load_error == -EINPROGRESS
			  ? datapath_include(datapath, FEATURE_EGRESS_GATEWAY)
			  : 0;

	if (err == -EINPROGRESS)
		timer_arm(egress->load_timer, LOAD_POLL_MS);
	else if (err)
		log_errno(err, "cannot load the programs for egress gateways");
	egress->load_error = err;
}

/* With VNet addresses the tunnel's device exists only while there are policies. */
static void update_gateways(struct egress *egress)
{
	int err;

	if (egress->plans_stale) {
		plans_rebuild(egress);
		tunnel_need(egress->agent->tunnel, TUNNEL_USER_EGRESS_GATEWAY, egress->plans.count);
		probes_refresh(egress);
	}
	egress->plans_stale = egress->choices_stale = false;
	err = exits_write(egress);
	if (err && err != egress->error)
		log_errno(err, "cannot write the egress gateways to weft_exits");
	egress->error = err;
	mark_all_pods(egress);
}

static int step(void *context, uint64_t deadline_ns)
{
	struct egress *egress = context;

	if (!egress->synced)
		return RECONCILE_DONE;
	if (egress->load_error)
		load_programs(egress);
	if (egress->load_error == -EINPROGRESS)
		return RECONCILE_DONE;
	if (egress->plans_stale || egress->choices_stale)
		update_gateways(egress);
	while (egress->marked.count) {
		rules_apply(egress, egress->marked.items[--egress->marked.count]);
		if (deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	egress->checking = false;
	return egress->load_error;
}

static int verify(void *context, bool restart, uint64_t deadline_ns)
{
	struct egress *egress = context;

	if (is_idle(egress))
		return RECONCILE_DONE;
	for (size_t i = 0; i < egress->plans.count; i++)
		if (egress->plans.items[i].idle_passes < IDLE_PASSES_MAX)
			egress->plans.items[i].idle_passes++;
	egress->checking = egress->choices_stale = true;
	reconciler_mark(egress->reconciler);
	return RECONCILE_DONE;
}

/* A new pod has its entries before its ADD is answered, and so before its first packet. */
static void on_endpoint(const struct endpoint *endpoint, enum endpoint_change change, void *context)
{
	struct egress *egress = context;

	if (is_idle(egress) || !egress->synced)
		return;
	if (change == ENDPOINT_REMOVED) {
		mark_pod(egress, endpoint->value.ifindex);
		return;
	}
	if (egress->plans_stale)
		update_gateways(egress);
	rules_apply(egress, endpoint->value.ifindex);
}

static bool node_matters(const struct egress *egress, const struct kube_object *node)
{
	if (node && strcmp(node->name, egress->agent->node_name) == 0)
		return true;
	for (size_t i = 0; node && i < egress->plans.count; i++) {
		const struct kube_egress_policy *policy = egress->plans.items[i].policy;

		for (size_t j = 0; j < policy->gateway_count; j++)
			if (selector_matches(&policy->gateways[j].nodes, &node->labels))
				return true;
	}
	return false;
}

static void mark_sandboxes(struct egress *egress, const char *namespace, const char *name)
{
	const struct endpoint *each = NULL;

	while ((each = endpoint_next(egress->agent->endpoints, each)))
		if (strcmp(each->pod_namespace, namespace) == 0 &&
		    (!name || strcmp(each->pod_name, name) == 0))
			mark_pod(egress, each->value.ifindex);
}

static void on_change(void *context, const struct kube_object *old, const struct kube_object *new)
{
	struct egress *egress = context;
	enum kube_kind kind = (new ? new : old)->kind;
	bool relabelled = new && (!old || old->labels.items != new->labels.items);

	if (!egress->synced || (kind != KUBE_EGRESS_POLICY && is_idle(egress)))
		return;
	if (kind == KUBE_EGRESS_POLICY)
		load_programs(egress);
	if (kind == KUBE_EGRESS_POLICY ||
	    (kind == KUBE_NODE && (node_matters(egress, old) || node_matters(egress, new))))
		mark_plans(egress);
	else if (kind == KUBE_NAMESPACE && relabelled)
		mark_sandboxes(egress, new->name, NULL);
	else if (kind == KUBE_POD && relabelled &&
		 strcmp(kube_as_pod(new)->node, egress->agent->node_name) == 0)
		mark_sandboxes(egress, new->namespace, new->name);
}

static void on_batch(void *context)
{
	struct egress *egress = context;

	if (!store_synced(egress->agent->store, KINDS))
		return;
	if (egress->held && !store_count(egress->agent->store, KUBE_EGRESS_POLICY)) {
		egress->held = egress->view.disabled = false;
		leftovers_release(egress->agent, LEFTOVERS_MARKER);
	}
	if (egress->synced)
		return;
	egress->synced = true;
	load_programs(egress);
	mark_plans(egress);
}

static void on_host_changed(void *egress)
{
	if (!is_idle(egress))
		mark_plans(egress);
}

static const struct egress_candidates *candidates_of(const struct egress_view *view,
						     const struct kube_egress_policy *policy)
{
	const struct egress_plan *plan = plan_find((const struct egress *)view, policy->meta.name);

	return plan && plan->policy == policy ? &plan->candidates : NULL;
}

static int egress_open(struct agent *agent)
{
	static const struct reconciler_ops ops = { "egress gateway", 0, step, verify,
						   .delays_readiness = true };
	static const struct host_observer observer = { .changed = on_host_changed };
	struct egress *egress = calloc(1, sizeof(*egress));
	const struct store_subscriber subscriber = { KINDS, on_change, on_batch, egress };
	int err;

	if (!egress)
		return fail_errno(-ENOMEM, "cannot follow egress gateway policies");
	egress->agent = agent;
	egress->load_timer = must(evtimer_new(agent->base, on_load_timer, egress));
	if (config_is_set(agent->config, "egressGateway.enabled"))
		leftovers_release(agent, LEFTOVERS_MARKER);
	else
		egress->held = leftovers_hold(agent, LEFTOVERS_MARKER);
	egress->view.disabled =
		egress->held || !config_bool(agent->config, "egressGateway.enabled");
	egress->view.candidates = candidates_of;
	agent->egress = &egress->view;
	egress->observer = (struct endpoint_observer){ on_endpoint, egress, NULL };
	endpoint_subscribe(agent->endpoints, &egress->observer);
	err = reconciler_new(&egress->reconciler, agent, &ops, egress);
	if (!err)
		err = rules_restore(egress);
	if (!err)
		err = host_observe(agent->host, &observer, egress);
	if (!err)
		err = store_subscribe(agent->store, &subscriber);
	return err ? fail_errno(err, "cannot follow egress gateway policies") : 0;
}

static void egress_close(struct agent *agent)
{
	struct egress *egress = (struct egress *)take(agent->egress);

	if (!egress)
		return;
	endpoint_unsubscribe(agent->endpoints, &egress->observer);
	store_unsubscribe(agent->store, egress);
	timer_free(egress->load_timer);
	probes_stop(egress);
	plans_clear(egress);
	for (size_t i = 0; i < egress->pods.count; i++)
		free(egress->pods.items[i].rules.items);
	free(egress->pods.items);
	free(egress->marked.items);
	free(egress);
}

static void report_problems(const struct egress *egress, const struct egress_plan *plan,
			    struct status *status)
{
	const struct kube_egress_policy *rival =
		egress_policy_rival(egress->agent->store, plan->policy);
	const char *name = plan->policy->meta.name;

	if (plan->fault[0])
		status_problem(status, "Give the node that address, or correct the policy.",
			       "this node is an egress gateway of %s, but %s", name, plan->fault);
	if (rival)
		status_problem(status, "Rename it.",
			       "%s drops its traffic: its name has the same hash as that of %s",
			       name, rival->meta.name);
	else if (plan->policy->meta.error[0])
		status_problem(status, "Correct the policy.", "%s drops its traffic: %s", name,
			       plan->policy->meta.error);
	else if (!plan->candidates.count)
		status_problem(status, "Label a node, or correct the policy's nodeSelector.",
			       "%s drops its traffic: no node is selected as its egress gateway",
			       name);
	else if (!egress_choose(&plan->candidates, "", ""))
		status_problem(
			status,
			"Run `weft doctor` on its gateways, and check that tunnel.port is open.",
			"%s drops its traffic: none of its egress gateways answers", name);
}

static cJSON *describe_plan(const struct egress_plan *plan)
{
	cJSON *json = cJSON_CreateObject(), *list;

	cJSON_AddStringToObject(json, "name", plan->policy->meta.name);
	list = cJSON_AddArrayToObject(json, "gateways");
	for (size_t i = 0; list && i < plan->candidates.count; i++) {
		cJSON *item = cJSON_CreateObject();

		cJSON_AddStringToObject(item, "node", plan->candidates.items[i].node->meta.name);
		cJSON_AddStringToObject(item, "state",
					health_names[plan->candidates.items[i].health]);
		cJSON_AddItemToArray(list, item);
	}
	list = cJSON_AddArrayToObject(json, "localAddresses");
	for (enum family family = 0; list && family < FAMILY_COUNT; family++)
		if (!addr_is_unset(&plan->exit.addr[family]))
			cJSON_AddItemToArray(
				list, cJSON_CreateString(addr_text(&plan->exit.addr[family])));
	return json;
}

static void egress_status(struct agent *agent, struct status *status)
{
	const struct egress *egress = (const struct egress *)agent->egress;
	cJSON *list = cJSON_AddArrayToObject(status_fields(status), "policies");
	size_t served = 0, closed = 0;

	for (size_t i = 0; list && i < egress->plans.count; i++) {
		cJSON_AddItemToArray(list, describe_plan(&egress->plans.items[i]));
		report_problems(egress, &egress->plans.items[i], status);
		served += egress->plans.items[i].serves;
	}
	for (size_t i = 0; i < egress->pods.count; i++)
		closed += egress->pods.items[i].closed;
	if (egress->held && egress->synced)
		status_problem(status, "Delete them, or set egressGateway.enabled.",
			       "%zu CiliumEgressGatewayPolicies are ignored, as before the upgrade",
			       store_count(agent->store, KUBE_EGRESS_POLICY));
	if (egress->load_error && egress->load_error != -EINPROGRESS)
		status_problem(status, "See the agent's log.",
			       "cannot load the programs for egress gateways: %s",
			       strerror(-egress->load_error));
	else if (closed && !egress->load_error)
		status_problem(
			status, "Raise tables.egress.",
			"%zu pods cannot reach the outside: their egress gateway ranges do not fit",
			closed);
	if (egress->error)
		status_problem(status, "Raise tables.exits.",
			       "cannot write the egress gateways: %s", strerror(-egress->error));
	if (egress->plans.count)
		status_summary(status,
			       "%zu policies, for %zu pods here; this node is a gateway of %zu",
			       egress->plans.count, egress->pods.count, served);
	else
		status_summary(status, egress->view.disabled ? "off" : "none");
}

static void egress_metrics(struct agent *agent, struct metrics *metrics)
{
	const struct egress *egress = (const struct egress *)agent->egress;

	metrics_family(metrics, "weft_egress_gateways", METRIC_GAUGE,
		       "A policy's egress gateways, as this node's probes find them.");
	for (size_t i = 0; i < egress->plans.count; i++) {
		const struct egress_plan *plan = &egress->plans.items[i];
		size_t counts[ARRAY_SIZE(health_names)] = {};

		for (size_t j = 0; j < plan->candidates.count; j++)
			counts[plan->candidates.items[j].health]++;
		for (size_t j = 0; j < ARRAY_SIZE(counts); j++)
			metrics_sample(
				metrics,
				LABELS("policy", plan->policy->meta.name, "state", health_names[j]),
				(double)counts[j]);
	}
	metrics_counter(metrics, "weft_egress_gateways_lost_total",
			"Times that an egress gateway stopped answering for a policy.",
			(double)egress->gateways_lost);
}

const struct module egress_gateway_module = {
	.name = "egressGateway",
	.keys = keys,
	.open = egress_open,
	.close = egress_close,
	.status = egress_status,
	.metrics = egress_metrics,
};
