/* kubectl weft: commands that reach the agents through the API server, with the user's rights. */
#pragma once

#include "tools/cli/core/cli.h"

/* What every command takes besides its own options. */
extern const struct cli_option cluster_options[];

/* Runs a command that knows only its own node: status on every node, and any other on one. */
int cluster_run(struct cli *cli);

/*
 * Asks every agent for a path under /v1/flows, and hands over their lines merged by time. Nodes
 * that do not answer are named on standard error, and set *incomplete. It is an error if none does.
 */
int cluster_flows(struct cli *cli, const char *path, bool follow,
		  int (*receive)(const cJSON *line, void *context), void *context,
		  bool *incomplete);
