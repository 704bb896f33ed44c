/*
 * The encryption module's reconciler.
 *
 * The order of a pass matters. A device has a peer for as long as the table names it, and has all
 * its peers before its key is published, so nobody is told to use a path that does not work yet.
 */
#include <errno.h>
#include <string.h>
#include <sys/param.h>

#include "agent/cluster/cluster.h"
#include "agent/fabric/encryption/internal.h"
#include "agent/fabric/routes.h"
#include "agent/fabric/tunnel.h"
#include "agent/host/vnet.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"

#define POLL_MIN_MS 100
#define IDLE_POLL_S 3600

/* After encryption is turned off, the devices stay until nothing has arrived for this long. */
#define QUIET_MS 5000

static struct plan_inputs inputs_of(const struct encryption *encryption)
{
	const struct agent *agent = encryption->agent;
	struct plan_inputs inputs = {
		.store = encryption->synced ? agent->store : NULL,
		.node_name = agent->node_name,
		.namespace = leases_namespace(agent),
		.devices = encryption->devices,
		.current = encryption->current,
		.required = encryption->required,
		.overlay = agent->ipam_mode == IPAM_OVERLAY,
		.gateways = routes_gateways(agent->routes),
		.routes = routes_wanted(agent->routes),
		.previous = &encryption->table.wanted,
	};

	inputs.pod_range_count = vnet_pod_ranges(agent, &inputs.pod_ranges);
	inputs.except_count = config_prefixes(agent->config, "wireguard.except", &inputs.except);
	return inputs;
}

int pass_check_devices(struct encryption *encryption)
{
	for (size_t slot = 0; slot < WIREGUARD_SLOTS; slot++) {
		struct device *device = &encryption->devices[slot];
		int err = device->created_s ? device_check(&encryption->context, device) : 0;

		if (err)
			return err;
	}
	return 0;
}

void pass_forget_changes(struct encryption *encryption)
{
	while (encryption->changed.count)
		free(encryption->changed.items[--encryption->changed.count]);
	free(take(encryption->changed.items));
}

int pass_plan_table(struct encryption *encryption)
{
	struct plan_inputs inputs = inputs_of(encryption);
	struct route_list wanted = {};
	struct members *members = &encryption->members;
	int err = (members->planned ? plan_changed_paths : plan_paths)(&inputs, members, &wanted);

	if (err)
		route_list_clear(&wanted);
	else
		err = route_table_set(&encryption->table, &wanted);
	if (!err || err == -EALREADY)
		return 0;
	encryption->must_plan = encryption->must_plan_all = true;
	return err == -EAGAIN ? RECONCILE_MORE : err;
}

static int plan_nodes(struct encryption *encryption)
{
	struct plan_inputs inputs = inputs_of(encryption);
	int err = encryption->planned && !encryption->must_plan_all ? 0 : -EAGAIN;

	for (size_t i = 0; !err && i < encryption->changed.count; i++)
		err = plan_member(&inputs, encryption->changed.items[i], &encryption->members,
				  &encryption->peers);
	pass_forget_changes(encryption);
	encryption->must_plan_all = false;
	if (!err)
		return 0;
	members_clear(&encryption->members);
	encryption->peers.count = 0;
	encryption->plans++;
	return plan_members(&inputs, &encryption->members, &encryption->peers);
}

static int begin_pass(struct encryption *encryption)
{
	int err = encryption->must_check ? pass_check_devices(encryption) : 0;

	if (err)
		return err;
	encryption->must_check = false;
	if (!encryption->synced)
		return 0;
	for (size_t slot = 0; encryption->must_retry_handshakes && slot < WIREGUARD_SLOTS; slot++)
		device_retry_handshakes(&encryption->devices[slot]);
	encryption->must_retry_handshakes = false;
	err = plan_nodes(encryption);
	encryption->must_plan = err;
	encryption->planned = encryption->must_write_peers = !err;
	return err;
}

static int on_each_device(struct encryption *encryption, device_peers_fn *act, uint64_t deadline_ns)
{
	int result = RECONCILE_DONE;

	for (size_t slot = 0; !result && slot < WIREGUARD_SLOTS; slot++)
		if (encryption->devices[slot].created_s)
			result = act(&encryption->context, &encryption->devices[slot],
				     &encryption->peers, deadline_ns);
	return result;
}

static int write_peers(struct encryption *encryption, uint64_t deadline_ns)
{
	int result = on_each_device(encryption, device_put_peers, deadline_ns);

	if (result)
		return result;
	encryption->must_write_peers = false;
	return pass_plan_table(encryption);
}

/* Only the devices can say that a handshake has happened, and they must be asked. */
static bool awaits_handshakes(const struct encryption *encryption)
{
	for (size_t i = 0; i < encryption->members.count; i++)
		if (member_is_silent(&encryption->members.items[i]) &&
		    !(encryption->required && handshakes_are_overdue(encryption)))
			return true;
	return rotation_is_under_way(encryption);
}

static bool has_draining_peers(const struct encryption *encryption)
{
	return encryption->devices[0].state.peers.count > encryption->peers.count ||
	       encryption->devices[1].state.peers.count > encryption->peers.count;
}

static void poll_again(struct encryption *encryption)
{
	encryption->poll_ms = MIN(MAX(encryption->poll_ms * 3 / 2, POLL_MIN_MS), POLL_MAX_MS);
	timer_arm(encryption->timer, encryption->poll_ms);
}

/* Programs on standby would not decrypt what the others send once they have the key. */
static int end_pass(struct encryption *encryption)
{
	struct datapath *datapath = encryption->agent->datapath;
	int64_t now = time(NULL);
	int result = 0;

	if (datapath_is_live(datapath) && datapath_node(datapath)->tunnel_ifindex) {
		publish_lease(encryption);
		result = rotation_advance(encryption, now);
	}
	if (result) {
		encryption->must_plan = true;
		encryption->poll_ms = 0;
		return result < 0 ? result : RECONCILE_MORE;
	}
	if (!encryption->published || awaits_handshakes(encryption) ||
	    has_draining_peers(encryption))
		poll_again(encryption);
	else
		timer_arm(encryption->timer,
			  MAX(MIN(rotation_due_s(encryption) - now, IDLE_POLL_S), 1) * 1000);
	return RECONCILE_DONE;
}

static int run_pass(struct encryption *encryption, uint64_t deadline_ns)
{
	int result = 0;

	if (!encryption->must_write_peers && !encryption->table.writing &&
	    (encryption->must_check || encryption->must_plan))
		result = begin_pass(encryption);
	if (!result && encryption->must_write_peers)
		result = write_peers(encryption, deadline_ns);
	if (!result)
		result = route_table_write(&encryption->table, deadline_ns);
	if (!result && encryption->planned)
		result = end_pass(encryption);
	if (!result && encryption->planned)
		result = on_each_device(encryption, device_prune_peers, deadline_ns);
	if (!result && (encryption->must_check || (encryption->must_plan && encryption->synced)))
		return RECONCILE_MORE;
	return result;
}

static uint64_t received_bytes(const struct encryption *encryption)
{
	uint64_t sum = 0;

	for (size_t slot = 0; slot < WIREGUARD_SLOTS; slot++)
		for (size_t i = 0; i < encryption->devices[slot].state.peers.count; i++)
			sum += encryption->devices[slot].state.peers.items[i].received_bytes;
	return sum;
}

/* With encryption off, other nodes go on encrypting until they see that the Lease has gone. */
static int wind_down(struct encryption *encryption, uint64_t deadline_ns)
{
	int result = route_table_write(&encryption->table, deadline_ns);

	if (!result)
		result = pass_check_devices(encryption);
	if (result)
		return result;
	if (encryption->synced)
		publish_lease(encryption);
	if (!encryption->published || !encryption->unused_since_ms ||
	    received_bytes(encryption) != encryption->received_bytes) {
		encryption->received_bytes = received_bytes(encryption);
		encryption->unused_since_ms = monotonic_ms();
	}
	if (monotonic_ms() - encryption->unused_since_ms >= QUIET_MS)
		for (size_t slot = 0; !result && slot < WIREGUARD_SLOTS; slot++)
			if (encryption->devices[slot].created_s)
				result = device_remove(&encryption->context,
						       &encryption->devices[slot]);
	if (!result && !has_device(encryption)) {
		datapath_node(encryption->agent->datapath)->encryption = ENCRYPTION_OFF;
		if (encryption->table.wanted.count)
			return route_table_set(&encryption->table, &(struct route_list){})
				       ? -ENOMEM
				       : RECONCILE_MORE;
		tunnel_need(encryption->agent->tunnel, TUNNEL_USER_ENCRYPTION, false);
	}
	if (has_device(encryption) || (encryption->synced && !encryption->published))
		poll_again(encryption);
	return result;
}

static void report_result(struct encryption *encryption, int err)
{
	struct agent *agent = encryption->agent;
	char *problem = encryption->context.error;

	if (err && !*problem)
		snprintf(problem, DEVICE_ERROR_SIZE, "cannot fill weft_encrypted: %s",
			 err == -ENOSPC ? "the table is full" : strerror(-err));
	if (err && strcmp(problem, encryption->problem) != 0) {
		log_error("%s", problem);
		cluster_event(agent->cluster, NULL, KUBE_WARNING, "EncryptionFailed", "%s",
			      problem);
	}
	snprintf(encryption->problem, sizeof(encryption->problem), "%s", err ? problem : "");

	/* A node that has published its key can serve, whatever fails later. */
	if (!agent->encrypts || encryption->has_been_ready || encryption->published ||
	    (!err && encryption->planned && !datapath_is_live(agent->datapath))) {
		encryption->has_been_ready = true;
		agent_ready(agent, "encryption");
	} else {
		agent_not_ready(agent, "encryption", "%s",
				err ? problem : "the node's key has not been published");
	}
}

int pass_step(void *context, uint64_t deadline_ns)
{
	struct encryption *encryption = context;
	int result;

	encryption->context.error[0] = '\0';
	result = encryption->agent->encrypts ? run_pass(encryption, deadline_ns)
					     : wind_down(encryption, deadline_ns);
	if (result < 0) {
		encryption->must_check = true;
		encryption->must_write_peers = false;
	}
	if (result <= 0)
		report_result(encryption, result);
	return result;
}
