/* The kernel's WireGuard, over generic netlink. Functions return 0 or a negative errno. */
#pragma once

#include "lib/base/array.h"
#include "lib/linux/netlink.h"

#define WIREGUARD_KEY_SIZE 32
#define WIREGUARD_KEY_TEXT_SIZE 45

/* The most peers that fit in one request. */
#define WIREGUARD_BATCH 24

/* All zeroes stands for no key. */
struct wireguard_key {
	uint8_t bytes[WIREGUARD_KEY_SIZE];
};

/* Keys as text are in base64, as wg(8) shows them. */
char *wireguard_key_format(char out[WIREGUARD_KEY_TEXT_SIZE], const struct wireguard_key *key);
int wireguard_key_parse(const char *text, struct wireguard_key *out);
#define wireguard_key_text(key) wireguard_key_format((char[WIREGUARD_KEY_TEXT_SIZE]){ 0 }, key)

int wireguard_key_generate(struct wireguard_key *out);
bool wireguard_key_is_set(const struct wireguard_key *key);

/* Compares two keys, or two structs that begin with one, as for qsort(). */
int wireguard_key_compare(const void *a, const void *b);

struct wireguard_peer {
	struct wireguard_key key;
	__be32 endpoint;
	uint16_t port;
	__be32 allowed; /* its one allowed address; 0 if the kernel has anything else */

	/* These are only read. */
	int64_t handshake_s; /* Unix time of the latest; 0 if there has been none */
	uint64_t received_bytes;

	uint64_t remove_at_ms; /* the caller's own note; 0 when read */
};

ARRAY(wireguard_peers, struct wireguard_peer);

struct wireguard_device {
	struct wireguard_key private_key, public_key;
	uint16_t port;
	struct wireguard_peers peers; /* in order of key; the caller frees the items */
};

/* Zero it, and close `netlink` when done. */
struct wireguard_socket {
	struct netlink *netlink;
	uint16_t family;
};

/* Has the kernel load the module. -EOPNOTSUPP if it has none. The other calls do this themselves.
 */
int wireguard_connect(struct wireguard_socket *socket);

/* Takes a NETLINK_ROUTE socket. -EOPNOTSUPP if the kernel has no WireGuard. */
int wireguard_create(struct netlink *route, const char *name);

/* -EOPNOTSUPP if the link is of another kind. */
int wireguard_read(struct wireguard_socket *socket, int ifindex, struct wireguard_device *out);
int wireguard_configure(struct wireguard_socket *socket, int ifindex,
			const struct wireguard_key *private_key, uint16_t port);

/*
 * These two must follow a read. The first adds or changes up to WIREGUARD_BATCH peers, and starts a
 * handshake with each that needs one.
 */
int wireguard_put_peers(struct wireguard_socket *socket, int ifindex,
			const struct wireguard_peer *peers, size_t count);

/* Blocks for an RCU grace period. Succeeds if the peer is absent. */
int wireguard_remove_peer(struct wireguard_socket *socket, int ifindex,
			  const struct wireguard_key *key);
