/*
 * The encryption module: the node's WireGuard devices, their peers, the table that tells the
 * dataplane what to encrypt, and the Lease that gives other nodes the public key.
 */
#include <errno.h>
#include <string.h>

#include "agent/cluster/cluster.h"
#include "agent/fabric/encryption/internal.h"
#include "agent/fabric/routes.h"
#include "agent/fabric/tunnel.h"
#include "agent/host/vnet.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"
#include "lib/policy/must.h"

#define KINDS (KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_LEASE) | KUBE_BIT(KUBE_SLICE))
#define DELAY_MS 10

/* Past this many changes in one pass, planning the whole cluster is quicker. */
#define CHANGES_MAX 500

static const struct config_key keys[] = {
	{ "wireguard.transition", CONFIG_BOOL, "false",
	  .help = "Also exchange cleartext with nodes that have no key. Set it only while a running cluster turns encryption on or off." },
	{ "wireguard.port", CONFIG_INT, "8473",
	  "WireGuard uses this UDP port and the next, which must be open between nodes.", .min = 1,
	  .max = UINT16_MAX - 1 },
	{ "wireguard.rotationInterval", CONFIG_DURATION, "30d",
	  .help = "The age at which a node replaces its key. 0 means never." },
	{ "wireguard.except", CONFIG_PREFIXES,
	  .help = "With ipam: vnet, the addresses in the pods' subnets that are neither pods nor nodes, such as private endpoints. Pods exchange nothing with any other unknown address there." },
	{},
};

static void mark(void *context)
{
	struct encryption *encryption = context;

	encryption->must_plan = true;
	encryption->poll_ms = 0;
	reconciler_mark(encryption->reconciler);
}

static void mark_devices(void *context)
{
	struct encryption *encryption = context;

	encryption->must_check = true;
	reconciler_mark(encryption->reconciler);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	mark_devices(context);
}

/* A failed attempt raises notifications of its own, so a failing device waits for the retry. */
static void on_link_event(int ifindex, void *context)
{
	struct encryption *encryption = context;

	if (encryption->problem[0] || (ifindex != encryption->devices[0].ifindex &&
				       ifindex != encryption->devices[1].ifindex))
		return;
	encryption->must_check = true;
	mark(encryption);
}

static int verify(void *context, bool restart, uint64_t deadline_ns)
{
	struct encryption *encryption = context;
	size_t damaged = 0;
	int result;

	if (!encryption->agent->encrypts)
		return RECONCILE_DONE;
	result = route_table_verify(&encryption->table, restart, deadline_ns, &damaged);
	if (result != RECONCILE_MORE) {
		encryption->must_retry_handshakes = true;
		mark_devices(encryption);
	}
	while (damaged--)
		host_count_repair(encryption->agent->host, REPAIR_TABLE, "weft_encrypted");
	return result;
}

static void mark_all(struct encryption *encryption)
{
	encryption->must_plan_all = true;
	mark(encryption);
}

/* The routes follow this node's own addresses, which it publishes, and the pods that route. */
static void on_routes(void *context)
{
	struct encryption *encryption = context;
	const struct gateway_ranges *gateways = routes_gateways(encryption->agent->routes);
	bool has_gateways = encryption->agent->vnet && gateways && gateways->count;

	encryption->must_plan_all |= has_gateways || encryption->had_gateways;
	encryption->had_gateways = has_gateways;
	mark(encryption);
}

/* This includes what decides which of two Nodes an address belongs to. */
static bool same_addresses(const struct kube_node *a, const struct kube_node *b)
{
	if (!a || !b || a->address_count != b->address_count ||
	    a->meta.created_s != b->meta.created_s || a->meta.deleting != b->meta.deleting ||
	    a->unreachable != b->unreachable)
		return false;
	for (size_t i = 0; i < a->address_count; i++)
		if (a->addresses[i].internal != b->addresses[i].internal ||
		    !addr_equal(&a->addresses[i].addr, &b->addresses[i].addr))
			return false;
	return true;
}

static void on_node_change(struct encryption *encryption, const char *name,
			   const struct kube_object *old, const struct kube_object *new)
{
	const struct agent *agent = encryption->agent;
	bool is_node = (new ? new : old)->kind == KUBE_NODE;
	bool matters = agent->encrypts &&
		       !(is_node && same_addresses(kube_as_node(old), kube_as_node(new)));

	if (strcmp(name, agent->node_name) == 0) {
		encryption->must_plan_all |= is_node && matters;
		mark(encryption);
		return;
	}
	if (!matters)
		return;
	if (!new)
		machines_note_departure(
			&encryption->machines,
			is_node ? key_lease_find(agent->store, leases_namespace(agent), name)
				: kube_as_lease(old));
	if (encryption->planned && encryption->changed.count < CHANGES_MAX)
		must(array_push(encryption->changed.items, encryption->changed.count,
				must(strdup(name))));
	else
		encryption->must_plan_all = true;
	mark(encryption);
}

static void on_change(void *context, const struct kube_object *old, const struct kube_object *new)
{
	struct encryption *encryption = context;
	const struct kube_object *object = new ? new : old;

	if (object->kind == KUBE_NODE)
		on_node_change(encryption, object->name, old, new);
	else if (object->kind == KUBE_LEASE &&
		 strncmp(object->name, KEY_LEASE_PREFIX, strlen(KEY_LEASE_PREFIX)) == 0)
		on_node_change(encryption, object->name + strlen(KEY_LEASE_PREFIX), old, new);
	else if (object->kind == KUBE_SLICE && encryption->agent->encrypts &&
		 strcmp(kube_as_slice(object)->service, "kubernetes") == 0)
		mark_all(encryption);
}

static void on_batch(void *context)
{
	struct encryption *encryption = context;

	if (encryption->synced || !store_synced(encryption->agent->store, KINDS))
		return;
	encryption->synced = true;
	mark(encryption);
}

static int adopt_devices(struct encryption *encryption)
{
	int err = netlink_open(&encryption->context.route, NETLINK_ROUTE);

	if (err)
		return fail_errno(err, "cannot open netlink");
	for (unsigned int slot = 0; slot < WIREGUARD_SLOTS; slot++) {
		err = device_adopt(&encryption->context, &encryption->devices[slot], slot);
		if (err)
			return fail(err, "%s", encryption->context.error);
	}
	encryption->current = encryption->devices[1].created_s > encryption->devices[0].created_s;
	return 0;
}

static int refuse_kernel(void)
{
	return fail(-EOPNOTSUPP, "encryption: this kernel has no WireGuard. Install its wireguard "
				 "module, use a node image that has one, or set encryption to off");
}

/* The dataplane is closed first, so that an agent that cannot go on leaves no cleartext flowing. */
static int turn_on(struct encryption *encryption)
{
	static const struct host_observer observer = { .changed = mark_devices,
						       .link_gone = on_link_event,
						       .link_disturbed = on_link_event };
	struct agent *agent = encryption->agent;
	struct node_state *node = datapath_node(agent->datapath);
	int err = encryption->table.wanted.count ? 0 : pass_plan_table(encryption);
	bool was_off = !node->encryption;

	node->encryption = encryption->required ? ENCRYPTION_REQUIRED : ENCRYPTION_OPTIONAL;
	datapath_invalidate(agent->datapath);
	if (!err)
		err = route_table_write(&encryption->table, NO_DEADLINE);
	if (err)
		return fail_errno(err, "cannot write weft_encrypted");
	/* The running programs were then loaded without the code that refuses cleartext. */
	err = was_off ? datapath_reattach(agent->datapath) : 0;
	if (!err)
		err = adopt_devices(encryption);
	if (err)
		return err;
	if (!has_device(encryption))
		err = device_new_key(&encryption->devices[0], time(NULL));
	if (err)
		return fail_errno(err, "cannot make a key");
	if (pass_check_devices(encryption) == -EOPNOTSUPP)
		return refuse_kernel();

	agent_not_ready(agent, "encryption", "the node's key has not been published");
	tunnel_need(agent->tunnel, TUNNEL_USER_ENCRYPTION, true);
	encryption->routes_listener = (struct listener){ on_routes, encryption, NULL };
	routes_listen(agent->routes, &encryption->routes_listener);
	/* Programs on standby cannot publish, and no pod can start beside them. */
	if (agent->vnet && encryption->required && datapath_is_live(agent->datapath))
		vnet_set_published(agent->vnet, "");
	if (agent->vnet)
		machines_start(encryption);
	mark_devices(encryption);
	return host_observe(agent->host, &observer, encryption);
}

/* The table's addresses stay, because they are what a decrypted packet's source is checked by. */
static int stop_encrypting(struct route_table *table)
{
	struct route_list wanted = {};

	for (size_t i = 0; i < table->wanted.count; i++) {
		struct route_entry entry = table->wanted.entries[i];

		entry.value.flags = 0;
		if (!array_push(wanted.entries, wanted.count, entry)) {
			route_list_clear(&wanted);
			return -ENOMEM;
		}
	}
	return route_table_set(table, &wanted);
}

static int turn_off(struct encryption *encryption)
{
	struct node_state *node = datapath_node(encryption->agent->datapath);
	int err = 0;

	if (node->encryption)
		node->encryption = ENCRYPTION_OPTIONAL;
	if (node->encryption || if_nametoindex(WIREGUARD_DEVICE_PREFIX "0") ||
	    if_nametoindex(WIREGUARD_DEVICE_PREFIX "1"))
		err = adopt_devices(encryption);
	if (!err)
		err = stop_encrypting(&encryption->table);
	if (!err && pass_step(encryption, NO_DEADLINE) != RECONCILE_DONE)
		reconciler_mark(encryption->reconciler);
	return err;
}

static int check_settings(const struct agent *agent)
{
	int64_t port = config_int(agent->config, "wireguard.port");
	int64_t tunnel_port = config_int(agent->config, "tunnel.port");

	if (agent->encrypts && tunnel_port >= port && tunnel_port < port + WIREGUARD_SLOTS)
		return fail(-EINVAL,
			    "wireguard.port: neither it nor the next port may be tunnel.port");
	return 0;
}

/* A release that has no such settings does not encrypt. */
static int check_step(const struct agent *agent)
{
	const cJSON *old = agent_running_settings(agent);
	const cJSON *mode = cJSON_GetObjectItemCaseSensitive(old, "encryption");
	bool encrypted = strcmp(cJSON_GetStringValue(mode) ?: "off", "off") != 0;

	if (!old || encrypted == agent->encrypts ||
	    (encrypted ? cJSON_IsTrue(cJSON_GetObjectItemCaseSensitive(old, "wireguard.transition"))
		       : config_bool(agent->config, "wireguard.transition")))
		return 0;
	return fail(-EDOM, "encryption cannot change in one rollout, which would cut connections. "
			   "Go by way of wireguard.transition, as docs/guides/encryption.md says");
}

static int encryption_check(struct agent *agent)
{
	struct wireguard_socket socket = {};
	int err = agent->encrypts ? wireguard_connect(&socket) : 0;

	netlink_close(socket.netlink);
	if (err == -EOPNOTSUPP)
		return refuse_kernel();
	return check_settings(agent) ?: check_step(agent);
}

static int encryption_open(struct agent *agent)
{
	static const struct reconciler_ops ops = { "encryption", DELAY_MS, .step = pass_step,
						   .verify = verify };
	struct encryption *encryption = agent->encryption = calloc(1, sizeof(*encryption));
	struct store_subscriber subscriber = { KINDS, on_change, on_batch, encryption };
	struct node_state *node = datapath_node(agent->datapath);
	int err;

	if (!encryption)
		return -ENOMEM;
	encryption->agent = encryption->context.agent = agent;
	err = check_settings(agent);
	if (err)
		return err;
	if (agent->encrypts)
		node->wireguard_port = (uint16_t)config_int(agent->config, "wireguard.port");
	encryption->context.port = node->wireguard_port;
	encryption->required = !config_bool(agent->config, "wireguard.transition");
	encryption->timer = evtimer_new(agent->base, on_timer, encryption);
	if (!encryption->timer || store_subscribe(agent->store, &subscriber) ||
	    reconciler_new(&encryption->reconciler, agent, &ops, encryption))
		return fail_errno(-ENOMEM, "cannot follow the nodes' keys");
	err = route_table_load(&encryption->table, agent->datapath, TABLE_ENCRYPTED);
	if (err)
		return fail_errno(err, "cannot read weft_encrypted");
	return agent->encrypts ? turn_on(encryption) : turn_off(encryption);
}

static void encryption_close(struct agent *agent)
{
	struct encryption *encryption = take(agent->encryption);

	if (!encryption)
		return;
	store_unsubscribe(agent->store, encryption);
	cluster_cancel(agent->cluster, encryption);
	timer_free(encryption->timer);
	netlink_close(encryption->context.route);
	netlink_close(encryption->context.socket.netlink);
	for (size_t slot = 0; slot < WIREGUARD_SLOTS; slot++)
		free(encryption->devices[slot].state.peers.items);
	machines_stop(&encryption->machines);
	pass_forget_changes(encryption);
	members_clear(&encryption->members);
	free(encryption->peers.items);
	route_table_clear(&encryption->table);
	free(encryption);
}

const struct module encryption_module = {
	.name = "encryption",
	.keys = keys,
	.check = encryption_check,
	.open = encryption_open,
	.close = encryption_close,
	.status = encryption_status,
	.metrics = encryption_metrics,
};
