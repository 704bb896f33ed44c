/* Attaches the programs of bandwidth limits, which only limited pods and their queues have. */
#include <errno.h>

#include "agent/datapath/internal.h"

struct filter {
	const char *program;
	enum bpf_tc_attach_point direction;
	uint32_t priority;
};

static const struct filter pod_filters[] = {
	{ "weft_shape_out", BPF_TC_INGRESS, FILTER_PRIORITY - 1 },
	{ "weft_shape_in", BPF_TC_EGRESS, FILTER_PRIORITY + 1 },
};

/* A handover replaces the filters at FILTER_PRIORITY, and must leave this one alone. */
static const struct filter queue_filter = { "weft_shape_done", BPF_TC_INGRESS,
					    FILTER_PRIORITY + 1 };

/* A filter that is in place is not written again, which would be announced as a change. */
static int attach(struct datapath *datapath, const struct filter *filter, int ifindex)
{
	LIBBPF_OPTS(bpf_tc_hook, hook, .ifindex = ifindex, .attach_point = filter->direction);
	LIBBPF_OPTS(bpf_tc_opts, held, .handle = FILTER_USUAL, .priority = filter->priority);
	LIBBPF_OPTS(bpf_tc_opts, wanted, .handle = FILTER_USUAL, .priority = filter->priority,
		    .flags = BPF_TC_F_REPLACE,
		    .prog_fd = object_program_fd(datapath, filter->program));
	int error;

	if (!bpf_tc_query(&hook, &held) && held.prog_id == program_id(wanted.prog_fd))
		return 0;
	error = bpf_tc_hook_create(&hook);
	return error && error != -EEXIST ? error : bpf_tc_attach(&hook, &wanted);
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
	for (size_t i = 0; i < ARRAY_SIZE(pod_filters); i++) {
		LIBBPF_OPTS(bpf_tc_hook, hook, .ifindex = ifindex,
			    .attach_point = pod_filters[i].direction);
		LIBBPF_OPTS(bpf_tc_opts, filter, .handle = FILTER_USUAL,
			    .priority = pod_filters[i].priority);
		int error = bpf_tc_detach(&hook, &filter);

		/* EINVAL is what a link without the qdisc gives. */
		if (error && error != -ENOENT && error != -ENODEV && error != -EINVAL)
			return error;
	}
	return 0;
}
