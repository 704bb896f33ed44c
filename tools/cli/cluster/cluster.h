/* kubectl weft: commands that reach the agents through the API server, with the user's rights. */
#pragma once

#include "tools/cli/core/cli.h"

/* Runs the same command line on the one node that --node names, and copies its output. */
int cluster_forward(struct cli *cli);

/* The same through any node, but preferably that of a pod, NAMESPACE/NAME. Readers may use it. */
int cluster_forward_near(struct cli *cli, const char *pod);

/*
 * Asks every agent for a path under /v1/flows, and passes their lines to `receive` in order of
 * time. A node that does not answer is named on standard error, and sets *incomplete. It is an
 * error if none answers.
 */
int cluster_flows(struct cli *cli, const char *path, bool follow,
		  int (*receive)(const cJSON *line, void *context), void *context,
		  bool *incomplete);
