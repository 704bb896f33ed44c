/* What weft doctor on a node shares with kubectl weft doctor: its findings and its archive. */
#pragma once

#include <zlib.h>

#include "tools/cli/core/cli.h"

/* ---- findings.c ---- */

/* The remedy, a sentence that says what to do, may be NULL. */
void finding_add(cJSON *findings, const char *result, const char *check, const char *remedy,
		 const char *format, ...) PRINTF(5, 6);

#define finding_ok(findings, check, ...) finding_add(findings, "ok", check, NULL, __VA_ARGS__)
#define finding_skipped(findings, check, ...) \
	finding_add(findings, "skipped", check, NULL, __VA_ARGS__)
#define finding_failed(findings, ...) finding_add(findings, "failed", __VA_ARGS__)

size_t findings_count_failures(const cJSON *findings);
void findings_print(const cJSON *findings, bool only_failures);

/* Prints them all, and how many failed. */
void findings_print_report(const cJSON *findings);

/* ---- archive.c: a .tar.gz whose files are in the folder weft-bundle ---- */

struct archive {
	gzFile file;
	const char *path;
	char default_path[64];
};

/* Creates the file that the command line names, and never replaces one. Logs its failure. */
int archive_open(struct archive *archive, const struct cli *cli);

/* What tar's header leaves for a file's name. */
#define ARCHIVE_NAME_SIZE 88

/* Names a node's own archive. Whatever the node is called, that is one file in nodes/. */
void archive_name_node(char name[ARCHIVE_NAME_SIZE], const char *node);

/* A failure is remembered, and reported by archive_close(). */
void archive_add(struct archive *archive, const char *name, const void *data, size_t size);
void archive_add_json(struct archive *archive, const char *name, const cJSON *json);

/* Prints the file's name, or logs the failure. */
int archive_close(struct archive *archive);
