/*
 * The record, in the run folder, of what Weft has done to a node since it booted:
 * {"version": 2, "mapsFormat": 2, "mountedBpffs": true, "sysctls": {"net/ipv4/ip_forward": 0}}.
 *
 * `weft prepare-node`, `weft supervise` and `weft uninstall` read it first, and so a release that
 * cannot read the pinned maps stops before it disturbs the agent that can. Version 1 has no
 * mapsFormat, and is the only one that releases of maps format 1 accept, so a record keeps that
 * version until the maps have a later format. Functions return 0, or log the cause and return an
 * errno.
 */
#pragma once

#include <cjson/cJSON.h>
#include <stdbool.h>

/*
 * Two names for the one file that supervisors lock. Releases of maps format 1 open the second,
 * and read no record in `weft supervise`.
 */
#define SUPERVISORS_LOCK "supervisors.lock"
#define SUPERVISORS_LOCK_FORMAT_1 "supervisors-1.lock"

/* Whether the path still names the open file, such as a lock. */
bool file_is_at(int fd, const char *path);

/* A node without one gets an empty record. -EPROTO if it, or the maps, are of a later release. */
int node_record_load(const char *run_dir, cJSON **out);
int node_record_save(const char *run_dir, const cJSON *record);

/* Saves the record if the node has none, and keeps earlier releases off as the record says. */
int node_record_restore(const char *run_dir, const cJSON *record);

/* Keeps releases with an earlier format of maps off the node, until it reboots. */
int node_record_require_format(const char *run_dir, unsigned int format);
