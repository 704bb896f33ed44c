/* Records Kubernetes Events. Repeats are counted into one Event, and the rate is limited. */
#pragma once

#include "lib/kube/session/requests.h"

#define KUBE_EVENT_MESSAGE_MAX 1024

enum kube_event_type {
	KUBE_NORMAL,
	KUBE_WARNING,
};

struct kube_recorder;

/* The Events name `component` on `node_name` as their source. All three must last. */
int kube_recorder_new(struct kube_recorder **out, struct kube_requests *requests,
		      const char *component, const char *node_name);
void kube_recorder_free(struct kube_recorder *recorder);

/* The Event is about `object`, or the Node if that is NULL. `reason` is one CamelCase word. */
void kube_record_event(struct kube_recorder *recorder, const struct kube_object *object,
		       enum kube_event_type type, const char *reason, const char *text);
