#include "agent/ipam/vnet_lease.h"

#include <errno.h>
#include <string.h>

#include "agent/cluster/cluster.h"
#include "agent/ipam/claim.h"
#include "lib/base/backoff.h"
#include "lib/base/log.h"
#include "lib/base/text.h"

#define RETRY_MIN_MS 500
#define RETRY_MAX_MS 30000

static const struct kube_lease *find_stored(const struct agent *agent)
{
	const struct kube_session *session = cluster_session(agent->cluster);

	return session ? vnet_lease_find(agent->store, session->namespace, agent->node_name) : NULL;
}

static void take_up(struct vnet_lease *lease, struct release request)
{
	lease->request_id = request.id;
	snprintf(lease->requested.text, sizeof(lease->requested.text), "%s", request.addrs);
}

/* A starting agent may read an old Node from a cache, but its Lease has what it last agreed to. */
void vnet_lease_read(struct vnet_lease *lease, const struct kube_node *node)
{
	const struct kube_lease *stored = find_stored(lease->agent);
	struct release answer = release_read(stored ? &stored->meta : NULL);
	struct release request = release_read(node ? &node->meta : NULL);

	if (answer.id > lease->request_id)
		take_up(lease, answer);
	if (request.id && request.id >= lease->request_id)
		take_up(lease, request);
}

static void on_written(void *context, const struct kube_reply *reply)
{
	struct vnet_lease *lease = context;

	lease->writing = false;
	reconciler_mark(lease->reconciler);
	if (!reply->error) {
		lease->backoff_ms = 0;
		return;
	}
	if (!lease->backoff_ms)
		log_warn("cannot write the Lease " VNET_LEASE_PREFIX "%s: %s; trying again",
			 lease->agent->node_name, reply->message);
	lease->not_before_ms =
		monotonic_ms() + backoff_double(&lease->backoff_ms, RETRY_MIN_MS, RETRY_MAX_MS);
}

void vnet_lease_write(struct vnet_lease *lease, const struct kube_node *node, const char *released,
		      const char *missing, const char *missing_from)
{
	struct kube_session *session = cluster_session(lease->agent->cluster);
	const struct kube_lease *stored = find_stored(lease->agent);
	struct release answer = { lease->request_id, released };
	AUTO(cJSON_Delete) cJSON *body = NULL;
	AUTO(free) char *name = NULL;
	AUTO(free) char *path = NULL;
	cJSON *annotations;

	if (!session || lease->writing || monotonic_ms() < lease->not_before_ms ||
	    (release_equal(answer, release_read(stored ? &stored->meta : NULL)) &&
	     strcmp(missing, vnet_lease_missing(stored)) == 0 &&
	     strcmp(missing_from, vnet_lease_missing_from(stored)) == 0))
		return;

	name = text_printf(VNET_LEASE_PREFIX "%s", node->meta.name);
	if (!name)
		return;
	body = node_lease_new(node, name, stored, &annotations);
	path = kube_path(KUBE_LEASE, session->namespace, stored ? name : NULL);
	lease->writing = body && release_write(annotations, answer) &&
			 cJSON_AddStringToObject(annotations, MISSING_KEY, missing) &&
			 cJSON_AddStringToObject(annotations, MISSING_FROM_KEY, missing_from) &&
			 kube_requests_send(&session->requests, stored ? "PUT" : "POST", path, body,
					    KUBE_LEASE, on_written, lease) == 0;
}
