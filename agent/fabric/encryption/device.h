/*
 * One of the node's WireGuard devices. The private key is only ever in the kernel and in this
 * struct, so a new agent takes it from the device, and a reboot makes a new one.
 */
#pragma once

#include "agent/core/agent.h"
#include "lib/linux/wireguard.h"

#define DEVICE_ERROR_SIZE 256

/* What the two devices have in common. */
struct device_context {
	struct agent *agent;
	struct netlink *route;
	struct wireguard_socket socket;
	uint16_t port;		       /* of slot 0 */
	char error[DEVICE_ERROR_SIZE]; /* describes the latest failure */
};

struct device {
	unsigned int slot;
	char name[IF_NAMESIZE];
	int ifindex;		       /* 0 if it is absent */
	int64_t created_s;	       /* when its key was made, as Unix time; 0 if it has none */
	struct wireguard_device state; /* as it was read, with what has been written since */
};

/* Sets up the struct, with the key of an earlier agent's device if there is one. */
int device_adopt(struct device_context *context, struct device *device, unsigned int slot);

/* Gives the struct a new key, which device_check() puts into the kernel. */
int device_new_key(struct device *device, int64_t now_s);

/* Creates or repairs the device, and reads its peers. -EOPNOTSUPP means a kernel without WireGuard.
 */
int device_check(struct device_context *context, struct device *device);

/*
 * Together these make its peers those of a list in order of key. They return as a step does. A peer
 * is pruned only by a call that comes a second after the first one that found it unwanted.
 */
typedef int device_peers_fn(struct device_context *context, struct device *device,
			    const struct wireguard_peers *wanted, uint64_t deadline_ns);
device_peers_fn device_put_peers, device_prune_peers;

/* WireGuard gives up on a peer after 90 seconds. This has device_put_peers() call it again. */
void device_retry_handshakes(struct device *device);

/* Deletes the device and forgets its key. */
int device_remove(struct device_context *context, struct device *device);

const struct wireguard_peer *device_peer(const struct device *device,
					 const struct wireguard_key *key);
struct wireguard_peer *peer_find(const struct wireguard_peers *peers,
				 const struct wireguard_key *key);
