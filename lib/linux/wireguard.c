#include "lib/linux/wireguard.h"

#include <assert.h>
#include <errno.h>
#include <linux/genetlink.h>
#include <linux/if_link.h>
#include <linux/time_types.h>
#include <linux/wireguard.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/random.h>

#include "lib/linux/netlink_internal.h"

#define BASE64_DIGITS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
#define KEY_DIGITS 43
#define KEEPALIVE_S 25

char *wireguard_key_format(char out[WIREGUARD_KEY_TEXT_SIZE], const struct wireguard_key *key)
{
	for (size_t i = 0; i < KEY_DIGITS; i++) {
		size_t byte = i * 6 / 8;
		unsigned int pair = key->bytes[byte] << 8 |
				    (byte + 1 < WIREGUARD_KEY_SIZE ? key->bytes[byte + 1] : 0);

		out[i] = BASE64_DIGITS[pair >> (10 - i * 6 % 8) & 63];
	}
	memcpy(out + KEY_DIGITS, "=", 2);
	return out;
}

int wireguard_key_parse(const char *text, struct wireguard_key *out)
{
	struct wireguard_key key = {};

	if (strspn(text, BASE64_DIGITS) != KEY_DIGITS)
		return -EINVAL;
	for (size_t i = 0; i < KEY_DIGITS; i++) {
		const char *digits = BASE64_DIGITS;
		unsigned int pair = (strchr(digits, text[i]) - digits) << (10 - i * 6 % 8);
		size_t byte = i * 6 / 8;

		key.bytes[byte] |= pair >> 8;
		if (byte + 1 < WIREGUARD_KEY_SIZE)
			key.bytes[byte + 1] |= pair & 0xff;
	}
	if (!wireguard_key_is_set(&key) || strcmp(text, wireguard_key_text(&key)) != 0)
		return -EINVAL;
	*out = key;
	return 0;
}

/* The kernel clamps a Curve25519 key, and doing the same lets it be compared with what is read. */
int wireguard_key_generate(struct wireguard_key *out)
{
	if (getentropy(out->bytes, sizeof(out->bytes)))
		return -errno;
	out->bytes[0] &= 248;
	out->bytes[WIREGUARD_KEY_SIZE - 1] = (out->bytes[WIREGUARD_KEY_SIZE - 1] & 127) | 64;
	return 0;
}

bool wireguard_key_is_set(const struct wireguard_key *key)
{
	return wireguard_key_compare(key, &(struct wireguard_key){}) != 0;
}

int wireguard_key_compare(const void *a, const void *b)
{
	return memcmp(a, b, WIREGUARD_KEY_SIZE);
}

int wireguard_create(struct netlink *route, const char *name)
{
	struct nlmsghdr *message = link_begin(route, 0);
	struct nlattr *info;

	mnl_attr_put_strz(message, IFLA_IFNAME, name);
	info = mnl_attr_nest_start(message, IFLA_LINKINFO);
	mnl_attr_put_strz(message, IFLA_INFO_KIND, WG_GENL_NAME);
	mnl_attr_nest_end(message, info);
	return netlink_send(route, NULL, NULL);
}

/* An absent or ill-sized attribute leaves the output alone. */
static void copy_attribute(void *out, size_t size, const struct nlattr *attribute)
{
	if (attribute && mnl_attr_get_payload_len(attribute) == size)
		memcpy(out, mnl_attr_get_payload(attribute), size);
}

static struct nlmsghdr *begin_generic(struct netlink *netlink, uint16_t family, uint8_t command,
				      uint16_t flags)
{
	struct nlmsghdr *message = netlink_begin(netlink, family, flags, GENL_HDRLEN);

	*(struct genlmsghdr *)mnl_nlmsg_get_payload(message) =
		(struct genlmsghdr){ .cmd = command, .version = WG_GENL_VERSION };
	return message;
}

static int parse_family(const struct nlmsghdr *message, void *family)
{
	const struct nlattr *table[CTRL_ATTR_FAMILY_ID + 1];

	netlink_attributes(message, GENL_HDRLEN, table, CTRL_ATTR_FAMILY_ID);
	copy_attribute(family, sizeof(uint16_t), table[CTRL_ATTR_FAMILY_ID]);
	return 0;
}

int wireguard_connect(struct wireguard_socket *socket)
{
	int err = socket->netlink ? 0 : netlink_open(&socket->netlink, NETLINK_GENERIC);

	if (err)
		return err;
	mnl_attr_put_strz(begin_generic(socket->netlink, GENL_ID_CTRL, CTRL_CMD_GETFAMILY, 0),
			  CTRL_ATTR_FAMILY_NAME, WG_GENL_NAME);
	err = netlink_send(socket->netlink, parse_family, &socket->family);
	return err == -ENOENT ? -EOPNOTSUPP : err;
}

static struct nlmsghdr *begin(struct wireguard_socket *socket, uint8_t command, int ifindex)
{
	struct nlmsghdr *message = begin_generic(socket->netlink, socket->family, command,
						 command == WG_CMD_GET_DEVICE ? NLM_F_DUMP : 0);

	mnl_attr_put_u32(message, WGDEVICE_A_IFINDEX, ifindex);
	return message;
}

static __be32 only_allowed_address(const struct nlattr *list)
{
	const struct nlattr *table[WGALLOWEDIP_A_MAX + 1], *item;
	uint8_t length = 0;
	__be32 address = 0;
	size_t count = 0;

	mnl_attr_for_each_nested(item, list) {
		netlink_nested(item, table, WGALLOWEDIP_A_MAX);
		copy_attribute(&address, sizeof(address), table[WGALLOWEDIP_A_IPADDR]);
		copy_attribute(&length, sizeof(length), table[WGALLOWEDIP_A_CIDR_MASK]);
		count++;
	}
	return count == 1 && length == 32 ? address : 0;
}

/* A peer that does not fit in one message of the dump continues in the next, with only its key. */
static int parse_peer(const struct nlattr *nest, struct wireguard_peers *peers)
{
	struct wireguard_peer *last = peers->count ? &peers->items[peers->count - 1] : NULL;
	const struct nlattr *table[WGPEER_A_MAX + 1];
	struct __kernel_timespec handshake = {};
	struct sockaddr_in endpoint = {};
	struct wireguard_peer peer = {};

	netlink_nested(nest, table, WGPEER_A_MAX);
	copy_attribute(&peer.key, sizeof(peer.key), table[WGPEER_A_PUBLIC_KEY]);
	if (table[WGPEER_A_ALLOWEDIPS])
		peer.allowed = only_allowed_address(table[WGPEER_A_ALLOWEDIPS]);
	if (last && wireguard_key_compare(last, &peer) == 0) {
		last->allowed = last->allowed ? 0 : peer.allowed;
		return 0;
	}
	copy_attribute(&endpoint, sizeof(endpoint), table[WGPEER_A_ENDPOINT]);
	copy_attribute(&handshake, sizeof(handshake), table[WGPEER_A_LAST_HANDSHAKE_TIME]);
	copy_attribute(&peer.received_bytes, sizeof(peer.received_bytes), table[WGPEER_A_RX_BYTES]);
	peer.endpoint = endpoint.sin_addr.s_addr;
	peer.port = ntohs(endpoint.sin_port);
	peer.handshake_s = handshake.tv_sec;
	return array_push(peers->items, peers->count, peer) ? 0 : -ENOMEM;
}

static int parse_device(const struct nlmsghdr *message, void *context)
{
	const struct nlattr *table[WGDEVICE_A_MAX + 1], *peer;
	struct wireguard_device *device = context;

	netlink_attributes(message, GENL_HDRLEN, table, WGDEVICE_A_MAX);
	copy_attribute(&device->private_key, WIREGUARD_KEY_SIZE, table[WGDEVICE_A_PRIVATE_KEY]);
	copy_attribute(&device->public_key, WIREGUARD_KEY_SIZE, table[WGDEVICE_A_PUBLIC_KEY]);
	copy_attribute(&device->port, sizeof(device->port), table[WGDEVICE_A_LISTEN_PORT]);
	if (!table[WGDEVICE_A_PEERS])
		return 0;
	mnl_attr_for_each_nested(peer, table[WGDEVICE_A_PEERS])
		if (parse_peer(peer, &device->peers))
			return -ENOMEM;
	return 0;
}

/* The family's number changes if the module is loaded again, so each read asks for it. */
int wireguard_read(struct wireguard_socket *socket, int ifindex, struct wireguard_device *out)
{
	struct wireguard_device device = {};
	int err = wireguard_connect(socket);

	if (err)
		return err;
	begin(socket, WG_CMD_GET_DEVICE, ifindex);
	err = netlink_send(socket->netlink, parse_device, &device);
	if (err) {
		free(device.peers.items);
		return err;
	}
	array_sort(device.peers.items, device.peers.count, wireguard_key_compare);
	*out = device;
	return 0;
}

int wireguard_configure(struct wireguard_socket *socket, int ifindex,
			const struct wireguard_key *private_key, uint16_t port)
{
	int err = wireguard_connect(socket);
	struct nlmsghdr *message;

	if (err)
		return err;
	message = begin(socket, WG_CMD_SET_DEVICE, ifindex);
	mnl_attr_put(message, WGDEVICE_A_PRIVATE_KEY, sizeof(*private_key), private_key);
	mnl_attr_put_u16(message, WGDEVICE_A_LISTEN_PORT, port);
	return netlink_send(socket->netlink, NULL, NULL);
}

static struct nlattr *begin_peer(struct nlmsghdr *message, const struct wireguard_key *key)
{
	struct nlattr *nest = mnl_attr_nest_start(message, 0);

	mnl_attr_put(message, WGPEER_A_PUBLIC_KEY, sizeof(*key), key);
	return nest;
}

/*
 * There is no command for a handshake, but turning keepalives on sends one at once, which needs a
 * session. They are turned off again, because thousands of idle peers should cost nothing.
 */
static void put_peer(struct nlmsghdr *message, const struct wireguard_peer *peer)
{
	struct sockaddr_in endpoint = { AF_INET, htons(peer->port), { peer->endpoint }, { 0 } };
	struct nlattr *nest = begin_peer(message, &peer->key), *list, *item;

	mnl_attr_put_u32(message, WGPEER_A_FLAGS, WGPEER_F_REPLACE_ALLOWEDIPS);
	mnl_attr_put(message, WGPEER_A_ENDPOINT, sizeof(endpoint), &endpoint);
	list = mnl_attr_nest_start(message, WGPEER_A_ALLOWEDIPS);
	item = mnl_attr_nest_start(message, 0);
	mnl_attr_put_u16(message, WGALLOWEDIP_A_FAMILY, AF_INET);
	mnl_attr_put(message, WGALLOWEDIP_A_IPADDR, sizeof(peer->allowed), &peer->allowed);
	mnl_attr_put_u8(message, WGALLOWEDIP_A_CIDR_MASK, 32);
	mnl_attr_nest_end(message, item);
	mnl_attr_nest_end(message, list);
	mnl_attr_put_u16(message, WGPEER_A_PERSISTENT_KEEPALIVE_INTERVAL, KEEPALIVE_S);
	mnl_attr_nest_end(message, nest);

	nest = begin_peer(message, &peer->key);
	mnl_attr_put_u16(message, WGPEER_A_PERSISTENT_KEEPALIVE_INTERVAL, 0);
	mnl_attr_nest_end(message, nest);
}

int wireguard_put_peers(struct wireguard_socket *socket, int ifindex,
			const struct wireguard_peer *peers, size_t count)
{
	struct nlmsghdr *message = begin(socket, WG_CMD_SET_DEVICE, ifindex);
	struct nlattr *list = mnl_attr_nest_start(message, WGDEVICE_A_PEERS);

	assert(count <= WIREGUARD_BATCH);
	for (size_t i = 0; i < count; i++)
		put_peer(message, &peers[i]);
	mnl_attr_nest_end(message, list);
	return netlink_send(socket->netlink, NULL, NULL);
}

int wireguard_remove_peer(struct wireguard_socket *socket, int ifindex,
			  const struct wireguard_key *key)
{
	struct nlmsghdr *message = begin(socket, WG_CMD_SET_DEVICE, ifindex);
	struct nlattr *list = mnl_attr_nest_start(message, WGDEVICE_A_PEERS);
	struct nlattr *nest = begin_peer(message, key);

	mnl_attr_put_u32(message, WGPEER_A_FLAGS, WGPEER_F_REMOVE_ME);
	mnl_attr_nest_end(message, nest);
	mnl_attr_nest_end(message, list);
	return netlink_send(socket->netlink, NULL, NULL);
}
