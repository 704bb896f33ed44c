/* Attaches the programs of bandwidth limits, which only limited pods and their queues have. */
#include "agent/datapath/internal.h"
#include "agent/datapath/pod_filter.h"

static const struct pod_filter pod_filters[] = {
	{ "weft_shape_out", BPF_TC_INGRESS, FILTER_PRIORITY - 1 },
	{ "weft_shape_in", BPF_TC_EGRESS, FILTER_PRIORITY + 1 },
};

/* A handover replaces the filters at FILTER_PRIORITY, and must leave this one alone. */
static const struct pod_filter queue_filter = { "weft_shape_done", BPF_TC_INGRESS,
						FILTER_PRIORITY + 1 };

static int attach(struct datapath *datapath, const struct pod_filter *filter, int ifindex)
{
	return pod_filter_attach(filter, object_program_fd(datapath, filter->program), ifindex);
}

int datapath_attach_queue(struct datapath *datapath, int ifindex)
{
	return attach(datapath, &queue_filter, ifindex);
}

int datapath_attach_shaper(struct datapath *datapath, int ifindex)
{
	int error = 0;

	for (size_t i = 0; !error && i < ARRAY_SIZE(pod_filters); i++)
		error = attach(datapath, &pod_filters[i], ifindex);
	return error;
}

int datapath_detach_shaper(int ifindex)
{
	int error = 0;

	for (size_t i = 0; !error && i < ARRAY_SIZE(pod_filters); i++)
		error = pod_filter_detach(&pod_filters[i], ifindex);
	return error;
}
