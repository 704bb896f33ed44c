/*
 * Single requests to the API server, as opposed to lists and watches. A few run at a time, and the
 * rest wait in order.
 */
#pragma once

#include "lib/kube/watch/watch.h"

/* Valid during the callback. */
struct kube_reply {
	/*
	 * 0; -ENOENT; -EEXIST for a name that is taken or a version that is stale; -EACCES; or
	 * another errno when the server gave no answer, and a write may or may not have happened.
	 */
	int error;
	const char *message;
	const struct kube_object *object; /* NULL on error, and after a deletion */
};

/*
 * A request that returns 0 calls `done` once, from the loop, within 10 seconds. If the object in
 * the reply is one that is being watched, the store has it by then. `done` may be NULL.
 */
typedef void kube_done_fn(void *context, const struct kube_reply *reply);

/* Set the first three members, and zero the rest. */
struct kube_requests {
	struct event_base *base;
	struct kube_client *client;
	struct watch *watches; /* one for each kind, whether or not it has been started */

	struct queued_request *queue;
	size_t count;
};

/* For `reply_kind`: the reply's body is not decoded. */
#define KUBE_NO_REPLY KUBE_KIND_COUNT

/* A NULL path, as kube_path() gives without memory, is -ENOMEM. -EAGAIN if the queue is full. */
int kube_requests_send(struct kube_requests *requests, const char *method, const char *path,
		       const cJSON *body, enum kube_kind reply_kind, kube_done_fn *done,
		       void *context);
int kube_requests_get(struct kube_requests *requests, enum kube_kind kind, const char *namespace,
		      const char *name, kube_done_fn *done, void *context);

/* Forgets the callbacks of every request made with this context. */
void kube_requests_cancel(struct kube_requests *requests, const void *context);

/* Abandons every request, without calling back. */
void kube_requests_clear(struct kube_requests *requests);
