/*
 * Another replica takes over once the Lease has not changed for its whole duration. The leader
 * stops writing two thirds of that time after its last renewal, so the two never overlap.
 */
#include "controller/leader.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/log.h"

#define LEASE_NAME "weft-azure"
#define ROUNDS 6 /* attempts to renew or acquire the Lease, in one duration */

static void end_round(struct leader *leader, const struct kube_reply *reply)
{
	bool failing = reply->error && reply->error != -EEXIST;

	if (failing && !leader->failing)
		log_warn("cannot use the Lease %s: %s; trying again", LEASE_NAME, reply->message);
	leader->failing = failing;
	leader->asking = false;
}

static void on_written(void *context, const struct kube_reply *reply)
{
	struct leader *leader = context;

	if (!reply->error && !leader->resigned) {
		leader->version = reply->object->version;
		leader->until_ms = leader->asked_ms + leader->duration_ms * 2 / 3;
	}
	end_round(leader, reply);
}

static void write_lease(struct leader *leader, bool exists)
{
	AUTO(free)
	char *path = kube_path(KUBE_LEASE, leader->session->namespace, exists ? LEASE_NAME : NULL);
	AUTO(cJSON_Delete) cJSON *lease = cJSON_CreateObject();
	cJSON *metadata = cJSON_AddObjectToObject(lease, "metadata");
	cJSON *spec = cJSON_AddObjectToObject(lease, "spec");
	unsigned int seconds = (leader->duration_ms + 999) / 1000;
	time_t now = time(NULL);
	char version[24];
	char renewed[32];

	snprintf(version, sizeof(version), "%" PRIu64, leader->version);
	strftime(renewed, sizeof(renewed), "%Y-%m-%dT%H:%M:%S.000000Z",
		 gmtime_r(&now, &(struct tm){}));
	leader->asking =
		cJSON_AddStringToObject(metadata, "name", LEASE_NAME) &&
		(!exists || cJSON_AddStringToObject(metadata, "resourceVersion", version)) &&
		cJSON_AddStringToObject(spec, "holderIdentity",
					leader->resigned ? "" : leader->identity) &&
		cJSON_AddNumberToObject(spec, "leaseDurationSeconds", seconds) &&
		cJSON_AddStringToObject(spec, "renewTime", renewed) &&
		kube_requests_send(&leader->session->requests, exists ? "PUT" : "POST", path, lease,
				   KUBE_LEASE, on_written, leader) == 0;
}

static void on_read(void *context, const struct kube_reply *reply)
{
	const struct kube_lease *lease = kube_as_lease(reply->object);
	struct leader *leader = context;
	uint64_t now = monotonic_ms();
	bool ours = lease && strcmp(lease->holder, leader->identity) == 0;

	if (lease && lease->meta.version != leader->version) {
		leader->version = lease->meta.version;
		leader->changed_ms = now;
	}
	if (lease && !ours)
		leader->until_ms = 0;

	if (ours || (lease && !leader->resigned &&
		     (!*lease->holder || now - leader->changed_ms >= leader->duration_ms)))
		write_lease(leader, true);
	else if (reply->error == -ENOENT && !leader->resigned)
		write_lease(leader, false);
	else
		end_round(leader, reply);
}

static void start_round(struct leader *leader)
{
	leader->asked_ms = monotonic_ms();
	leader->asking =
		kube_requests_get(&leader->session->requests, KUBE_LEASE,
				  leader->session->namespace, LEASE_NAME, on_read, leader) == 0;
}

bool leader_poll(struct leader *leader)
{
	uint64_t now = monotonic_ms();

	if (!leader->asking && !leader->resigned &&
	    now - leader->asked_ms >= leader->duration_ms / ROUNDS)
		start_round(leader);
	return now < leader->until_ms;
}

void leader_resign(struct leader *leader)
{
	leader->resigned = true;
	leader->until_ms = 0;
	kube_requests_cancel(&leader->session->requests, leader);
	start_round(leader);
}
