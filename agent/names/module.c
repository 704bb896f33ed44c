/*
 * Policy by DNS name, apart from its rules, which agent/policy writes: the settings, the trusted
 * resolvers, and what pods have learned. The dataplane learns by itself, so nothing here is in the
 * way of a lookup.
 */
#include <errno.h>
#include <string.h>

#include "agent/core/reconciler.h"
#include "agent/datapath/names.h"
#include "agent/endpoint/endpoint.h"
#include "agent/names/listing.h"
#include "agent/names/resolvers.h"
#include "lib/base/log.h"
#include "lib/http/metrics.h"
#include "lib/policy/names/pattern.h"

#define DAY_MS (24 * 3600 * 1000LL)

/* The records of pods that leave together are deleted in one pass over the tables. */
#define SWEEP_DELAY_MS 2000

static const struct config_key keys[] = {
	{ .name = "policy.names.resolvers",
	  .type = CONFIG_STRINGS,
	  .fallback =
		  "kube-system/kube-dns,168.63.129.16,169.254.10.10,169.254.10.11,169.254.20.10",
	  .help = "The resolvers whose answers count: addresses, and Services as NAMESPACE/NAME." },
	{ .name = "policy.names.grace",
	  .type = CONFIG_DURATION,
	  .fallback = "1h",
	  .help = "How long an address stays allowed by name after its TTL, or after its last use.",
	  .max = 30 * DAY_MS },
	{ .name = "policy.names.learnAlways",
	  .type = CONFIG_BOOL,
	  .fallback = "true",
	  .help = "Also keep the answers of pods that have no rule by name, for a policy that comes later." },
	{ .name = "policy.names.clusterDomain",
	  .type = CONFIG_STRING,
	  .fallback = "cluster.local",
	  .help = "The end of pods' search suffixes, by which answers of CoreDNS's autopath are known." },
	{},
};

/* The tables whose keys are a struct name_key. */
static const enum table pod_tables[] = { TABLE_NAMES, TABLE_STREAMS, TABLE_QUERIES, TABLE_GRANTS };

static struct names_module {
	struct agent *agent;
	struct resolvers resolvers;
	struct reconciler *sweeper;
	struct endpoint_observer observer;
	size_t next_table;
	struct table_cursor cursor;
	bool sweep_again;
} self;

static int sweep_entry(const void *key, const void *value, void *context)
{
	if (endpoint_by_ifindex(self.agent->endpoints, ((const struct name_key *)key)->ifindex))
		return 0;
	return table_delete(self.agent->datapath, pod_tables[self.next_table], key);
}

/* Deletes the records of pods that have gone. The scan also counts the tables' entries. */
static int sweep(void *context, uint64_t deadline_ns)
{
	do {
		int more = table_scan(self.agent->datapath, pod_tables[self.next_table],
				      &self.cursor, sweep_entry, NULL);

		if (more < 0)
			return fail_errno(more, "cannot sweep the learned names");
		self.next_table += !more;
		if (self.next_table < ARRAY_SIZE(pod_tables))
			continue;
		self.next_table = 0;
		if (!self.sweep_again)
			return RECONCILE_DONE;
		self.sweep_again = false;
	} while (!deadline_passed(deadline_ns));
	return RECONCILE_MORE;
}

static int verify(void *context, bool restart, uint64_t deadline_ns)
{
	return sweep(context, deadline_ns);
}

static const struct reconciler_ops sweeper_ops = { "names", SWEEP_DELAY_MS, sweep,
						   .verify = verify };

static void on_endpoint(const struct endpoint *endpoint, enum endpoint_change change, void *context)
{
	if (change != ENDPOINT_REMOVED)
		return;
	self.sweep_again = self.next_table || self.cursor.started;
	reconciler_mark(self.sweeper);
}

static int write_settings(const struct config *config, struct name_settings *settings)
{
	const char *text = config_string(config, "policy.names.clusterDomain");
	uint64_t grace_ns = config_duration_ms(config, "policy.names.grace") * 1000000;
	char domain[NAME_TEXT_MAX + 2] = ".";

	if (!name_normalize(domain + 1, text) || strlen(domain) > NAME_DOMAIN_MAX)
		return fail(
			-EINVAL,
			"policy.names.clusterDomain: \"%s\" is not a DNS name of up to %d bytes",
			text, NAME_DOMAIN_MAX - 1);
	memcpy(settings->domain, domain, NAME_DOMAIN_MAX);
	settings->domain_size = strlen(domain);
	settings->grace_ticks = (grace_ns + (1ULL << TICK_SHIFT) - 1) >> TICK_SHIFT;
	settings->learn_always = config_bool(config, "policy.names.learnAlways");
	return 0;
}

static int names_open(struct agent *agent)
{
	int error = write_settings(agent->config, datapath_name_settings(agent->datapath));

	self = (struct names_module){ .agent = agent, .observer.changed = on_endpoint };
	if (!error)
		error = resolvers_open(&self.resolvers, agent);
	if (!error)
		error = reconciler_new(&self.sweeper, agent, &sweeper_ops, NULL);
	if (error)
		return error;
	endpoint_subscribe(agent->endpoints, &self.observer);
	return names_serve(agent);
}

static void names_close(struct agent *agent)
{
	if (self.sweeper)
		endpoint_unsubscribe(agent->endpoints, &self.observer);
	resolvers_close(&self.resolvers);
}

static void names_metrics(struct agent *agent, struct metrics *metrics)
{
	static const char *const labels[] = {
#define X(name, label) label,
		NAME_COUNTS(X)
#undef X
	};
	struct name_counts counts;

	if (datapath_name_counts(agent->datapath, &counts))
		return;
	metrics_family(metrics, "weft_fqdn_answers_total", METRIC_COUNTER,
		       "DNS answers to pods, by what policy made of them.");
	for (enum name_count what = 0; what < NAME_EVICTED; what++)
		metrics_sample(metrics, LABELS("result", labels[what]), counts.count[what]);
	metrics_counter(metrics, "weft_fqdn_evictions_total",
			"Records that a rule matched, and that their pod's quota pushed out early.",
			counts.count[NAME_EVICTED]);
}

const struct module names_module = {
	.name = "names",
	.keys = keys,
	.open = names_open,
	.close = names_close,
	.metrics = names_metrics,
};
