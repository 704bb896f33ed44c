/* The flow module's state, which its parts share. Nothing outside agent/flow needs this. */
#pragma once

#include "agent/core/agent.h"
#include "agent/flow/socket_lb.h"
#include "lib/flow/history/history.h"

/* Records that are looked at, and records that are written out, in one turn of the loop. */
#define SLICE_SCANNED 4096
#define SLICE_WRITTEN 64

struct flows {
	struct agent *agent;
	struct flow_origin origin;
	struct history history;
	struct naming *naming;
	struct stats *stats;
	struct exporter *exporter;
	struct reader *readers;
	struct event *timer;
	bool names_remote_pods;

	uint64_t opened_ns;
	uint64_t checked_ns; /* when the kernel's losses were last read */
	uint64_t floor_ns;   /* CLOCK_MONOTONIC: no record to come is older */
	uint64_t offset_ns;  /* from CLOCK_MONOTONIC to Unix time */

	uint64_t kernel_baseline; /* its count of lost events, as last read */
	uint64_t lost_in_kernel;
	uint64_t lost_by_readers;
	uint64_t lost_by_export;

	struct dialled dialled;
};

/* Moves waiting events into the history. Returns whether none is left. */
bool flows_collect(struct flows *flows);

/* Adds a record for the events that the kernel has lost since the last call, if any. */
void flows_note_losses(struct flows *flows);
