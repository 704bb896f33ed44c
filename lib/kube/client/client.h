/* Authenticated requests to a Kubernetes API server, for the agent and the CLI. */
#pragma once

#include "lib/http/fetch.h"
#include "lib/base/json.h"

struct kube_client;
struct kube_config;

/* NULL or "" leaves a member unset. */
struct kube_options {
	/*
	 * A file, or several joined as in PATH. Unset: $KUBECONFIG, or else ~/.kube/config; and
	 * if that chooses no cluster, the pod's service account.
	 */
	const char *kubeconfig;
	const char *context;
	const char *server; /* a URL, or HOST[:PORT], in place of the configured one */
	const char *default_namespace;
	bool no_exec; /* refuse exec plugins, which block */
};

struct kube_request {
	const char *method;			/* NULL means GET */
	const char *path;			/* from "/", with its query, already escaped */
	const char *body;			/* JSON text */
	const char *content_type;		/* NULL means application/json */
	const struct kube_config *other_server; /* with credentials of its own; usually NULL */

	/* As in struct fetch_request. */
	const char *const *headers;
	unsigned int timeout_ms;
	unsigned int silence_ms;
	bool upgrade;
	bool gzip;
	uint64_t *received;
	void (*on_open)(void *context);
	int (*on_data)(void *context, const char *data, size_t size);
	void (*on_done)(void *context, const struct fetch_result *result);
	void *context;
};

/* Reads the configuration and contacts nobody. `error` names the file and the cause. */
int kube_client_open(struct kube_client **out, struct event_base *base,
		     const struct kube_options *options, struct parse_error *error);
void kube_client_close(struct kube_client *client);
DEFINE_AUTO(struct kube_client *, kube_client_close)

const char *kube_client_server(const struct kube_client *client);
/* The context's or the service account's namespace, else the default one, else "default". */
const char *kube_client_namespace(const struct kube_client *client);

/*
 * Credential files are read again for each request. An exec plugin is run, and waited for, when
 * its credential is missing, expired or was refused. `out` (for fetch_cancel) may be NULL.
 */
int kube_start(struct kube_client *client, const struct kube_request *request, struct fetch **out,
	       struct parse_error *error);

/* Runs the loop until a GET has been answered: for programs whose loop is not running. */
int kube_get(struct kube_client *client, const char *path, cJSON **out, struct parse_error *error);

/*
 * The same for a list, page by page. `path` may have a query. If `add` fails, it fills `error`, and
 * its result is returned.
 */
int kube_list(struct kube_client *client, const char *path,
	      int (*add)(void *context, cJSON *item, struct parse_error *error), void *context,
	      struct parse_error *error);

/* Why a request failed: the transport's reason, or the status with the server's message. */
void kube_describe(const struct fetch_result *result, struct parse_error *error);

/* The same as an errno: 0, -EACCES, -ENOENT, -EEXIST (409), -EINVAL, -EAGAIN (429) or another. */
int kube_errno(const struct fetch_result *result);
