/* Lists a cluster's objects through the API server, with the user's own rights. */
#pragma once

#include "lib/kube/client/client.h"
#include "lib/kube/manifest/manifest.h"
#include "lib/kube/manifest/workload.h"
#include "tools/cli/core/cli.h"

struct object_reader {
	/* The caller sets these two, and zeroes the rest. */
	manifest_visitor *visit;
	void *context;

	struct parse_error error; /* why the last list failed */
	struct event_base *base;
	struct kube_client *client;
	struct manifest_document current;
};

/* Logs its failure. */
int object_reader_open(struct object_reader *reader, const struct cli *cli);
void auto_object_reader_close(struct object_reader *reader);

/*
 * These visit the objects of one namespace, or of all if that is NULL, and log nothing. A kind that
 * a server may lack counts as empty there. -EACCES if the user may not list them.
 */
int object_reader_list(struct object_reader *reader, enum kube_kind kind, const char *namespace);
int object_reader_list_workloads(struct object_reader *reader, enum workload_kind kind,
				 const char *namespace);
