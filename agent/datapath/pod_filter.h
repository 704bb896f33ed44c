/* The tc filters that only some links have, before or after the one of the pipeline. */
#pragma once

#include <bpf/libbpf.h>

struct pod_filter {
	const char *program;
	enum bpf_tc_attach_point direction;
	uint32_t priority;
};

int pod_filter_attach(const struct pod_filter *filter, int program_fd, int ifindex);

/* Succeeds if the filter or the link is absent. */
int pod_filter_detach(const struct pod_filter *filter, int ifindex);
