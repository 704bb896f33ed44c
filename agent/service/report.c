/* The Service module's status and metrics. */
#include <errno.h>
#include <string.h>

#include "agent/service/internal.h"

#define STATUS_PROBLEMS_MAX 10

static size_t service_count(const struct proxy *proxy)
{
	size_t count = 0;

	hash_for_each(const struct owner, owner, &proxy->owners)
		count += !owner->key.endpoint && owner->claims;
	return count;
}

static void status_owners(const struct proxy *proxy, struct status *status)
{
	size_t shown = 0;

	hash_for_each(const struct owner, o, &proxy->owners) {
		if (!o->problem || shown == STATUS_PROBLEMS_MAX)
			continue;
		shown++;
		status_problem(
			status,
			o->retry ? "Raise that setting, or delete unused Services."
				 : "Correct the object; `weft services` shows its frontends.",
			"%s %s/%s: %s", owner_kind(o), o->key.namespace, o->key.name, o->problem);
	}
	if (proxy->problem_count > shown)
		status_problem(status, "`weft services` lists them.",
			       "%zu more Services are not fully programmed",
			       proxy->problem_count - shown);
}

void services_status(struct agent *agent, struct status *status)
{
	struct services *services = agent->services;
	const struct proxy *proxy = services->proxy;
	uint32_t frontends = table_count(agent->datapath, TABLE_FRONTENDS);
	size_t count = service_count(proxy);
	cJSON *fields = status_fields(status);

	if (proxy->synced)
		status_summary(status, "%zu Services, %zu not fully programmed%s", count,
			       proxy->problem_count,
			       services->health.error == -EADDRINUSE
				       ? "; kube-proxy or another process has the health port"
				       : "");
	else
		status_summary(status, "not read yet; %u frontends stay as they were", frontends);

	cJSON_AddBoolToObject(fields, "synced", proxy->synced);
	cJSON_AddNumberToObject(fields, "services", (double)count);
	cJSON_AddNumberToObject(fields, "notProgrammed", (double)proxy->problem_count);
	cJSON_AddNumberToObject(fields, "frontends", frontends);
	cJSON_AddNumberToObject(fields, "backends", table_count(agent->datapath, TABLE_BACKENDS));

	status_owners(proxy, status);
	health_status(&services->health, status);
	if (services->loopback_error)
		status_problem(status, "Check that lo has no ingress qdisc other than clsact.",
			       "cannot attach programs to lo, so the host's connected UDP sockets "
			       "cannot follow their Services: %s",
			       strerror(-services->loopback_error));
}

void services_metrics(struct agent *agent, struct metrics *metrics)
{
	struct services *services = agent->services;

	metrics_gauge(metrics, "weft_services", "Services that this node translates.",
		      (double)service_count(services->proxy));
	metrics_gauge(
		metrics, "weft_services_not_programmed",
		"Services, and pods with hostPorts, that the dataplane does not hold in full.",
		(double)services->proxy->problem_count);
	metrics_family(metrics, "weft_service_update_duration_seconds", METRIC_HISTOGRAM,
		       "Time to compile and write one batch of changed Services.");
	metrics_histogram(metrics, NULL, &services->update_seconds);
}
