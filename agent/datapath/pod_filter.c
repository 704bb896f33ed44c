#include "agent/datapath/pod_filter.h"

#include <errno.h>

#include "agent/datapath/internal.h"

/* A filter that is in place is not written again, which would be announced as a change. */
int pod_filter_attach(const struct pod_filter *filter, int program_fd, int ifindex)
{
	LIBBPF_OPTS(bpf_tc_hook, hook, .ifindex = ifindex, .attach_point = filter->direction);
	LIBBPF_OPTS(bpf_tc_opts, held, .handle = FILTER_USUAL, .priority = filter->priority);
	LIBBPF_OPTS(bpf_tc_opts, wanted, .handle = FILTER_USUAL, .priority = filter->priority,
		    .flags = BPF_TC_F_REPLACE, .prog_fd = program_fd);
	int error;

	if (!bpf_tc_query(&hook, &held) && held.prog_id == program_id(program_fd))
		return 0;
	error = bpf_tc_hook_create(&hook);
	return error && error != -EEXIST ? error : bpf_tc_attach(&hook, &wanted);
}

int pod_filter_detach(const struct pod_filter *filter, int ifindex)
{
	LIBBPF_OPTS(bpf_tc_hook, hook, .ifindex = ifindex, .attach_point = filter->direction);
	LIBBPF_OPTS(bpf_tc_opts, held, .handle = FILTER_USUAL, .priority = filter->priority);
	int error = bpf_tc_detach(&hook, &held);

	/* EINVAL is what a link without the qdisc gives. */
	return error == -ENOENT || error == -ENODEV || error == -EINVAL ? 0 : error;
}
