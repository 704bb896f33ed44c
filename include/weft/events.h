/* What the dataplane tells the agent: records in the weft_events ring, and counters. */
#pragma once

#include "weft/drop.h"
#include "weft/maps.h"

enum event_type {
	EVENT_START,
	EVENT_UPDATE, /* on a long connection, every report_ticks */
	EVENT_END,    /* when the entries are removed, so the counts are final */
	EVENT_DROP,
	EVENT_DNS,
};

enum event_end {
	END_IDLE,
	END_FIN,
	END_RESET,
	END_UNANSWERED,
	END_REPLACED, /* its backend, pod or address went away */
};

/* How a TCP connection failed. */
enum tcp_failure {
	FAILURE_NONE,
	FAILURE_REFUSED,    /* a reset answered the SYN */
	FAILURE_UNANSWERED, /* nothing did */
	FAILURE_CLIENT_RESET,
	FAILURE_SERVER_RESET,
};

#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_PSH 0x08
#define TCP_ACK 0x10

/*
 * Connection events describe the original direction. A drop or a DNS message describes its own
 * packet, and has CONN_REPLY set if that is a reply. In a drop, `out` equals the key unless a
 * backend or a connection had been found.
 */
struct flow_event {
	__u8 type;   /* enum event_type */
	__u8 reason; /* enum drop or enum event_end */
	__u8 flags;  /* enum conn_flag */
	__u8 via;    /* enum conn_via */
	__u8 tcp_flags;
	__u8 icmp_type;
	__u8 icmp_code;
	__u8 encrypted; /* the connection began with a packet through WireGuard */
	__u64 time_ns;	/* CLOCK_MONOTONIC; for EVENT_END, of the last packet */
	__u64 start_ns;
	struct conn_key key; /* as it arrived */
	struct tuple out;    /* as it left */
	__u32 egress;	     /* policy decisions: see weft/policy.h */
	__u32 ingress;
	__u32 handshake_us;
	__u64 packets[2]; /* original and reply, since the start */
	__u64 bytes[2];
};
ASSERT_SIZE(flow_event, 144);

/*
 * EVENT_START for a host socket whose destination the socket hooks translated. Its packets show
 * only the backend, so this adds the Service frontend that the application asked for.
 */
struct socket_lb_event {
	struct flow_event flow;
	struct frontend_key frontend;
};

/* EVENT_UPDATE and EVENT_END. Each pair of counts is for the original and the reply direction. */
struct health_event {
	struct flow_event flow;
	struct tcp_counts total[2];
	struct tcp_counts unreported[2]; /* by earlier events */
	__u32 failure;			 /* enum tcp_failure */
	__u32 connect_reported;		 /* an earlier event had the handshake, or its failure */
};
ASSERT_SIZE(health_event, 184);

#define DNS_PAYLOAD_MAX 1232

/*
 * A pod's packet to or from port 53, or a query that was refused. The record ends with the payload,
 * which over TCP starts with DNS's length prefix.
 */
struct dns_event {
	struct flow_event flow;
	__u8 payload[DNS_PAYLOAD_MAX];
};

/* The state that a flow was in when it was evicted. */
enum eviction {
	EVICTION_UNANSWERED, /* or TCP that had not finished its handshake */
	EVICTION_ANSWERED,   /* of a protocol other than TCP */
	EVICTION_FINISHED,
	EVICTION_COUNT,
};

/* ---- weft_counters: one value for each CPU ---- */
#define DROP_SLOTS 64
_Static_assert(DROP_COUNT <= DROP_SLOTS, "drop counters");

struct counters {
	__u64 drop_packets[DROP_SLOTS];
	__u64 drop_bytes[DROP_SLOTS];
	__u64 connections; /* created */
	__u64 events_lost; /* to a full ring or the limit on drop reports */
	__u64 xdp_packets;
	__u64 evictions[EVICTION_COUNT];
	__u64 reserved[10];
};
