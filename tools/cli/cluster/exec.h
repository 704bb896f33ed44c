/*
 * Runs `weft` in Weft's pod on each node, through the API server's pods/exec. Functions log their
 * failures, but a failure of one node only goes to that node's `error`.
 */
#pragma once

#include <event2/buffer.h>
#include <event2/event.h>

#include "lib/base/array.h"
#include "lib/base/hash_index.h"
#include "lib/kube/client/client.h"
#include "tools/cli/cluster/channels.h"
#include "tools/cli/core/cli.h"

/* An agent's or a reader's pod. */
struct remote_pod {
	cJSON *json;	 /* its name, age and status; the spec may hold a proxy's password */
	char *exec_path; /* NULL unless the pod is running */
	bool is_reader;
};

struct remote_node {
	struct remote *remote;
	char *name;
	ARRAY(, struct remote_pod) pods; /* in the order in which they are tried */
	bool listed;			 /* the last discovery found the Node, or a pod on it */

	char *query; /* in place of the remote's, unless NULL */
	size_t next_pod;
	struct fetch *fetch;
	struct channels channels;
	struct evbuffer *out;
	struct evbuffer *err;
	struct evbuffer *status; /* what came on CHANNEL_STATUS */
	bool connected;		 /* to the pod that is being tried */
	bool has_output;
	bool done;
	int exit_status; /* -1 unless the command ran to its end */
	char error[400]; /* the reason for an exit_status of -1 */
	void *context;	 /* for the caller */
	struct hash_node by_name;
};

struct remote {
	const struct cli *cli;
	bool read_only;
	struct event_base *base;
	struct kube_client *client;
	struct remote_node **nodes; /* sorted by name, and then those that joined later */
	size_t count;
	struct hash_index by_name;
	bool knows_agents; /* the agents' pods could be listed */
	bool knows_nodes;  /* and the Nodes */

	/* What was forbidden at first is not asked for again, which would fill the audit log. */
	bool agents_refused, nodes_refused;

	/* The caller may set these before remote_exec(). */
	unsigned int silence_ms; /* a command that is silent for longer has failed; 0 for never */
	int (*on_progress)(struct remote_node *node, void *context); /* on output, and at the end */
	void *context;

	char *query; /* the command's arguments, URL-encoded; NULL if memory ran out */
	size_t running;
	int result;
};

#define REMOTE_SILENCE_MS 15000

/* ---- discover.c ---- */

/*
 * Finds Weft's pods on every node, or on those that --node names. With `read_only`, the pods that
 * reach only the agent's read-only socket will do, and are tried first.
 */
int remote_open(struct remote **out, const struct cli *cli, bool read_only);
void remote_close(struct remote *remote);
DEFINE_AUTO(struct remote *, remote_close)

/*
 * Finds the pods again, and appends new nodes. The event loop runs meanwhile, so this is not for
 * a callback. It logs nothing, and a failure leaves all as it was.
 */
int remote_refresh(struct remote *remote, struct parse_error *error);

/* NULL if there is no such node. */
struct remote_node *remote_find(const struct remote *remote, const char *name);

/* ---- exec.c ---- */

/* Adds an argument for weft. If it is NULL or memory runs out, remote_exec() will fail. */
void remote_add_argument(struct remote *remote, const char *argument);

/* Whether some pod of the node is running. */
bool remote_can_ask(const struct remote_node *node);

/*
 * Runs weft on every node, or on one. If a pod fails before any output, the node's next is tried.
 * Returns when all are done, or when on_progress does not return 0.
 */
int remote_exec(struct remote *remote);
int remote_exec_on(struct remote_node *node);

/* Runs `weft relay PATH` on every node, whose output is the agent's answer to a GET. */
int remote_get(struct remote *remote, const char *path);

/* Starts that on one node, which may have finished an earlier command, and does not wait. */
void remote_start_get(struct remote_node *node, const char *path);

/* Makes remote_exec() return this. */
void remote_stop(struct remote *remote, int result);

/* Why a finished node gave no complete answer: its `error`, or the command's first message. */
const char *remote_failure(struct remote_node *node);

/* A finished node's output, which the caller frees. NULL unless it is a JSON object. */
cJSON *remote_json(struct remote_node *node);
