/*
 * Why a new agent's pod has not taken over its node. `weft supervise` keeps one for its own later
 * starts, and leaves one in the run folder for the running agent to report. Nothing here logs.
 */
#pragma once

#define FAILURE_TEXT_SIZE 1024

enum failure_retry {
	RETRY_ALWAYS,
	RETRY_WHEN_ALONE, /* it has stopped a working agent once */
	RETRY_NEVER,	  /* its settings would cut the node off */
};

struct failure_record {
	char pod[FAILURE_TEXT_SIZE]; /* NAMESPACE/NAME, or empty */
	char cause[FAILURE_TEXT_SIZE];
	enum failure_retry retry;
};

int failure_record_read(const char *path, struct failure_record *out);

/* These know the file's name. */
int failure_record_load(const char *folder, struct failure_record *out);
int failure_record_save(const char *folder, const struct failure_record *record);
void failure_record_remove(const char *folder);
