/* The parts of `weft doctor`. Each check adds findings to one list, which is also its JSON. */
#pragma once

#include "lib/base/json.h"
#include "tools/cli/core/cli.h"

int doctor_run(struct cli *cli);

/* The remedy, a sentence that says what to do, may be NULL. */
void finding_add(cJSON *findings, const char *result, const char *check, const char *remedy,
		 const char *format, ...) PRINTF(5, 6);

#define finding_ok(findings, check, ...) finding_add(findings, "ok", check, NULL, __VA_ARGS__)
#define finding_skipped(findings, check, ...) \
	finding_add(findings, "skipped", check, NULL, __VA_ARGS__)
#define finding_failed(findings, ...) finding_add(findings, "failed", __VA_ARGS__)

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

/* Writes the support archive to a new file, or to standard output for "-". Logs its failure. */
int bundle_write(const struct cli *cli, const char *path, const cJSON *report);
