/* Why a packet was dropped. Names and numbers below 256 are Hubble's, with the same meaning. */
#pragma once

/* X(name, number in flow records, meaning). Counters are stored by position: only append. */
#define DROP_REASONS(X)                                                                            \
	X(INVALID_SOURCE_IP, 132, "the source address is not the sender's")                        \
	X(POLICY_DENIED, 133, "the pod is isolated and no policy allows this")                     \
	X(POLICY_DENY, 181, "a policy rule denies this")                                           \
	X(INVALID_PACKET_DROPPED, 134, "malformed packet, or one with a source route")             \
	X(UNSUPPORTED_L3_PROTOCOL, 139, "neither untagged IPv4 nor IPv6")                          \
	X(STALE_OR_UNROUTABLE_IP, 151, "no pod or node holds the destination address")             \
	X(CT_MAP_INSERTION_FAILED, 155, "the connection table is full")                            \
	X(SERVICE_BACKEND_NOT_FOUND, 158, "the Service has no backend for this client and port")   \
	X(NO_MAPPING_FOR_NAT_MASQUERADE, 167, "no source port or address is free for NAT")         \
	X(FIB_LOOKUP_FAILED, 169, "the node has no route to the destination")                      \
	X(FIRST_LOGICAL_DATAGRAM_FRAGMENT_NOT_FOUND, 175, "a fragment came before the first one")  \
	X(DENIED_BY_LB_SRC_RANGE_CHECK, 177, "the client is not in loadBalancerSourceRanges")      \
	X(TTL_EXCEEDED, 196, "the hop limit ran out")                                              \
	X(PACKET_TOO_BIG, 256, "larger than the path's MTU; the sender was told")                  \
	X(TUNNEL_SOURCE_MISMATCH, 257, "tunnelled by a host that does not own the inner source")   \
	X(TUNNEL_PORT_BLOCKED, 258, "would reach the tunnel port with the node's address")         \
	X(WIRESERVER_BLOCKED, 259, "pods may not reach the wireserver's HTTP ports")               \
	X(IMDS_BLOCKED, 260, "this pod may not reach the instance metadata service")               \
	X(UNRELATED_ICMP_ERROR, 261, "an ICMP error about no known connection")                    \
	X(CONNECTION_QUOTA_EXCEEDED, 262, "one end holds its whole share of connections")          \
	X(CONNECTION_NOT_FOUND, 263, "mid-stream TCP to a Service, with no known connection")      \
	X(PORT_TRANSLATION_UNSUPPORTED, 264, "Fragmented SCTP whose port has to change")           \
	X(PACKET_REWRITE_FAILED, 265, "the kernel refused to change the packet")                   \
	X(SERVICE_NOT_FOUND, 280, "no Service has this address of the Service range")              \
	X(MULTICAST_UNSUPPORTED, 281, "pods have no multicast or broadcast")                       \
	X(BANDWIDTH_EXCEEDED, 290, "the queue of the pod's bandwidth limit is full")               \
	X(NO_EGRESS_GATEWAY, 194, "no egress gateway can send this from its policy's address")     \
	X(UNENCRYPTED_TRAFFIC, 195, "it had to come through WireGuard, and came in clear")         \
	X(NO_ENCRYPTION_KEY, 310, "it must be encrypted, and no key is known for its destination") \
	X(DNS_QUERY_DENIED, 300, "no policy lets the pod ask for this name")                       \
	X(DNS_UNREADABLE, 301, "policy has to read this DNS packet, and cannot")                   \
	X(DROPPED_BY_HOST, 282, "the host's stack neither answered this SYN nor sent it on")

enum drop {
	DROP_NONE,
#define X(name, number, meaning) DROP_##name,
	DROP_REASONS(X)
#undef X
	DROP_COUNT,
};
