/* The parts of `weft doctor`. Each check adds findings to one list, which is also its JSON. */
#pragma once

#include "tools/cli/doctor/report.h"

int doctor_run(struct cli *cli);

/* These check what any node needs, whichever CNI it runs now. */
void check_kernel(cJSON *findings);
void check_programs_load(cJSON *findings);

/* Checks bpffs and forwarding. `config` is the agent's, or NULL if it did not answer. */
void check_host(cJSON *findings, const cJSON *config);

/* Names foreign netfilter rules that pods' traffic skips. config is the agent's. */
void check_firewall(cJSON *findings, const cJSON *config);

/* For when no agent answers: looks for the tc filters on the uplink, tunnel and pods' links. */
void check_attachments(cJSON *findings);

/* Sends probes through the tunnel. The arguments are the agent's replies. */
void check_peers(cJSON *findings, const cJSON *status, const cJSON *nodes);

/* Writes the support archive that the command line names. Logs its failure. */
int bundle_write(const struct cli *cli, const cJSON *report);
