/*
 * Runs `weft` in Weft's pod on each node, through the API server's pods/exec. Functions log their
 * failures, except that those of one node go to its `error`.
 */
#pragma once

#include <event2/buffer.h>
#include <event2/event.h>

#include "lib/kube/client/client.h"
#include "tools/cli/cluster/channels.h"
#include "tools/cli/core/cli.h"

struct remote_node {
	struct remote *remote;
	char *name;
	char *exec_path; /* NULL if the node has no pod that can be asked */
	struct fetch *fetch;
	struct channels channels;
	struct evbuffer *out;
	struct evbuffer *err;
	char *status; /* what came on CHANNEL_STATUS */
	size_t status_size;
	bool done;
	int exit_status; /* -1 unless the command ran to its end */
	char error[400]; /* why not */
	void *context;	 /* for the caller */
};

struct remote {
	struct event_base *base;
	struct kube_client *client;
	struct remote_node *nodes; /* by name */
	size_t count;

	/* The caller sets these before remote_exec(). */
	bool endless; /* no command will make room for another, so all start at once */
	int (*on_progress)(struct remote_node *node, void *context); /* new output, or done */
	void *context;

	char *query;
	size_t started;
	size_t finished;
	int result;
};

/* Finds the pods, or those on the nodes that --node names. Readers' pods serve if `read_only`. */
int remote_open(struct remote **out, struct cli *cli, bool read_only);
void remote_close(struct remote *remote);
DEFINE_AUTO(struct remote *, remote_close)

/* Forgets every node but this one. */
void remote_keep_only(struct remote *remote, size_t index);

/*
 * Runs weft with these arguments, which end with NULL, on every node. Returns when all are done, or
 * with the first result of on_progress that is not 0.
 */
int remote_exec(struct remote *remote, const char *const *arguments);

/* Makes remote_exec() return this. */
void remote_stop(struct remote *remote, int result);

/* Why a node that is done gave no whole answer: its error, or what its command complained of. */
const char *remote_failure(struct remote_node *node);
