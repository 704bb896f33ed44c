/*
 * Encryption between nodes. WireGuard carries VXLAN packets, so a peer needs one allowed address
 * however many pods it has, and everything above the tunnel works as it does without encryption.
 */
#pragma once

#include "weft/link.h"
#include "weft/routes.h"

/*
 * A device has one private key. So that a new key can overlap the old one, a node has two slots,
 * each with its own device and port. Only one is in use, except during a rotation.
 */
#define WIREGUARD_SLOTS 2
#define WIREGUARD_DEVICE_PREFIX "weft-wg"

/* The outer IPv4 and UDP headers, WireGuard's header, and its authentication tag. */
#define WIREGUARD_OVERHEAD 60

/*
 * Marks a packet that the network would have routed, rather than one of the overlay. The receiver
 * treats it as if it had arrived on an uplink, so its connections survive a change of the setting.
 */
#define WIREGUARD_NATIVE_VNI 0x7766

enum encryption_mode {
	ENCRYPTION_OFF,
	ENCRYPTION_OPTIONAL, /* while it is being turned on or off */
	ENCRYPTION_REQUIRED,
};

/* WireGuard pads to a multiple of 16, which must not take a full packet past the uplink's MTU. */
WEFT_INLINE __u32 wireguard_device_mtu(__u32 uplink_mtu)
{
	return (uplink_mtu - WIREGUARD_OVERHEAD) & ~15U;
}

WEFT_INLINE __u32 wireguard_pod_mtu(__u32 uplink_mtu)
{
	return wireguard_device_mtu(uplink_mtu) - TUNNEL_OVERHEAD;
}

/*
 * The address of a node's slot inside WireGuard, which allows an address to only one key. Applied
 * to that address, this gives the node's own again.
 */
WEFT_INLINE __be32 wireguard_slot_address(__be32 node, __u32 slot)
{
	return node ^ CONSTANT_HTONL(0xf0000000) * slot;
}

/*
 * ---- weft_encrypted: a trie of struct ip_prefix, with values of struct route_value ----
 *
 * `tunnel` is the node that holds the address, if that is known. The kinds are:
 *
 *	ROUTE_NODE        another node's own address
 *	ROUTE_PODS        a pod's address
 *	ROUTE_UNASSIGNED  in a VNet subnet that has pods, so perhaps an unknown pod's
 *	ROUTE_OUTSIDE     nothing of the cluster's, as is any address that is absent
 */
enum wireguard_path_flag {
	PATH_LOCAL_SLOT = 1 << 0,  /* send by this node's slot 1, and not 0 */
	PATH_REMOTE_SLOT = 1 << 1, /* and to the other node's */
	PATH_ENCRYPTED = 1 << 2,   /* without this there is no key to use */
};

/*
 * ---- weft_machines: a trie of whole addresses that are ROUTE_UNASSIGNED in weft_encrypted ----
 *
 * The host sends to such an address only while it is known to be no pod's. A pod's node sends
 * nothing in clear, so cleartext from the address is proof. Until then the agent may vouch for it.
 */
struct machine_value {
	__u32 open_until_tick;
	__u32 wanted_tick;  /* when the host last sent to it, or tried to */
	__u32 queried_tick; /* likewise, for DNS queries */
};
ASSERT_SIZE(machine_value, 12);

/* How long cleartext from an address counts. It is about a day. */
#define MACHINE_HEARD_TICKS 80000
