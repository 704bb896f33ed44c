/* Turns the tap's events into records and metrics, within limits that pods share fairly. */
#pragma once

#include "agent/datapath/tap.h"
#include "agent/endpoint/endpoint.h"
#include "agent/flow/collector.h"
#include "lib/base/hash_index.h"
#include "lib/flow/payload/messages.h"

struct observed_pod {
	struct hash_node node;
	uint32_t ifindex;
	struct pod_addrs addrs;
	bool attached; /* as far as is known, to this agent's programs */
	bool leaving;  /* it is forgotten once its last events have been read */

	struct observed_stream *streams; /* the one that has been quiet longest comes first */
	size_t memory;
	uint64_t second; /* in which it last had something to record */
	uint32_t recorded;
};

struct observer {
	struct collector *collector;
	struct tap *tap; /* NULL while flows.http.enabled is off */
	uint32_t record_rate;
	struct hash_index pods, streams;
	size_t memory;
	bool has_leaving;

	uint64_t now_ns;	   /* of the latest event */
	uint64_t second;	   /* the one that busy_pods[0] is for; [1] is for the one before */
	uint32_t busy_pods[2];	   /* that had something to record */
	uint64_t period, spent_ns; /* of the agent's CPU time */

	uint64_t skipped_records;
	uint64_t unread[UNREAD_COUNT];
};

/* Loads the tap. It logs a failure. The observer must be zeroed, and destroyed in any case. */
int observer_init(struct observer *observer, struct collector *collector, uint32_t record_rate);
void observer_destroy(struct observer *observer);

/* Reads one small batch of events. Returns whether more may be read at once. */
bool observer_read(void *observer);

/* NULL if it is not observed. */
struct observed_pod *observer_pod(const struct observer *observer, uint32_t ifindex);

/* Returns the pod's entry, which it adds if need be, or NULL without memory. */
struct observed_pod *observer_add(struct observer *observer, const struct endpoint *endpoint);
void observer_remove(struct observer *observer, uint32_t ifindex);

uint64_t observer_unread(const struct observer *observer, enum unread why);
