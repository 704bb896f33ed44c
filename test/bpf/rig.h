/*
 * One node in a network namespace of its own: an uplink, pods a and b, the tunnel device, and a
 * private dataplane. Programs run through BPF_PROG_TEST_RUN on those links.
 */
#pragma once

#include "agent/datapath/internal.h"
#include "test/bpf/frame.h"

#define RIG_CONN_ENTRIES 2048
#define RIG_FLOWS (RIG_CONN_ENTRIES / 2)

enum rig_link {
	LINK_UPLINK,
	LINK_FABRIC, /* the uplink's other end */
	LINK_A,
	LINK_B,
	LINK_TUNNEL,
	LINK_COUNT,
};

struct rig_run {
	const char *program; /* or the name of one of the tc program's hooks */
	enum rig_link link;
	bool forwarded;	       /* by the host's stack */
	enum rig_link came_by; /* if it was forwarded */
	uint32_t gso_size;
	uint32_t mark; /* in and out */
};

extern struct datapath *rig;
extern int rig_ifindex[LINK_COUNT];
extern const uint8_t rig_uplink_mac[6], rig_router_mac[6], rig_a_mac[6], rig_b_mac[6];

/* The enum hook that has this name, or 0. */
unsigned int rig_hook(const char *name);

/* Moves the process into new network and mount namespaces. */
void rig_isolate(void);

/* cmocka's group set-up and teardown. */
int rig_open(void **state);
int rig_close(void **state);

/* Empties the tables and the ring, then describes the cluster again. */
void rig_reset(void);

void rig_empty_map(const char *name);

/* Runs `ip` commands, one a line. */
void rig_ip(const char *commands);

/* Returns the program's result, and replaces the frame with what it made of it. */
int rig_run(struct rig_run *run, struct frame *frame);

/* Sends a frame into the uplink for real, since a test run cannot come out of the tunnel device. */
void rig_inject(const struct frame *frame);

/* These write in frame_family, and move the generation. */
void rig_endpoint(const char *pod, enum rig_link link, uint32_t ingress_set, uint32_t egress_set,
		  uint16_t flags);
void rig_route(const char *host, enum route_kind kind, const char *tunnel);

/* The backends are "HOST:PORT" words. They become both of the frontend's sets. */
void rig_service(const char *host, uint16_t port, uint8_t proto, const char *backends,
		 struct frontend_value frontend);

/* A port of 0 stands for all, and so does a protocol. A NULL peer is any peer. */
void rig_rule(uint32_t set, const char *peer, uint8_t proto, uint16_t port, uint32_t decision);

/* Makes every connection this much older, or as fresh as can be for 0. */
void rig_age(uint32_t ticks);
uint32_t rig_table_entries(enum table table);
uint32_t rig_conn_entries(void);
uint64_t rig_conn_packets(void);
void rig_sweep(void);
struct counters rig_counters(void);

/* Takes the waiting events of one type. The others are lost. */
size_t rig_events(enum event_type type, struct dns_event *out, size_t capacity);
