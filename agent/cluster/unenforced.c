/* Looks for the policies of other network plugins, which Weft does not enforce, and says so. */
#include <stdio.h>

#include "agent/cluster/cluster.h"
#include "agent/core/agent.h"
#include "lib/base/log.h"

#define PERIOD_MS (10 * 60 * 1000)
#define TIMEOUT_MS 30000
#define NAME_SIZE 320
#define REMEDY "Rewrite it as a NetworkPolicy or ClusterNetworkPolicy, then delete it."

struct unenforced_kind {
	const char *name;
	const char *path;
	struct agent *agent;
	char example[NAME_SIZE]; /* empty while there is none */
};

static struct unenforced_kind kinds[] = {
	{ .name = "Calico NetworkPolicy", .path = "crd.projectcalico.org/v1/networkpolicies" },
	{ .name = "Calico GlobalNetworkPolicy",
	  .path = "crd.projectcalico.org/v1/globalnetworkpolicies" },
};

/* 404 means that the CRD is not installed. After any other failure the last answer stands. */
static void note_reply(struct unenforced_kind *kind, const struct fetch_result *result)
{
	AUTO(cJSON_Delete) cJSON *list = NULL;
	bool was_known = kind->example[0];
	const char *namespace;
	const cJSON *first;

	if (result->error || (result->status != 200 && result->status != 404) ||
	    (result->status == 200 && json_parse(&list, result->body, result->body_size, NULL)))
		return;
	first = cJSON_GetArrayItem(json_get(list, "items"), 0);
	namespace = json_string(first, "metadata.namespace", "");
	snprintf(kind->example, sizeof(kind->example), "%s%s%s", namespace, *namespace ? "/" : "",
		 json_string(first, "metadata.name", ""));
	if (was_known || !kind->example[0])
		return;
	cluster_warn(kind->agent->cluster, "PolicyNotEnforced",
		     "%s objects, such as %s, are not enforced", kind->name, kind->example);
}

static void list_kind(struct agent *agent, struct unenforced_kind *kind);

/* The requests go one after another, so that they share a connection and its TLS handshake. */
static void on_listed(void *context, const struct fetch_result *result)
{
	struct unenforced_kind *kind = context;

	note_reply(kind, result);
	if (kind + 1 < kinds + ARRAY_SIZE(kinds))
		list_kind(kind->agent, kind + 1);
}

static void list_kind(struct agent *agent, struct unenforced_kind *kind)
{
	char path[128];
	struct parse_error error;
	const struct kube_request request = {
		.path = path, .timeout_ms = TIMEOUT_MS, .on_done = on_listed, .context = kind
	};

	kind->agent = agent;
	snprintf(path, sizeof(path), "/apis/%s?limit=1", kind->path);
	if (kube_start(cluster_session(agent->cluster)->client, &request, NULL, &error))
		log_debug("cannot look for %s objects: %s", kind->name, error.message);
}

static void list_kinds(void *agent)
{
	list_kind(agent, kinds);
}

static void readiness_changed(struct agent *agent)
{
	if (cluster_has_api(agent->cluster) && agent_is_ready(agent))
		list_kinds(agent);
}

static int unenforced_open(struct agent *agent)
{
	if (!cluster_has_api(agent->cluster))
		return 0;
	return agent_every(agent, PERIOD_MS, list_kinds, agent);
}

static void unenforced_status(struct agent *agent, struct status *status)
{
	unsigned int found = 0;

	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		if (!kinds[i].example[0])
			continue;
		found++;
		status_problem(status, REMEDY, "%s objects, such as %s, are not enforced",
			       kinds[i].name, kinds[i].example);
	}
	status_summary(status, "%u kinds of Calico policy found", found);
}

const struct module unenforced_module = {
	.name = "migration",
	.open = unenforced_open,
	.readiness_changed = readiness_changed,
	.status = unenforced_status,
};
