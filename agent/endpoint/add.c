/*
 * The agent's half of ADD. A request first learns its Pod and Namespace, and may wait for a block
 * or for the first sync. It then takes all that it needs in one step, or nothing.
 */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <utlist.h>

#include "agent/cluster/cluster.h"
#include "agent/endpoint/internal.h"
#include "agent/host/host.h"
#include "agent/ipam/misplaced.h"
#include "agent/policy/policy.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"

/* The longest wait for a block or a sync. */
#define PATIENCE_MS 10000

/* The kernel destroys a namespace, and so frees its address, some time after its last user. */
#define FULL_POOL_PATIENCE_MS 2000

#define RETRY_MAX_MS 100

#define UUID_LENGTH 36

#define RECLAIM_PERIOD_MS 500

#define MISPLACED_PERIOD_MS 1000

struct pending_add {
	struct endpoints *endpoints;
	struct api_request *request;
	struct endpoint endpoint;
	uint64_t started_ns;
	unsigned int asked; /* KUBE_BIT()s of the objects that were fetched */
	bool fetching;
	bool marked;
	struct event *retry;
	char why[WHY_SIZE];
	struct pending_add *prev, *next;
};

static void pending_free(void *context)
{
	struct pending_add *add = context;

	cluster_cancel(add->endpoints->agent->cluster, add);
	DL_DELETE(add->endpoints->pending, add);
	endpoint_clear(&add->endpoint);
	timer_free(add->retry);
	free(add);
}

static void mark(struct pending_add *add)
{
	add->marked = true;
	reconciler_mark(add->endpoints->reconciler);
}

static void on_retry(evutil_socket_t fd, short what, void *add)
{
	mark(add);
}

static void refuse(struct pending_add *add, enum add_result result)
{
	static const int codes[ADD_RESULT_COUNT] = {
		[ADD_TRY_AGAIN] = API_UNAVAILABLE,
		[ADD_POOL_FULL] = API_FULL,
		[ADD_FAILED] = API_INTERNAL,
	};

	log_warn("refused the sandbox of %s: %s", sandbox_name(&add->endpoint), add->why);
	add->endpoints->adds[result]++;
	api_reply_error(add->request, codes[result], "%s", add->why);
	pending_free(add);
}

/*
 * A pod's TCP sizes its packets by its own link, and the kernel cuts up in software any that are
 * too large for the uplink. Azure's NICs take 62,780 bytes, a little less than a veth's 65,536.
 */
static uint32_t smallest_gso_size(struct endpoints *endpoints)
{
	const struct host_uplink *uplinks;
	size_t count = host_uplinks(endpoints->agent->host, &uplinks);
	uint32_t size = UINT32_MAX;
	struct link_info link;

	for (size_t i = 0; i < count; i++)
		if (link_get(endpoints->netlink, uplinks[i].ifindex, &link) == 0)
			size = MIN(size, link.gso_max_size);
	return size;
}

static void succeed(struct pending_add *add, const struct sandbox *sandbox, uint32_t mtu)
{
	struct endpoints *endpoints = add->endpoints;
	const struct kube_pod *pod = pods_find(endpoints, &sandbox->endpoint);
	cJSON *reply = endpoint_to_json(&sandbox->endpoint);

	log_debug("connected the sandbox of %s", sandbox_name(&sandbox->endpoint));
	sandbox_announce(sandbox, ENDPOINT_ADDED);
	if (pod)
		pods_warn(endpoints, pod);
	endpoints->adds[ADD_OK]++;
	histogram_observe(&endpoints->add_seconds,
			  (double)(clock_ns(CLOCK_MONOTONIC) - add->started_ns) / 1e9);
	cJSON_AddNumberToObject(reply, "mtu", mtu);
	cJSON_AddNumberToObject(reply, "gsoMaxSize", smallest_gso_size(endpoints));
	api_reply(add->request, API_OK, reply);
	pending_free(add);
}

/* The record comes first, so that a crash at any later step leaves the addresses accounted for. */
static int establish(struct pending_add *add, uint32_t mtu, struct sandbox **out)
{
	struct endpoints *endpoints = add->endpoints;
	struct sandbox *sandbox;
	int err;

	endpoint_note_pod(&add->endpoint, pods_find(endpoints, &add->endpoint));
	err = record_save(endpoints->record_dir, &add->endpoint, false);
	if (err) {
		snprintf(add->why, WHY_SIZE, "cannot write a record in %.400s: %s",
			 endpoints->record_dir, strerror(-err));
		return -EIO;
	}
	sandbox = sandbox_register(endpoints, &add->endpoint);
	if (!sandbox) {
		snprintf(add->why, WHY_SIZE, "out of memory");
		return -ENOMEM;
	}
	sandbox_index_addrs(sandbox);
	err = sandbox_connect(sandbox, mtu, add->why);
	if (err) {
		wiring_disconnect(sandbox);

		/* The request gets its endpoint back. The sandbox keeps its hash key. */
		add->endpoint = sandbox->endpoint;
		sandbox->endpoint = (struct endpoint){ .value = add->endpoint.value };
		sandbox_unregister(sandbox);
		return err;
	}
	*out = sandbox;
	return 0;
}

static int allocate(struct pending_add *add)
{
	struct applicant applicant = { add->endpoints, &add->endpoint };
	const struct addr_judge judge = { pods_standing, &applicant };
	struct ipam *ipam = add->endpoints->agent->ipam;
	const char *why;
	int err;

	/* Searching for leaked addresses is slow, so it is done only when none is free. */
	err = ipam_allocate(ipam, &judge, &add->endpoint.addrs, &why);
	if (err && monotonic_ms() - add->endpoints->reclaimed_ms >= RECLAIM_PERIOD_MS) {
		add->endpoints->reclaimed_ms = monotonic_ms();
		sandboxes_reclaim(add->endpoints);
		err = ipam_allocate(ipam, &judge, &add->endpoint.addrs, &why);
	}
	if (err)
		snprintf(add->why, WHY_SIZE, "%s", why);
	return err;
}

/* The pauses grow with the time waited, so that a short wait adds little to the ADD. */
static void wait_or_refuse(struct pending_add *add, uint64_t patience_ms, enum add_result result)
{
	uint64_t waited_ms = (clock_ns(CLOCK_MONOTONIC) - add->started_ns) / 1000000;

	if (waited_ms >= patience_ms)
		refuse(add, result);
	else
		timer_arm(add->retry, MIN(1 + waited_ms / 4, RETRY_MAX_MS));
}

/*
 * A sandbox of this name or ifindex exists already if the plugin retries after the agent's restart,
 * or if an earlier sandbox's DEL was lost.
 */
static void remove_predecessors(struct pending_add *add)
{
	struct sandbox *old = sandbox_by_name(add->endpoints, add->endpoint.host_interface);

	if (old)
		sandbox_remove(old);
	old = sandbox_by_ifindex(add->endpoints, add->endpoint.value.ifindex);
	if (old)
		sandbox_remove(old);
}

static void commit(struct pending_add *add)
{
	struct endpoints *endpoints = add->endpoints;
	uint32_t mtu = host_pod_mtu(endpoints->agent->host);
	struct sandbox *sandbox = NULL;
	struct link_info link;
	int err = wiring_get_link(endpoints, &add->endpoint, &link);

	if (err) {
		snprintf(add->why, WHY_SIZE, "cannot read the link %s: %s",
			 add->endpoint.host_interface, strerror(-err));
		refuse(add, ADD_FAILED);
		return;
	}
	remove_predecessors(add);

	err = allocate(add);
	if (err == -ENOSPC || err == -EADDRNOTAVAIL) {
		wait_or_refuse(add, FULL_POOL_PATIENCE_MS,
			       err == -ENOSPC ? ADD_POOL_FULL : ADD_TRY_AGAIN);
		return;
	}
	if (!err) {
		err = establish(add, mtu, &sandbox);
		if (err) {
			record_delete(endpoints->record_dir, add->endpoint.host_interface);
			ipam_release(endpoints->agent->ipam, &add->endpoint.addrs);
		}
	}
	if (err == -EAGAIN)
		wait_or_refuse(add, PATIENCE_MS, ADD_TRY_AGAIN);
	else if (err)
		refuse(add, err == -ENOSPC ? ADD_TRY_AGAIN : ADD_FAILED);
	else
		succeed(add, sandbox, mtu);
}

static void cannot_fetch(struct pending_add *add, const char *cause)
{
	snprintf(add->why, WHY_SIZE,
		 "the pod's policy is unknown, because the API server cannot be asked: %s", cause);
	refuse(add, ADD_TRY_AGAIN);
}

static void on_fetched(void *context, const struct kube_reply *reply)
{
	struct pending_add *add = context;

	add->fetching = false;
	if (reply->error && reply->error != -ENOENT)
		cannot_fetch(add, reply->message);
	else
		mark(add);
}

static void fetch(struct pending_add *add, enum kube_kind kind, const char *name)
{
	int err = cluster_get(add->endpoints->agent->cluster, kind, add->endpoint.pod_namespace,
			      name, on_fetched, add);

	add->asked |= KUBE_BIT(kind);
	add->fetching = true;
	if (err)
		cannot_fetch(add, strerror(-err));
}

/* The API server's UIDs are UUIDs. A static pod's is a hash, and its Pod may be yet to come. */
static bool pod_was_deleted(const struct pending_add *add)
{
	const char *uid = add->endpoint.pod_uid;

	return add->asked & KUBE_BIT(KUBE_POD) && strlen(uid) == UUID_LENGTH && uid[8] == '-' &&
	       !pods_find(add->endpoints, &add->endpoint);
}

/* Checked before allocating: each failed attempt would use up the longest-free address. */
static bool policy_is_ready(struct pending_add *add)
{
	const struct policy_sandbox sandbox = { .namespace = add->endpoint.pod_namespace,
						.name = add->endpoint.pod_name,
						.uid = add->endpoint.pod_uid };

	return policy_may_join(add->endpoints->agent->policies, &sandbox, add->why) == 0;
}

/* Going through every backend is slow, so the answer lasts a while, unless a block is claimed. */
static bool other_plugins_pods_remain(struct endpoints *endpoints)
{
	const struct store *store = endpoints->agent->store;
	size_t leases = store_count(store, KUBE_LEASE);

	if (pods_next_unmanaged(endpoints, NULL))
		return true;
	if (monotonic_ms() >= endpoints->misplaced.until_ms ||
	    leases != endpoints->misplaced.leases) {
		endpoints->misplaced.found = misplaced_backend_exists(store);
		endpoints->misplaced.until_ms = monotonic_ms() + MISPLACED_PERIOD_MS;
		endpoints->misplaced.leases = leases;
	}
	return endpoints->misplaced.found;
}

static void advance(struct pending_add *add)
{
	const struct agent *agent = add->endpoints->agent;
	const struct endpoint *endpoint = &add->endpoint;
	bool can_ask = cluster_has_api(agent->cluster) && endpoint->pod_namespace[0];

	if (add->fetching)
		return;
	if (!store_synced(agent->store, KUBE_ALL_KINDS)) {
		snprintf(add->why, WHY_SIZE, "the agent has not read the cluster's objects yet");
		wait_or_refuse(add, PATIENCE_MS, ADD_TRY_AGAIN);
		return;
	}
	/* If another plugin's pods remain, those of other nodes may hold our addresses. */
	if (store_awaits_pods(agent->store, POD_NEED_FLOWS) &&
	    other_plugins_pods_remain(add->endpoints)) {
		snprintf(add->why, WHY_SIZE, "the agent has not read other nodes' pods yet");
		wait_or_refuse(add, PATIENCE_MS, ADD_TRY_AGAIN);
		return;
	}
	if (!datapath_is_live(agent->datapath)) {
		snprintf(add->why, WHY_SIZE, "the agent has not taken over the node's traffic yet");
		wait_or_refuse(add, PATIENCE_MS, ADD_TRY_AGAIN);
		return;
	}
	if (datapath_is_loading(agent->datapath)) {
		snprintf(add->why, WHY_SIZE, "the agent is loading programs that the pod may need");
		wait_or_refuse(add, PATIENCE_MS, ADD_TRY_AGAIN);
		return;
	}
	if (pod_was_deleted(add)) {
		snprintf(
			add->why, WHY_SIZE,
			"the pod's policy is unknown, because the API server has no Pod with UID %s",
			endpoint->pod_uid);
		refuse(add, ADD_TRY_AGAIN);
		return;
	}
	if (can_ask && endpoint->pod_name[0] && !(add->asked & KUBE_BIT(KUBE_POD)) &&
	    !pods_find(add->endpoints, endpoint))
		fetch(add, KUBE_POD, endpoint->pod_name);
	else if (can_ask && !(add->asked & KUBE_BIT(KUBE_NAMESPACE)) &&
		 !store_namespace(agent->store, endpoint->pod_namespace))
		fetch(add, KUBE_NAMESPACE, endpoint->pod_namespace);
	else if (!policy_is_ready(add))
		wait_or_refuse(add, PATIENCE_MS, ADD_TRY_AGAIN);
	else
		commit(add);
}

void add_mark_all(struct endpoints *endpoints)
{
	struct pending_add *add;

	DL_FOREACH(endpoints->pending, add)
		mark(add);
}

bool add_step(struct endpoints *endpoints, uint64_t deadline_ns)
{
	struct pending_add *add, *next;

	DL_FOREACH_SAFE(endpoints->pending, add, next) {
		if (!add->marked)
			continue;
		add->marked = false;
		advance(add);
		if (next && deadline_passed(deadline_ns))
			return true;
	}
	return false;
}

void add_handle(struct api_request *request, void *context)
{
	AUTO(free) struct pending_add *add = calloc(1, sizeof(*add));
	struct endpoints *endpoints = context;
	struct parse_error error;

	if (!add) {
		api_reply_error(request, API_INTERNAL, "out of memory");
		return;
	}
	if (endpoint_from_json(&add->endpoint, api_body(request), &error)) {
		endpoints->adds[ADD_FAILED]++;
		api_reply_error(request, API_BAD_REQUEST, "%s", error.message);
		return;
	}
	add->endpoints = endpoints;
	add->request = request;
	add->started_ns = clock_ns(CLOCK_MONOTONIC);
	DL_APPEND(endpoints->pending, add);
	add->retry = evtimer_new(endpoints->agent->base, on_retry, add);
	if (!add->retry) {
		snprintf(add->why, WHY_SIZE, "out of memory");
		refuse(take(add), ADD_FAILED);
		return;
	}
	api_defer(request, pending_free, add);

	/* The pod's manifest, or a policy for it, may have been written just now. */
	cluster_refresh(endpoints->agent->cluster);
	mark(take(add));
}
