#include "lib/kube/session/requests.h"

#include <errno.h>
#include <string.h>
#include <utlist.h>

#include "lib/base/timer.h"
#include "lib/kube/decode/decode.h"

#define RUNNING_MAX 16
#define WAITING_MAX 4096
#define DEADLINE_S 10

struct queued_request {
	struct kube_requests *requests;
	const char *method;
	char *path;
	char *body;
	enum kube_kind reply_kind;
	kube_done_fn *done;
	void *context;
	struct fetch *fetch;
	struct event *timer;
	int error; /* why it could not start; the timer reports this from the loop */
	struct parse_error why;
	struct queued_request *prev, *next;
};

static void request_free(struct queued_request *request)
{
	DL_DELETE(request->requests->queue, request);
	request->requests->count--;
	fetch_cancel(request->fetch);
	timer_free(request->timer);
	free(request->path);
	cJSON_free(request->body);
	free(request);
}

static void start_waiting(struct kube_requests *requests);

static void complete(struct queued_request *request, int error, const struct kube_object *object)
{
	struct kube_reply reply = { error, request->why.message, object };
	struct kube_requests *requests = request->requests;

	if (request->done)
		request->done(request->context, &reply);
	request_free(request);
	start_waiting(requests);
}

static void on_done(void *context, const struct fetch_result *result)
{
	AUTO(kube_object_unref) const struct kube_object *object = NULL;
	AUTO(cJSON_Delete) cJSON *json = NULL;
	struct queued_request *request = context;
	enum kube_kind kind = request->reply_kind;
	int err = kube_errno(result);

	if (err) {
		kube_describe(result, &request->why);
	} else if (kind != KUBE_NO_REPLY) {
		err = json_parse(&json, result->body, result->body_size, &request->why);
		if (!err)
			err = kube_decode(&object, kind, json, DECODE_API, &request->why);
		if (!err)
			err = watch_offer(&request->requests->watches[kind], object);
	}
	complete(request, err, err ? NULL : object);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	struct queued_request *request = context;

	if (!request->error)
		request->error =
			parse_fail(&request->why, -ETIMEDOUT, 0,
				   "the API server did not answer in %d seconds", DEADLINE_S);
	complete(request, request->error, NULL);
}

static void start(struct queued_request *request)
{
	bool patch = strcmp(request->method, "PATCH") == 0;
	struct kube_request call = { .method = request->method,
				     .path = request->path,
				     .body = request->body,
				     .content_type = patch ? "application/merge-patch+json" : NULL,
				     .timeout_ms = (DEADLINE_S - 1) * 1000,
				     .on_done = on_done,
				     .context = request };

	/* The errno is replaced, or a missing token file would read as a missing object. */
	if (kube_start(request->requests->client, &call, &request->fetch, &request->why)) {
		request->error = -EIO;
		timer_arm(request->timer, 0);
	}
}

static void start_waiting(struct kube_requests *requests)
{
	struct queued_request *request = requests->queue;

	for (size_t i = 0; request && i < RUNNING_MAX; i++, request = request->next) {
		if (!request->fetch && !request->error)
			start(request);
	}
}

int kube_requests_send(struct kube_requests *requests, const char *method, const char *path,
		       const cJSON *body, enum kube_kind reply_kind, kube_done_fn *done,
		       void *context)
{
	struct queued_request *request;

	if (requests->count >= WAITING_MAX)
		return -EAGAIN;
	request = path ? calloc(1, sizeof(*request)) : NULL;
	if (!request)
		return -ENOMEM;

	request->requests = requests;
	DL_APPEND(requests->queue, request);
	requests->count++;
	request->method = method;
	request->reply_kind = reply_kind;
	request->done = done;
	request->context = context;
	request->path = strdup(path);
	request->body = body ? cJSON_PrintUnformatted(body) : NULL;
	request->timer = evtimer_new(requests->base, on_timer, request);
	if (!request->path || (body && !request->body) || !request->timer) {
		request_free(request);
		return -ENOMEM;
	}
	timer_arm(request->timer, DEADLINE_S * 1000ULL);
	start_waiting(requests);
	return 0;
}

void kube_requests_clear(struct kube_requests *requests)
{
	while (requests->queue)
		request_free(requests->queue);
}

void kube_requests_cancel(struct kube_requests *requests, const void *context)
{
	struct queued_request *request;

	DL_FOREACH(requests->queue, request) {
		if (request->context == context)
			request->done = NULL;
	}
}

int kube_requests_get(struct kube_requests *requests, enum kube_kind kind, const char *namespace,
		      const char *name, kube_done_fn *done, void *context)
{
	AUTO(free) char *path = kube_path(kind, namespace, name);

	return kube_requests_send(requests, "GET", path, NULL, kind, done, context);
}
