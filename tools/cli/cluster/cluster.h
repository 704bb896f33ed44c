/* kubectl weft: commands that reach one agent through the API server, with the user's rights. */
#pragma once

#include "tools/cli/cluster/exec.h"

/* Runs the same command line on the one node that --node names, and copies its output. */
int cluster_forward(struct cli *cli);

/* The same through any node, but preferably that of a pod, NAMESPACE/NAME. Readers may use it. */
int cluster_forward_near(struct cli *cli, const char *pod);

/* GETs a JSON object from the agent that cluster_forward_near() would ask. Logs its failure. */
int cluster_get_near(struct cli *cli, const char *pod, const char *path, cJSON **reply);

/* Finds the node of a pod, NAMESPACE/NAME. It logs nothing, and `error` says what failed. */
int cluster_find_pod(struct remote *remote, const char *pod, struct remote_node **out,
		     struct parse_error *error);

/* Adds the command line, without the options that say how to reach the node, and `omitted`. */
void cluster_add_options(struct remote *remote, const char *omitted);

/* Moves a node's whole lines to the file, escaped for a terminal, and at its end the rest too. */
void cluster_copy_text(FILE *file, struct evbuffer *buffer, bool ended);

/* Copies a node's messages to standard error, once no other pod of the node will be tried. */
void cluster_copy_messages(struct remote_node *node);
