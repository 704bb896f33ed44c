/* The parts of `weft doctor`. Each check adds findings to one list, which is also its JSON. */
#pragma once

#include "lib/base/json.h"
#include "tools/cli/core/cli.h"

void finding_ok(cJSON *findings, const char *check, const char *format, ...) PRINTF(3, 4);
void finding_skipped(cJSON *findings, const char *check, const char *format, ...) PRINTF(3, 4);
void finding_failed(cJSON *findings, const char *check, const char *remedy, const char *format, ...)
	PRINTF(4, 5);

/* What any node needs, whichever CNI it runs now. */
void check_kernel(cJSON *findings);
void check_programs_load(cJSON *findings);

/* What a node that runs Weft needs. config is the agent's, or NULL if it did not answer. */
void check_host(cJSON *findings, const cJSON *config);

/* Names foreign netfilter rules that pods' traffic skips. config is the agent's. */
void check_firewall(cJSON *findings, const cJSON *config);

/* For when no agent can say: the default route's link, the tunnel device and pods' links. */
void check_attachments(cJSON *findings);

/* Sends probes through the tunnel. The arguments are the agent's replies. */
void check_peers(cJSON *findings, const cJSON *status, const cJSON *nodes);

/* Writes the support archive to a new file, or to standard output for "-". Logs its failure. */
int bundle_write(const struct cli *cli, const char *path, const cJSON *report);
