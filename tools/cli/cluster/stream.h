/*
 * One stream of flows from every agent, in order of time. When it follows, it outlasts restarts of
 * agents, kubelets and the API server, takes in new nodes, and says what it missed.
 *
 * It prints nothing but its own failure, and only a credential plugin ever blocks its event loop.
 * So a caller may serve other things, such as a web page, on remote->base, and end it with
 * remote_stop().
 */
#pragma once

#include "lib/flow/filter/cursor.h"
#include "tools/cli/cluster/exec.h"

enum stream_change {
	STREAM_NO_ANSWER, /* `reason` says why */
	STREAM_BROKE,	  /* likewise */
	STREAM_RESUMED,
	STREAM_JOINED,
	STREAM_LEFT, /* it is no longer in the cluster, or has no pod that the user can see */
	STREAM_GAP,
};

/* Valid during the callback. */
struct stream_event {
	enum stream_change change;
	const char *node;
	const char *reason;
	struct flow_gap gap;
};

struct flow_stream {
	const struct selection *selection;

	/* Takes the lines of /v1/flows. Any result but 0 stops the stream, and is returned. */
	int (*on_line)(const cJSON *line, void *context);
	void (*on_event)(const struct stream_event *event, void *context);
	void *context;

	/* These are up to date during each on_event, and afterwards. */
	size_t missing; /* nodes that are not answering */
	size_t unheard; /* those among them that were there at the start and have never answered */
};

/* Returns -EINTR when interrupted. It is an error if no node answers at first. */
int flow_stream_run(struct flow_stream *stream, struct remote *remote);
