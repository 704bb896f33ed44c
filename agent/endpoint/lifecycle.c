/* A sandbox's changes of state, each in the order that keeps policy ahead of traffic. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "agent/cluster/cluster.h"
#include "agent/endpoint/internal.h"
#include "agent/policy/policy.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"

#define CONDITION "endpoints"
#define RETRY_MS 100

static struct endpoint_value bound(struct endpoint_value value,
				   const struct policy_binding *binding)
{
	value.ingress_set = binding->ingress_set;
	value.egress_set = binding->egress_set;
	value.flags = (value.flags & ~POLICY_ENDPOINT_FLAGS) | binding->flags;
	return value;
}

static int rebind(void *owner, const struct policy_binding *binding)
{
	struct sandbox *sandbox = owner;
	struct endpoint_value value = bound(sandbox->endpoint.value, binding);

	return wiring_write_entries(sandbox, &value);
}

static struct policy_sandbox describe(struct sandbox *sandbox)
{
	struct policy_sandbox described = {
		.namespace = sandbox->endpoint.pod_namespace,
		.name = sandbox->endpoint.pod_name,
		.uid = sandbox->endpoint.pod_uid,
		.last_pod = sandbox->endpoint.last_pod,
		.forgotten = sandbox->endpoint.rebuilt,
		.rebind = rebind,
		.owner = sandbox,
	};

	memcpy(described.addr, sandbox->endpoint.addrs.addr, sizeof(described.addr));
	return described;
}

int sandbox_connect(struct sandbox *sandbox, uint32_t mtu, char why[WHY_SIZE])
{
	struct endpoint *endpoint = &sandbox->endpoint;
	const struct policy_sandbox described = describe(sandbox);
	struct policy_binding binding;
	int err = policy_join(sandbox->owner->agent->policies, &described, &sandbox->member,
			      &binding, why);

	_Static_assert(WHY_SIZE >= POLICY_ERROR_MAX, "policy_join() writes to why");
	if (err)
		return err;

	endpoint->value.flags = pods_flags(pods_find(sandbox->owner, endpoint));
	endpoint->value = bound(endpoint->value, &binding);
	err = wiring_connect(sandbox, mtu, why);
	if (err) {
		wiring_remove_entries(sandbox);
		policy_leave(sandbox->owner->agent->policies, take(sandbox->member));
		return err;
	}
	sandbox->state = SANDBOX_CONNECTED;
	return 0;
}

int sandbox_resume(struct sandbox *sandbox)
{
	const struct endpoint_value *value = &sandbox->endpoint.value;
	const struct policy_sandbox described = describe(sandbox);
	const struct policy_binding binding = {
		.ingress_set = value->ingress_set,
		.egress_set = value->egress_set,
		.flags = value->flags & POLICY_ENDPOINT_FLAGS,
	};
	int err = policy_restore(sandbox->owner->agent->policies, &described, &binding,
				 &sandbox->member);

	if (!err)
		sandbox->state = SANDBOX_CONNECTED;
	return err;
}

int endpoint_set_flags(struct endpoints *endpoints, const struct endpoint *endpoint, uint16_t mask,
		       uint16_t flags)
{
	struct sandbox *sandbox = sandbox_by_ifindex(endpoints, endpoint->value.ifindex);
	struct endpoint_value value = endpoint->value;

	if (!sandbox || sandbox->state != SANDBOX_CONNECTED)
		return -ENOTCONN;
	value.flags = (value.flags & ~mask) | (flags & mask);
	if (value.flags == endpoint->value.flags)
		return 0;
	return wiring_write_entries(sandbox, &value);
}

void sandboxes_follow_pod(struct endpoints *endpoints, const struct kube_pod *pod)
{
	struct sandbox *sandbox;

	DL_FOREACH(endpoints->sandboxes, sandbox) {
		struct endpoint *endpoint = &sandbox->endpoint;
		int err = 0;

		if (sandbox->state == SANDBOX_DISCONNECTED || !pods_match(endpoint, pod))
			continue;
		adopt_complete(sandbox);
		endpoint_set_flags(endpoints, endpoint, POD_FLAGS, pods_flags(pod));
		if (!endpoint->rebuilt && endpoint_note_pod(endpoint, pod))
			err = record_save(endpoints->record_dir, endpoint, false);
		if (err)
			log_warn("cannot record the labels of %s in %s: %s", sandbox_name(endpoint),
				 endpoints->record_dir, strerror(-err));
	}
}

static void disconnect(struct sandbox *sandbox)
{
	wiring_disconnect(sandbox);
	policy_leave(sandbox->owner->agent->policies, take(sandbox->member));
	sandbox->state = SANDBOX_DISCONNECTED;
	sandbox_unindex_addrs(sandbox);
	sandbox_announce(sandbox, ENDPOINT_REMOVED);
	ipam_release(sandbox->owner->agent->ipam, &sandbox->endpoint.addrs);
}

void sandbox_remove(struct sandbox *sandbox)
{
	struct endpoints *endpoints = sandbox->owner;

	log_debug("removing the sandbox of %s", sandbox_name(&sandbox->endpoint));
	if (sandbox->state == SANDBOX_WAITING)
		reconciler_mark(endpoints->reconciler);
	if (sandbox->state != SANDBOX_DISCONNECTED)
		disconnect(sandbox);
	record_delete(endpoints->record_dir, sandbox->endpoint.host_interface);
	sandbox_unregister(sandbox);
	endpoints->removals++;
}

static const struct ip_addr *lost_addr(const struct sandbox *sandbox)
{
	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		const struct ip_addr *addr = &sandbox->endpoint.addrs.addr[family];

		if (!addr_is_unset(addr) && ipam_is_lost(sandbox->owner->agent->ipam, addr))
			return addr;
	}
	return NULL;
}

/* Disconnects a sandbox for good, and tells the operator why. */
static void give_up(struct sandbox *sandbox, const char *reason, const char *cause)
{
	struct endpoints *endpoints = sandbox->owner;
	const struct kube_pod *pod = pods_find(endpoints, &sandbox->endpoint);
	char message[WHY_SIZE];

	snprintf(message, sizeof(message), "%s was disconnected, because %.180s: delete the pod",
		 sandbox_name(&sandbox->endpoint), cause);
	log_error("%s", message);
	cluster_event(endpoints->agent->cluster, pod ? &pod->meta : NULL, KUBE_WARNING, reason,
		      "%s", message);
	disconnect(sandbox);

	/* If this fails, the next agent finds the same cause and disconnects the sandbox again. */
	record_save(endpoints->record_dir, &sandbox->endpoint, true);
}

static void disconnect_if_lost(struct sandbox *sandbox)
{
	const struct ip_addr *addr = lost_addr(sandbox);
	char cause[WHY_SIZE];

	if (!addr || sandbox->state == SANDBOX_DISCONNECTED)
		return;
	snprintf(cause, sizeof(cause), "another node now holds the block of its address %s",
		 addr_text(addr));
	give_up(sandbox, "AddressLost", cause);
}

/* Returns 0 if the agent need wait no longer for this sandbox. */
static int connect_waiting(struct sandbox *sandbox, char why[WHY_SIZE])
{
	const struct agent *agent = sandbox->owner->agent;
	const char *obstacle;
	int err;

	if (!store_synced(agent->store, KUBE_ALL_KINDS)) {
		snprintf(why, WHY_SIZE, "the cluster's objects have not been read yet");
		return -EAGAIN;
	}
	adopt_complete(sandbox);
	obstacle = adopt_obstacle(sandbox);
	if (obstacle) {
		/* The running programs keep it under its true policy until they are replaced. */
		if (datapath_is_live(agent->datapath))
			give_up(sandbox, "PodNotAdopted", obstacle);
		return 0;
	}

	err = sandbox_connect(sandbox, 0, why);
	if (err && err != -EAGAIN && err != sandbox->logged_error) {
		log_error("cannot connect %s again: %s", sandbox_name(&sandbox->endpoint), why);
		sandbox->logged_error = err;
	}
	return err;
}

/* A sandbox that fails for any reason but -EAGAIN is tried again at each verification. */
static void review(struct sandbox *sandbox)
{
	struct endpoints *endpoints = sandbox->owner;
	char why[WHY_SIZE];

	disconnect_if_lost(sandbox);
	if (sandbox->state != SANDBOX_WAITING)
		return;
	sandbox->connect_error = connect_waiting(sandbox, why);
	if (sandbox->connect_error == -EAGAIN && !evtimer_pending(endpoints->retry, NULL))
		timer_arm(endpoints->retry, RETRY_MS);
	if (sandbox->connect_error)
		agent_not_ready(endpoints->agent, CONDITION, "%s is not connected yet: %s",
				sandbox_name(&sandbox->endpoint), why);
}

int sandbox_verify(struct sandbox *sandbox, char why[WHY_SIZE])
{
	int err = wiring_repair(sandbox, why);

	if (err == -ENODEV)
		sandbox_remove(sandbox);
	else if (err)
		log_error("%s: %s", sandbox_name(&sandbox->endpoint), why);
	return err;
}

/* May free the sandbox. */
static void do_tasks(struct sandbox *sandbox)
{
	unsigned int tasks = sandbox->tasks;
	char why[WHY_SIZE];

	sandbox->tasks = 0;
	if (tasks & TASK_RENEW_ROUTES)
		wiring_renew_routes(sandbox);
	if (tasks & TASK_REPAIR && sandbox_verify(sandbox, why) == -ENODEV)
		return;
	if (tasks & TASK_REVIEW)
		review(sandbox);
}

bool sandboxes_step(struct endpoints *endpoints, uint64_t deadline_ns)
{
	struct sandbox *sandbox, *next;
	bool waiting = false;

	DL_FOREACH_SAFE(endpoints->sandboxes, sandbox, next) {
		if (!sandbox->tasks)
			continue;
		do_tasks(sandbox);
		if (deadline_passed(deadline_ns))
			return true;
	}
	DL_FOREACH(endpoints->sandboxes, sandbox)
		waiting |= sandbox->state == SANDBOX_WAITING && sandbox->connect_error;
	if (!waiting)
		agent_ready(endpoints->agent, CONDITION);
	return false;
}

void sandboxes_reclaim(struct endpoints *endpoints)
{
	struct sandbox *sandbox, *next;
	struct link_info link;

	DL_FOREACH_SAFE(endpoints->sandboxes, sandbox, next) {
		if (wiring_get_link(endpoints, &sandbox->endpoint, &link) == -ENODEV)
			sandbox_remove(sandbox);
	}
}
