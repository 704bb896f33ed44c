/* Policy as a module of the agent: its settings, and what it tells the operator. */
#include <errno.h>
#include <malloc.h>
#include <string.h>

#include "agent/core/agent.h"
#include "lib/http/metrics.h"
#include "agent/cluster/cluster.h"
#include "agent/datapath/names.h"
#include "agent/host/host.h"
#include "agent/policy/audit.h"
#include "agent/policy/reconcile.h"
#include "agent/policy/explain_api.h"
#include "agent/policy/leftovers.h"
#include "agent/policy/warnings.h"
#include "agent/host/vnet.h"

#define TICK_MS 1000
#define CONDITION "policy"

/* Large tables are checked less often, so that it takes at most 1/500 of the time. */
#define REPAIR_REST_FACTOR 500

/* Freed memory goes back to the system once the rules have shrunk by about this many bytes. */
#define TRIM_BYTES (1 << 20)
#define BYTES_PER_ENTRY 64
#define BYTES_PER_POLICY 1024

/* Classes and selectors are freed a few ticks after the entries that needed them. */
#define TRIM_TICKS 4

static const struct config_key keys[] = {
	{ .name = "policy.auditAnnotations",
	  .type = CONFIG_BOOL,
	  .fallback = "false",
	  .help = "Honour the weft.io/audit annotation, which makes a NetworkPolicy or a namespace a dry run." },
	{ .name = "policy.auditAll",
	  .type = CONFIG_BOOL,
	  .fallback = "false",
	  .help = "For emergencies: report what policy would drop, and drop only by the Admin tier." },
	{ .name = "policy.cilium",
	  .type = CONFIG_ENUM,
	  .fallback = "auto",
	  .choices = CONFIG_CHOICES("auto", "enforce", "audit"),
	  .help = "Whether Cilium's policies are enforced or are dry runs. auto enforces them, unless the node was upgraded from a release that ignored them while the cluster had some." },
	{ .name = "policy.reject",
	  .type = CONFIG_BOOL,
	  .fallback = "false",
	  .help = "Answer a packet that policy drops with a TCP reset or an ICMP error." },
	{ .name = "policy.blockIMDS",
	  .type = CONFIG_BOOL,
	  .fallback = "false",
	  .help = "Keep pods from Azure's instance metadata service." },
	{ .name = "policy.imdsExemptNamespaces",
	  .type = CONFIG_STRINGS,
	  .fallback = "kube-system",
	  .help = "Namespaces whose pods still reach the instance metadata service." },
	{},
};

static struct policy_module {
	struct agent *agent;
	struct policy_settings settings;
	struct reconciler *reconciler;
	struct policy_datapath kernel;
	struct explainer explainer;
	bool ready;
	uint64_t verify_ns; /* CPU time that the current pass has used */
	uint64_t next_verify_ms;
	size_t peak_bytes; /* since memory was last given back */
	unsigned int trims_due;
	char problem[POLICY_ERROR_MAX]; /* the last that was logged */
} self;

#define CHECKED_KINDS (KUBE_BIT(KUBE_NAMESPACE) | KUBE_POLICY_KINDS)

static void on_change(void *context, const struct kube_object *old, const struct kube_object *new)
{
	if (self.ready && new)
		warnings_check(self.agent, &self.settings, new);
}

static void update_readiness(struct agent *agent)
{
	if (store_pod_needs(agent->store) & 1u << POD_NEED_TAKEOVER)
		agent_not_ready(agent, CONDITION, "other nodes' pods have not been read yet");
	if (!policies_are_in_force(agent->policies))
		return;
	self.ready = true;
	agent_ready(agent, CONDITION);
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		if (!(KUBE_BIT(kind) & CHECKED_KINDS))
			continue;
		for (const struct kube_object *object = store_first(agent->store, kind); object;
		     object = store_next(object))
			warnings_check(agent, &self.settings, object);
	}
}

static int step(void *context, uint64_t deadline_ns)
{
	struct agent *agent = context;
	int result = policies_step(agent->policies, deadline_ns);

	if (!self.ready)
		update_readiness(agent);
	return result;
}

static int verify(void *context, bool restart, uint64_t deadline_ns)
{
	uint64_t start_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
	struct agent *agent = context;
	unsigned int repaired;
	int result;

	if (restart && monotonic_ms() < self.next_verify_ms)
		return RECONCILE_DONE;
	if (restart)
		self.verify_ns = 0;
	result = policies_verify(agent->policies, restart, deadline_ns, &repaired);
	self.verify_ns += clock_ns(CLOCK_THREAD_CPUTIME_ID) - start_ns;
	self.next_verify_ms = monotonic_ms() + self.verify_ns / 1000000 * REPAIR_REST_FACTOR;
	for (enum table table = 0; table < TABLE_COUNT; table++) {
		if (repaired & 1U << table)
			host_count_repair(agent->host, REPAIR_TABLE, table_name(table));
	}
	return result;
}

static const struct reconciler_ops reconciler_ops = { "policy", .step = step, .verify = verify };

static void wake(void *reconciler)
{
	reconciler_mark(reconciler);
}

static void report_problem(struct agent *agent)
{
	struct policy_stats stats;

	policies_stats(agent->policies, &stats);
	if (stats.making_room || strcmp(stats.problem, self.problem) == 0)
		return;
	memcpy(self.problem, stats.problem, sizeof(self.problem));
	if (!stats.problem[0]) {
		log_info("network policy is up to date again");
		return;
	}
	log_error("%s; the last good rules stay in force", stats.problem);
	cluster_event(agent->cluster, NULL, KUBE_WARNING, "PolicyNotApplied",
		      "%s; the last good rules stay in force", stats.problem);
}

/* The C library keeps freed memory that lies below any that is in use, unless it is asked. */
static void return_memory(const struct agent *agent)
{
	size_t bytes = (size_t)table_count(agent->datapath, TABLE_RULES) * BYTES_PER_ENTRY +
		       store_count(agent->store, KUBE_POLICY) * BYTES_PER_POLICY;

	if (bytes > self.peak_bytes)
		self.peak_bytes = bytes;
	if (self.peak_bytes - bytes >= TRIM_BYTES)
		self.trims_due = TRIM_TICKS;
	if (self.trims_due) {
		self.trims_due--;
		self.peak_bytes = bytes;
		malloc_trim(0);
	}
}

static void tick(void *context)
{
	struct agent *agent = context;

	report_problem(agent);
	return_memory(agent);
	if (self.settings.audit_cilium && self.ready && leftovers_end_audit(agent)) {
		self.settings.audit_cilium = false;
		policies_enforce_cilium(agent->policies);
	}
	policies_tick(agent->policies);
}

static void set_node_flag(struct agent *agent, enum node_flag flag, bool on)
{
	struct node_state *node = datapath_node(agent->datapath);

	node->flags = on ? node->flags | flag : node->flags & ~flag;
}

static void read_settings(struct agent *agent, struct policy_settings *settings)
{
	const struct config *config = agent->config;

	settings->audit_annotations = config_bool(config, "policy.auditAnnotations");
	settings->name_salt = datapath_name_settings(agent->datapath)->salt;
	settings->audit_all = config_bool(config, "policy.auditAll");
	settings->audit_cilium = leftovers_need_audit(agent);
	settings->node_name = agent->node_name;
	settings->host_addr_count = host_addrs(agent->host, &settings->host_addrs);
	settings->shared_pod_ranges = agent->ipam_mode != IPAM_OVERLAY;
	settings->block_imds = config_bool(config, "policy.blockIMDS");
	settings->imds_exempt_count =
		config_strings(config, "policy.imdsExemptNamespaces", &settings->imds_exempt);
	/* In a VNet, the default range may well be somebody else's. */
	if (agent->ipam_mode == IPAM_OVERLAY || config_is_set(config, "podCIDRs"))
		settings->pod_range_count = vnet_pod_ranges(agent, &settings->pod_ranges);
	set_node_flag(agent, NODE_REJECT_DENIED, config_bool(config, "policy.reject"));
	set_node_flag(agent, NODE_BLOCK_IMDS, settings->block_imds);
	if (settings->audit_all)
		log_warn(
			"policy.auditAll is set: only the Admin tier of network policy is enforced");
}

static void on_host_changed(void *context)
{
	const struct agent *agent = context;
	const struct ip_addr *addrs;
	size_t count = host_addrs(agent->host, &addrs);

	policies_set_host_addrs(agent->policies, addrs, count);
	reconciler_mark(self.reconciler);
}

static int policy_open(struct agent *agent)
{
	static const struct host_observer host_observer = { .changed = on_host_changed };
	struct store_subscriber subscriber = { CHECKED_KINDS, on_change, .context = &self };
	struct policy_tables tables = policy_tables_of(&self.kernel);
	int error;

	agent_not_ready(agent, CONDITION, "the cluster's policies have not been read yet");
	self = (struct policy_module){ .agent = agent, .kernel.datapath = agent->datapath };
	read_settings(agent, &self.settings);

	error = reconciler_new(&self.reconciler, agent, &reconciler_ops, agent);
	if (!error)
		error = grace_new(&self.kernel.grace, agent, self.reconciler);
	if (!error)
		error = policies_new(&agent->policies, agent->store, &self.settings, &tables,
				     (struct policy_waker){ wake, self.reconciler });
	if (!error)
		error = store_subscribe(agent->store, &subscriber);
	if (!error)
		error = host_observe(agent->host, &host_observer, agent);
	if (!error)
		error = agent_every(agent, TICK_MS, tick, agent);
	if (!error)
		error = explainer_open(&self.explainer, agent, policies_settings(agent->policies));
	if (error)
		return fail_errno(error, "starting network policy");
	reconciler_mark(self.reconciler);
	return 0;
}

static void policy_close(struct agent *agent)
{
	explainer_close(&self.explainer);
	store_unsubscribe(agent->store, &self);
	policies_free(take(agent->policies));
	grace_free(take(self.kernel.grace));
}

static void policy_status(struct agent *agent, struct status *status)
{
	size_t policies = store_count(agent->store, KUBE_POLICY);
	size_t cluster_policies = store_count(agent->store, KUBE_CLUSTER_POLICY);
	cJSON *fields = status_fields(status);
	struct policy_stats stats;

	policies_stats(agent->policies, &stats);
	status_summary(status, "%zu of %zu pods under policy; %zu rule sets, %zu peer classes",
		       stats.selected_members, stats.members, stats.sets, stats.classes);
	cJSON_AddNumberToObject(fields, "networkPolicies", policies);
	cJSON_AddNumberToObject(fields, "clusterNetworkPolicies", cluster_policies);
	cJSON_AddNumberToObject(fields, "selectedPods", stats.selected_members);
	cJSON_AddNumberToObject(fields, "ruleSets", stats.sets);
	cJSON_AddNumberToObject(fields, "peerClasses", stats.classes);
	cJSON_AddNumberToObject(fields, "rules", table_count(agent->datapath, TABLE_RULES));
	cJSON_AddNumberToObject(fields, "stalePods", stats.stale_members);
	cJSON_AddNumberToObject(fields, "waitingPods", stats.waiting_members);
	cJSON_AddNumberToObject(fields, "stalePeers", stats.stuck_peers);
	cJSON_AddBoolToObject(fields, "auditAll", self.settings.audit_all);
	warnings_status(agent->store, &self.settings, status);

	if (stats.stale_members)
		status_problem(status, "Raise the limit, or simplify the policies of these pods.",
			       "%s: %s/%s keeps its last good rules (pods in all: %zu)",
			       stats.problem, stats.stale_namespace, stats.stale_name,
			       stats.stale_members);
	else if (stats.stuck_peers)
		status_problem(status, "Raise the limit, or simplify the policies.",
			       "%s: %zu peers may be refused although a rule allows them",
			       stats.problem, stats.stuck_peers);
	if (stats.waiting_members)
		status_problem(
			status, "If this lasts for minutes, see why the watch of pods is failing.",
			"%zu pods keep their old rules until other nodes' pods have been read",
			stats.waiting_members);
	if (self.settings.audit_all)
		status_problem(status, "Unset policy.auditAll once the emergency is over.",
			       "only the Admin tier of network policy is enforced");
	audit_report(agent->store, &self.settings, status);
}

static void policy_metrics(struct agent *agent, struct metrics *metrics)
{
	struct policy_stats stats;

	policies_stats(agent->policies, &stats);
	metrics_gauge(metrics, "weft_policy_selected_pods", "Local pods that a policy selects.",
		      stats.selected_members);
	metrics_gauge(metrics, "weft_policy_rule_sets", "Distinct rule sets.", stats.sets);
	metrics_gauge(metrics, "weft_policy_peer_classes", "Distinct peer classes.", stats.classes);
	metrics_gauge(metrics, "weft_policy_stale_pods",
		      "Local pods that keep their last good rules, as newer ones do not fit.",
		      stats.stale_members);
	metrics_gauge(
		metrics, "weft_policy_waiting_pods",
		"Local pods that keep their old rules until other nodes' pods have been read.",
		stats.waiting_members);
	metrics_gauge(metrics, "weft_policy_stale_peers",
		      "Addresses and blocks whose class does not fit.", stats.stuck_peers);
	metrics_gauge(metrics, "weft_policy_audit_all", "1 while policy.auditAll is set.",
		      self.settings.audit_all);
	warnings_metrics(agent->store, &self.settings, metrics);
}

const struct module policy_module = {
	.name = "policy",
	.keys = keys,
	.open = policy_open,
	.close = policy_close,
	.status = policy_status,
	.metrics = policy_metrics,
};
