/*
 * All that a long-running program has with the API server: a client, watches that fill a store,
 * single requests, and Events. weftd and weft-azure each open one.
 */
#pragma once

#include "lib/kube/session/recorder.h"

struct kube_session {
	struct kube_client *client;
	struct api_relay *relay; /* or NULL */
	const char *namespace;	 /* where the program keeps its Leases */
	struct watch watches[KUBE_KIND_COUNT];
	struct kube_requests requests;
	struct kube_recorder *recorder;
};

struct kube_session_options {
	struct kube_options client;
	/* The session sets its client, and its namespace to the credentials' if that is NULL or "".
	 */
	struct watch_options watch;
	unsigned int kinds;	      /* the KUBE_BIT()s to watch */
	const char *relay_token_file; /* NULL or "" unless the watches may go through a relay */

	/* The source of Events. */
	const char *component;
	const char *node_name;
};

/* Contacts nobody until the loop runs. The options' strings must last. */
int kube_session_open(struct kube_session **out, const struct kube_session_options *options,
		      struct parse_error *error);
void kube_session_close(struct kube_session *session);
DEFINE_AUTO(struct kube_session *, kube_session_close)
