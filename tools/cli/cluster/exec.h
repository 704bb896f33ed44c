/*
 * Runs `weft` in Weft's pod on each node, through the API server's pods/exec. Functions log their
 * failures, but a failure of one node only goes to that node's `error`.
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
	struct evbuffer *status; /* what came on CHANNEL_STATUS */
	bool done;
	int exit_status; /* -1 unless the command ran to its end */
	char error[400]; /* the reason for an exit_status of -1 */
	void *context;	 /* for the caller */
};

struct remote {
	struct event_base *base;
	struct kube_client *client;
	struct remote_node *nodes; /* sorted by name */
	size_t count;

	/* The caller sets these before remote_exec(). */
	bool endless; /* the commands never end, so all must start at once */
	int (*on_progress)(struct remote_node *node, void *context); /* on output, and at the end */
	void *context;

	char *query; /* the command's arguments, URL-encoded; NULL if memory ran out */
	size_t started;
	size_t finished;
	int result;
};

/*
 * Finds Weft's pod on every node, or on those that --node names. With `read_only`, the pods that
 * reach only the agent's read-only socket will do, and are preferred.
 */
int remote_open(struct remote **out, struct cli *cli, bool read_only);
void remote_close(struct remote *remote);
DEFINE_AUTO(struct remote *, remote_close)

/* Forgets every node but this one. */
void remote_keep_only(struct remote *remote, size_t index);

/* Adds an argument for weft. If it is NULL or memory runs out, remote_exec() will fail. */
void remote_add_argument(struct remote *remote, const char *argument);

/* Runs weft on every node. Returns when all are done, or when on_progress does not return 0. */
int remote_exec(struct remote *remote);

/* Runs `weft relay PATH`, whose output is the agent's answer to a GET of that path. */
int remote_get(struct remote *remote, const char *path);

/* Makes remote_exec() return this. */
void remote_stop(struct remote *remote, int result);

/* Why a finished node gave no complete answer: its `error`, or the command's first message. */
const char *remote_failure(struct remote_node *node);
