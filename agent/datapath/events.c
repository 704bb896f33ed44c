/* Reading the dataplane's ring of events and its counters. */
#include <errno.h>
#include <sys/param.h>

#include "agent/datapath/internal.h"
#include "lib/base/log.h"

/* libbpf stops at a negative result, having consumed that record. */
static int deliver(void *context, void *record, size_t size)
{
	struct datapath *datapath = context;

	if (size >= sizeof(struct flow_event))
		datapath->handle(record, size, datapath->context);
	return --datapath->events_left ? 0 : -EAGAIN;
}

int events_open(struct datapath *datapath)
{
	datapath->ring =
		ring_buffer__new(object_map_fd(datapath, "weft_events"), deliver, datapath, NULL);
	return datapath->ring ? 0 : fail_errno(-errno, "cannot map weft_events");
}

int datapath_read_events(struct datapath *datapath, unsigned int limit,
			 void (*handle)(const struct flow_event *event, size_t size, void *context),
			 void *context)
{
	datapath->handle = handle;
	datapath->context = context;
	datapath->events_left = limit;
	if (limit)
		ring_buffer__consume(datapath->ring);
	if (datapath->events_left)
		datapath->unread_ends = 0;
	datapath->unread_ends -= MIN(datapath->unread_ends, limit);
	return limit - datapath->events_left;
}

int datapath_counters(struct datapath *datapath, struct counters *out)
{
	int cpus = libbpf_num_possible_cpus();
	AUTO(free) struct counters *each = cpus > 0 ? calloc(cpus, sizeof(*each)) : NULL;
	struct counters sum = {};
	uint32_t zero = 0;
	int error;

	if (!each)
		return cpus < 0 ? cpus : -ENOMEM;
	error = bpf_map_lookup_elem(object_map_fd(datapath, "weft_counters"), &zero, each);
	if (error)
		return error;
	for (int cpu = 0; cpu < cpus; cpu++) {
		for (int slot = 0; slot < DROP_SLOTS; slot++) {
			sum.drop_packets[slot] += each[cpu].drop_packets[slot];
			sum.drop_bytes[slot] += each[cpu].drop_bytes[slot];
		}
		for (enum eviction kind = 0; kind < EVICTION_COUNT; kind++)
			sum.evictions[kind] += each[cpu].evictions[kind];
		sum.connections += each[cpu].connections;
		sum.events_lost += each[cpu].events_lost;
		sum.xdp_packets += each[cpu].xdp_packets;
	}
	*out = sum;
	return 0;
}
