/* Single requests to the API server. A few run at a time, and the rest wait in order. */
#include <errno.h>
#include <event2/event.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "lib/kube/decode/decode.h"
#include "agent/cluster/internal.h"

#define RUNNING_MAX 16
#define WAITING_MAX 4096
#define DEADLINE_S 10

struct request {
	struct cluster *cluster;
	const char *method;
	char *path;
	char *body;
	enum kube_kind reply_kind;
	cluster_done_fn *done;
	void *context;
	struct fetch *fetch;
	struct event *timer;
	int error; /* why it could not start, which the timer reports */
	struct parse_error why;
	struct request *prev, *next;
};

bool cluster_has_api(const struct cluster *cluster)
{
	return cluster && cluster->client;
}

static void request_free(struct request *request)
{
	DL_DELETE(request->cluster->requests, request);
	request->cluster->request_count--;
	fetch_cancel(request->fetch);
	if (request->timer)
		event_free(request->timer);
	free(request->path);
	cJSON_free(request->body);
	free(request);
}

static void start_waiting(struct cluster *cluster);

static void complete(struct request *request, int error, const struct kube_object *object)
{
	struct cluster_reply reply = { error, request->why.message, object };
	struct cluster *cluster = request->cluster;

	if (request->done)
		request->done(request->context, &reply);
	request_free(request);
	start_waiting(cluster);
}

static bool is_watched(const struct cluster *cluster, const struct kube_object *object)
{
	const char *node = cluster->watches[KUBE_POD].node;

	if (object->kind == KUBE_POD)
		return !node || strcmp(kube_as_pod(object)->node, node) == 0;
	return object->kind != KUBE_LEASE || (strcmp(object->namespace, cluster->namespace) == 0 &&
					      labels_get(&object->labels, KUBE_LEASE_LABEL));
}

static void on_done(void *context, const struct fetch_result *result)
{
	AUTO(kube_object_unref) const struct kube_object *object = NULL;
	AUTO(cJSON_Delete) cJSON *json = NULL;
	struct request *request = context;
	enum kube_kind kind = request->reply_kind;
	int err = kube_errno(result);

	if (err) {
		kube_describe(result, &request->why);
	} else if (kind != KUBE_KIND_COUNT) {
		err = json_parse(&json, result->body, result->body_size, &request->why);
		err = err ?: kube_decode(&object, kind, json, DECODE_API, &request->why);
		if (!err && is_watched(request->cluster, object))
			err = mirror_offer(&request->cluster->watches[kind].mirror, object);
	}
	complete(request, err, err ? NULL : object);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	struct request *request = context;

	if (!request->error)
		request->error =
			parse_fail(&request->why, -ETIMEDOUT, 0,
				   "the API server did not answer in %d seconds", DEADLINE_S);
	complete(request, request->error, NULL);
}

static void start(struct request *request)
{
	bool patch = strcmp(request->method, "PATCH") == 0;
	struct kube_request call = { .method = request->method,
				     .path = request->path,
				     .body = request->body,
				     .content_type = patch ? "application/merge-patch+json" : NULL,
				     .timeout_ms = (DEADLINE_S - 1) * 1000,
				     .on_done = on_done,
				     .context = request };

	/* Not the errno itself: a missing token file is not a missing object. */
	if (kube_start(request->cluster->client, &call, &request->fetch, &request->why)) {
		request->error = -EIO;
		evtimer_add(request->timer, &(struct timeval){});
	}
}

static void start_waiting(struct cluster *cluster)
{
	struct request *request = cluster->requests;

	for (size_t i = 0; request && i < RUNNING_MAX; i++, request = request->next) {
		if (!request->fetch && !request->error)
			start(request);
	}
}

int request_send(struct cluster *cluster, const char *method, const char *path, const cJSON *body,
		 enum kube_kind reply_kind, cluster_done_fn *done, void *context)
{
	struct request *request;

	if (!cluster_has_api(cluster))
		return -ENOTSUP;
	if (cluster->request_count >= WAITING_MAX)
		return -EAGAIN;
	request = path ? calloc(1, sizeof(*request)) : NULL;
	if (!request)
		return -ENOMEM;

	request->cluster = cluster;
	DL_APPEND(cluster->requests, request);
	cluster->request_count++;
	request->method = method;
	request->reply_kind = reply_kind;
	request->done = done;
	request->context = context;
	request->path = strdup(path);
	request->body = body ? cJSON_PrintUnformatted(body) : NULL;
	request->timer = evtimer_new(cluster->base, on_timer, request);
	if (!request->path || (body && !request->body) || !request->timer) {
		request_free(request);
		return -ENOMEM;
	}
	evtimer_add(request->timer, &(struct timeval){ .tv_sec = DEADLINE_S });
	start_waiting(cluster);
	return 0;
}

void requests_close(struct cluster *cluster)
{
	while (cluster->requests)
		request_free(cluster->requests);
}

void cluster_cancel(struct cluster *cluster, const void *context)
{
	struct request *request;

	DL_FOREACH(cluster ? cluster->requests : NULL, request) {
		if (request->context == context)
			request->done = NULL;
	}
}

int cluster_get(struct cluster *cluster, enum kube_kind kind, const char *namespace,
		const char *name, cluster_done_fn *done, void *context)
{
	AUTO(free) char *path = kube_path(kind, namespace, name);

	return request_send(cluster, "GET", path, NULL, kind, done, context);
}

/* ---- Leases ---- */

static bool add_version(cJSON *object, uint64_t version)
{
	char text[24];

	snprintf(text, sizeof(text), "%" PRIu64, version);
	return cJSON_AddStringToObject(object, "resourceVersion", text);
}

static bool add_owner(cJSON *metadata, const struct lease_spec *spec)
{
	cJSON *owners = cJSON_AddArrayToObject(metadata, "ownerReferences");
	cJSON *owner = owners ? cJSON_CreateObject() : NULL;

	return cJSON_AddItemToArray(owners, owner) &&
	       cJSON_AddStringToObject(owner, "apiVersion", "v1") &&
	       cJSON_AddStringToObject(owner, "kind", "Node") &&
	       cJSON_AddStringToObject(owner, "name", spec->owner_name) &&
	       cJSON_AddStringToObject(owner, "uid", spec->owner_uid);
}

static int write_lease(struct cluster *cluster, const struct lease_spec *spec, bool update,
		       cluster_done_fn *done, void *context)
{
	const char *name = update ? spec->name : NULL;
	AUTO(free) char *path = kube_path(KUBE_LEASE, cluster->namespace, name);
	AUTO(cJSON_Delete) cJSON *lease = cJSON_CreateObject();
	cJSON *metadata = cJSON_AddObjectToObject(lease, "metadata");
	cJSON *annotations = cJSON_AddObjectToObject(metadata, "annotations");
	bool whole =
		cJSON_AddStringToObject(lease, "apiVersion", kube_kinds[KUBE_LEASE].api_version) &&
		cJSON_AddStringToObject(lease, "kind", "Lease") &&
		cJSON_AddStringToObject(metadata, "name", spec->name) &&
		cJSON_AddStringToObject(cJSON_AddObjectToObject(metadata, "labels"),
					KUBE_LEASE_LABEL, "") &&
		cJSON_AddStringToObject(cJSON_AddObjectToObject(lease, "spec"), "holderIdentity",
					spec->holder) &&
		(!spec->owner_uid || !*spec->owner_uid || add_owner(metadata, spec)) &&
		(!update || add_version(metadata, spec->version));

	for (size_t i = 0; whole && i < spec->annotations.count; i++)
		whole = cJSON_AddStringToObject(annotations, spec->annotations.items[i].key,
						spec->annotations.items[i].value);
	if (!whole)
		return -ENOMEM;
	return request_send(cluster, update ? "PUT" : "POST", path, lease, KUBE_LEASE, done,
			    context);
}

int cluster_lease_create(struct cluster *cluster, const struct lease_spec *spec,
			 cluster_done_fn *done, void *context)
{
	return write_lease(cluster, spec, false, done, context);
}

int cluster_lease_update(struct cluster *cluster, const struct lease_spec *spec,
			 cluster_done_fn *done, void *context)
{
	return write_lease(cluster, spec, true, done, context);
}

int cluster_lease_delete(struct cluster *cluster, const struct kube_lease *lease,
			 cluster_done_fn *done, void *context)
{
	AUTO(free) char *path = kube_path(KUBE_LEASE, lease->meta.namespace, lease->meta.name);
	AUTO(cJSON_Delete) cJSON *options = cJSON_CreateObject();
	cJSON *conditions = cJSON_AddObjectToObject(options, "preconditions");

	if (!cJSON_AddStringToObject(conditions, "uid", lease->meta.uid) ||
	    !add_version(conditions, lease->meta.version))
		return -ENOMEM;
	return request_send(cluster, "DELETE", path, options, KUBE_KIND_COUNT, done, context);
}
