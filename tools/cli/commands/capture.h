/* What both ends of a capture share: tools/node/capture.c, and kubectl weft on a laptop. */
#pragma once

#include "tools/cli/core/cli.h"

#define SNAP_LENGTH_MAX 262144

struct pcap_header {
	uint32_t magic;
	uint16_t major, minor;
	uint32_t unused[2];
	uint32_t snap_length;
	uint32_t link_type;
};

struct pcap_record {
	uint32_t seconds, nanoseconds;
	uint32_t captured, length;
};

struct capture_limits {
	int64_t snap_length, count;
	uint64_t duration_ms; /* 0 for no limit */
};

/* Checks all the options. Returns 0, or explains and returns CLI_USAGE. */
int capture_read_limits(const struct cli *cli, struct capture_limits *out);

/* Opens the file of --write, or a copy of standard output. Logs its failure. */
int capture_open_output(const struct cli *cli, FILE **out);
