#include "agent/fabric/encryption/device.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "agent/core/reconciler.h"
#include "agent/datapath/datapath.h"
#include "agent/host/host.h"
#include "lib/base/text.h"

/* Removing a peer discards the packets that are still queued for it, or on their way from it. */
#define DRAIN_MS 1000

/* The link's alias is a stored format, from which a new agent learns the key's age. */
#define ALIAS_PREFIX "weft key, format 1, made at "

static int explain(struct device_context *context, int err, const char *action,
		   const struct device *device)
{
	if (err == -EADDRINUSE)
		snprintf(context->error, sizeof(context->error),
			 "cannot %s %s: something else uses UDP port %u", action, device->name,
			 context->port + device->slot);
	else
		snprintf(context->error, sizeof(context->error), "cannot %s %s: %s", action,
			 device->name, strerror(-err));
	return err;
}

static void set_ifindex(const struct device_context *context, struct device *device, int ifindex)
{
	device->ifindex = ifindex;
	datapath_node(context->agent->datapath)->wireguard_ifindex[device->slot] = ifindex;
}

static void replace_state(struct device *device, const struct wireguard_device *state)
{
	for (size_t i = 0; i < device->state.peers.count; i++) {
		const struct wireguard_peer *old = &device->state.peers.items[i];
		struct wireguard_peer *same =
			old->remove_at_ms ? peer_find(&state->peers, &old->key) : NULL;

		if (same)
			same->remove_at_ms = old->remove_at_ms;
	}
	free(device->state.peers.items);
	device->state = *state;
}

/* A link without the alias is one whose creation was interrupted, and its key was never used. */
int device_adopt(struct device_context *context, struct device *device, unsigned int slot)
{
	struct link_info link;
	int64_t created_s;
	int err;

	device->slot = slot;
	snprintf(device->name, sizeof(device->name), WIREGUARD_DEVICE_PREFIX "%u", slot);
	err = link_find(context->route, device->name, &link);
	if (err && err != -ENODEV)
		return explain(context, err, "find", device);
	set_ifindex(context, device, err ? 0 : link.ifindex);
	if (err)
		return 0;
	if (strncmp(link.alias, ALIAS_PREFIX, strlen(ALIAS_PREFIX)) != 0 ||
	    text_parse_int(link.alias + strlen(ALIAS_PREFIX), 1, UINT32_MAX, &created_s))
		return device_remove(context, device);
	err = wireguard_read(&context->socket, link.ifindex, &device->state);
	if (err)
		return explain(context, err, "read", device);
	if (!wireguard_key_is_set(&device->state.private_key))
		return device_remove(context, device);
	device->created_s = created_s;
	return 0;
}

int device_new_key(struct device *device, int64_t now_s)
{
	int err = wireguard_key_generate(&device->state.private_key);

	if (!err)
		device->created_s = now_s;
	return err;
}

static void count_repair(const struct device_context *context, const struct device *device,
			 enum repair what)
{
	if (wireguard_key_is_set(&device->state.public_key))
		host_count_repair(context->agent->host, what, device->name);
}

static int find_or_create(struct device_context *context, struct device *device,
			  struct link_info *link)
{
	int err = link_find(context->route, device->name, link);

	if (err != -ENODEV)
		return err;
	err = wireguard_create(context->route, device->name);
	if (err)
		return err;
	count_repair(context, device, REPAIR_LINK);
	return link_find(context->route, device->name, link);
}

static int check_key(struct device_context *context, struct device *device)
{
	uint16_t port = context->port + device->slot;
	struct wireguard_device state;
	int err = wireguard_read(&context->socket, device->ifindex, &state);

	if (!err && (state.port != port ||
		     wireguard_key_compare(&state.private_key, &device->state.private_key) != 0)) {
		free(state.peers.items);
		err = wireguard_configure(&context->socket, device->ifindex,
					  &device->state.private_key, port);
		if (!err)
			err = wireguard_read(&context->socket, device->ifindex, &state);
	}
	if (!err)
		replace_state(device, &state);
	return err;
}

static int check_link(struct device_context *context, const struct device *device,
		      const struct link_info *link)
{
	uint32_t mtu = wireguard_device_mtu(host_fabric_mtu(context->agent->host));
	char alias[sizeof(link->alias)];
	struct nlmsghdr *message;
	struct ifinfomsg *header;
	int err;

	snprintf(alias, sizeof(alias), ALIAS_PREFIX "%" PRId64, device->created_s);
	if (link->flags & IFF_UP && link->mtu == mtu && strcmp(link->alias, alias) == 0)
		return 0;
	err = link_skip_link_local(context->route, link->ifindex);
	if (err)
		return err;
	message = link_begin(context->route, link->ifindex);
	header = mnl_nlmsg_get_payload(message);
	header->ifi_change = header->ifi_flags = IFF_UP;
	mnl_attr_put_u32(message, IFLA_MTU, mtu);
	mnl_attr_put(message, IFLA_IFALIAS, strlen(alias), alias);
	return netlink_send(context->route, NULL, NULL);
}

/* The dataplane must know the device before it is up, and not before it has proved to be WireGuard.
 */
int device_check(struct device_context *context, struct device *device)
{
	struct datapath *datapath = context->agent->datapath;
	struct link_info link;
	int err = find_or_create(context, device, &link);

	if (err)
		return explain(context, err, "create", device);
	device->ifindex = link.ifindex;
	err = check_key(context, device);
	if (err)
		return explain(context, err, "configure", device);
	set_ifindex(context, device, link.ifindex);
	if (!datapath_is_attached(datapath, ATTACH_UPLINK, link.ifindex))
		err = datapath_attach(datapath, ATTACH_UPLINK, link.ifindex);
	if (err)
		return explain(context, err, "attach programs to", device);
	err = check_link(context, device, &link);
	return err ? explain(context, err, "bring up", device) : 0;
}

struct wireguard_peer *peer_find(const struct wireguard_peers *peers,
				 const struct wireguard_key *key)
{
	if (!peers->count)
		return NULL;
	return bsearch(key, peers->items, peers->count, sizeof(*peers->items),
		       wireguard_key_compare);
}

const struct wireguard_peer *device_peer(const struct device *device,
					 const struct wireguard_key *key)
{
	return peer_find(&device->state.peers, key);
}

static bool is_written(const struct device *device, const struct wireguard_peer *wanted)
{
	const struct wireguard_peer *held = device_peer(device, &wanted->key);

	return held && held->endpoint == wanted->endpoint && held->port == wanted->port &&
	       held->allowed == wanted->allowed;
}

/* Notes what the kernel now holds. A new peer goes into its place in the order. */
static int note_written(struct wireguard_peers *peers, const struct wireguard_peer *written)
{
	struct wireguard_peer *held = peer_find(peers, &written->key);

	if (!held) {
		held = array_push(peers->items, peers->count, *written);
		if (!held)
			return -ENOMEM;
		for (; held > peers->items && wireguard_key_compare(held - 1, written) > 0; held--)
			*held = held[-1];
		*held = *written;
	}
	held->endpoint = written->endpoint;
	held->port = written->port;
	held->allowed = written->allowed;
	return 0;
}

int device_put_peers(struct device_context *context, struct device *device,
		     const struct wireguard_peers *wanted, uint64_t deadline_ns)
{
	for (size_t next = 0; next < wanted->count;) {
		struct wireguard_peer batch[WIREGUARD_BATCH];
		size_t count = 0;
		int err;

		for (; next < wanted->count && count < WIREGUARD_BATCH; next++)
			if (!is_written(device, &wanted->items[next]))
				batch[count++] = wanted->items[next];
		if (!count)
			break;
		err = wireguard_put_peers(&context->socket, device->ifindex, batch, count);
		for (size_t i = 0; !err && i < count; i++)
			err = note_written(&device->state.peers, &batch[i]);
		if (err)
			return explain(context, err, "add peers to", device);
		if (deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	return RECONCILE_DONE;
}

int device_prune_peers(struct device_context *context, struct device *device,
		       const struct wireguard_peers *wanted, uint64_t deadline_ns)
{
	struct wireguard_peers *held = &device->state.peers;
	uint64_t now_ms = monotonic_ms();
	int result = RECONCILE_DONE;

	for (size_t i = held->count; !result && i--;) {
		uint64_t *remove_at_ms = &held->items[i].remove_at_ms;

		if (peer_find(wanted, &held->items[i].key))
			*remove_at_ms = 0;
		else if (!*remove_at_ms)
			*remove_at_ms = now_ms + DRAIN_MS;
		if (!*remove_at_ms || now_ms < *remove_at_ms)
			continue;
		result = wireguard_remove_peer(&context->socket, device->ifindex,
					       &held->items[i].key);
		if (result)
			return explain(context, result, "remove a peer from", device);
		held->count--;
		memmove(&held->items[i], &held->items[i + 1],
			(held->count - i) * sizeof(*held->items));
		result = deadline_passed(deadline_ns) ? RECONCILE_MORE : RECONCILE_DONE;
	}
	return result;
}

void device_retry_handshakes(struct device *device)
{
	for (size_t i = 0; i < device->state.peers.count; i++)
		if (!device->state.peers.items[i].handshake_s)
			device->state.peers.items[i].port = 0;
}

int device_remove(struct device_context *context, struct device *device)
{
	int err = device->ifindex ? link_delete(context->route, device->ifindex) : 0;

	if (err)
		return explain(context, err, "remove", device);
	set_ifindex(context, device, 0);
	device->created_s = 0;
	replace_state(device, &(struct wireguard_device){});
	return 0;
}
