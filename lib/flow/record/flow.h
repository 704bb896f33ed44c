/*
 * A flow record: one event of a connection, a dropped packet, or a DNS, HTTP or TLS message, with
 * the names that its addresses had at the time. The agent makes records from the dataplane's
 * events, and the CLI reads them back from JSON.
 */
#pragma once

#include <cjson/cJSON.h>

#include "lib/flow/record/name.h"
#include "weft/events.h"

#define NS_PER_MS 1000000ULL
#define NS_PER_S 1000000000ULL

/* These extend enum event_type. */
#define EVENT_HTTP (EVENT_DNS + 1) /* a request, or with FLOW_REPLY a response */
#define EVENT_TLS (EVENT_DNS + 2)  /* a handshake, from the client to the server */
#define EVENT_LOST (EVENT_DNS + 3) /* stands for packets[0] events that the kernel lost */

enum flow_verdict {
	FLOW_FORWARDED,
	FLOW_DROPPED,
	FLOW_AUDIT,
};

enum flow_flag {
	FLOW_REPLY = 1 << 0,
	FLOW_INGRESS = 1 << 1,
	FLOW_EGRESS_DENIED = 1 << 2, /* or would be, under audit */
	FLOW_INGRESS_DENIED = 1 << 3,
	FLOW_ENCRYPTED = 1 << 7,
};

/* The ends of a TCP connection to which no node on its path is nearer than the one that reports. */
enum flow_nearest {
	NEAREST_CLIENT = 1 << 0,
	NEAREST_SERVER = 1 << 1,
};

enum flow_slot {
	FLOW_SOURCE,
	FLOW_DESTINATION,
	FLOW_SERVICE, /* the destination's, or a reply's source's */
	FLOW_EGRESS_POLICIES,
	FLOW_INGRESS_POLICIES,
	FLOW_MESSAGE,
	FLOW_SLOTS,
};

struct flow {
	uint64_t time_ns; /* Unix time */
	uint64_t start_ns;
	uint64_t duration_ns; /* of an HTTP response: since its request */
	uint64_t packets[2];  /* forward and reply, since the start */
	uint64_t bytes[2];
	struct flow_name *names[FLOW_SLOTS]; /* each holds a reference, or is NULL */

	/* The real ends: the sender before source NAT, and the backend of a Service. */
	struct tuple tuple;
	/* The source as the receiver sees it, and the destination as the sender wrote it. */
	struct tuple other;

	struct tcp_counts tcp[2]; /* forward and reply, since the start */
	uint32_t handshake_us;
	uint32_t dns_ttl;
	union {
		uint16_t dns_type;
		uint16_t http_status;
	};
	uint8_t dns_rcode;
	uint8_t event;	 /* enum event_type, or EVENT_LOST */
	uint8_t verdict; /* enum flow_verdict */
	uint8_t reason;	 /* enum drop or enum event_end */
	uint8_t flags;	 /* enum flow_flag */
	uint8_t via;	 /* enum conn_via */
	uint8_t proto;
	uint8_t tcp_flags;
	uint8_t icmp_type;
	uint8_t icmp_code;
	uint8_t failure; /* enum tcp_failure */
	uint8_t nearest; /* enum flow_nearest */
};

/* Drops the record's references, and leaves it without names. */
void flow_release(struct flow *flow);

bool flow_has_ports(const struct flow *flow);

/* Whether it is a start, an update or an end. */
static inline bool flow_is_connection(const struct flow *flow)
{
	return flow->event <= EVENT_END;
}

/* Whether it was read from a connection's payload. That connection has records of its own. */
static inline bool flow_is_payload(const struct flow *flow)
{
	return flow->event == EVENT_HTTP || flow->event == EVENT_TLS;
}

static inline bool flow_is_l7(const struct flow *flow)
{
	return flow->event == EVENT_DNS || flow_is_payload(flow);
}

/* The record's message if it is of this kind, or else NULL. */
static inline const struct flow_name *flow_message(const struct flow *flow, enum name_kind kind)
{
	return flow_name_kind(flow->names[FLOW_MESSAGE]) == kind ? flow->names[FLOW_MESSAGE] : NULL;
}

/* ---- The names of values. Each list is indexed by the value, and ends with NULL. ---- */

extern const char *const flow_events[];
extern const char *const flow_verdicts[];
extern const char *const flow_ends[];
extern const char *const flow_failures[];
extern const char *const flow_nearest_ends[];
extern const char *const flow_drops[];
extern const char *const flow_points[];	   /* by enum conn_via */
extern const char *const flow_tcp_flags[]; /* by bit */

/* The position of a word in the list, ignoring case, or -1. */
int flow_word_index(const char *const *words, const char *word);

/* "UNKNOWN" past the end of the list. */
const char *flow_word(const char *const *words, unsigned int index);

#define FLOW_SUMMARY_SIZE 512

/* For people: "TCP Flags: SYN", "DNS Query example.com. A". Returns out. */
char *flow_summary(char out[FLOW_SUMMARY_SIZE], const struct flow *flow);

/* ---- Time, as in RFC 3339 ---- */

#define FLOW_TIME_SIZE 40

char *flow_time_format(char out[FLOW_TIME_SIZE], uint64_t time_ns);

/* Also takes a bare date, as UTC. Returns 0 or -EINVAL. */
int flow_time_parse(const char *text, uint64_t *out_ns);

/* ---- JSON in the shape of Hubble's GetFlowsResponse ---- */

struct flow_origin {
	const char *node;
	uint64_t instance; /* with a record's number, makes its uuid */
};

/* NULL without memory. */
cJSON *flow_to_json(const struct flow *flow, const struct flow_origin *origin, uint64_t number);

/* A line for events that were lost in "PERF_EVENT_RING_BUFFER" or "HUBBLE_RING_BUFFER". */
cJSON *flow_loss_to_json(const char *source, uint64_t count, const char *node, uint64_t time_ns);

/* Reads what flow_to_json() or Hubble wrote under "flow". Returns 0 or -EINVAL. */
int flow_from_json(struct flow *out, const cJSON *json);
