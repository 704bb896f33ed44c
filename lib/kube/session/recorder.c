/*
 * Each distinct Event is a record that counts its repeats. One request at a time brings the server
 * up to date, so an outage loses nothing and a storm of Events costs little.
 */
#include "lib/kube/session/recorder.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "lib/base/log.h"
#include "lib/base/text.h"
#include "lib/base/timer.h"

#define RECORDS_MAX 256
#define BURST 25
#define SPACING_MS 2000
#define REPEAT_MS 10000
#define RETRY_MS 5000
#define NAME_STEM_MAX 200

struct record {
	cJSON *subject; /* the members of the Event that never change */
	uint64_t id;
	time_t first;
	time_t last;
	unsigned int count;
	unsigned int count_sent;
	uint64_t due_ms;
	bool exists; /* on the server */
	struct record *prev, *next;
};

struct kube_recorder {
	struct kube_requests *requests;
	const char *component;
	const char *node_name;
	struct record *records; /* the least recently seen first */
	size_t count;
	struct record *sending;
	unsigned int count_sending;
	uint64_t paid_until_ms; /* a token bucket: each request adds SPACING_MS */
	struct event *timer;
};

static void forget(struct kube_recorder *recorder, struct record *record)
{
	DL_DELETE(recorder->records, record);
	recorder->count--;
	cJSON_Delete(record->subject);
	free(record);
}

static void on_sent(void *context, const struct kube_reply *reply)
{
	struct kube_recorder *recorder = context;
	struct record *record = take(recorder->sending);
	uint64_t now = monotonic_ms();

	if (reply->error == -EEXIST && !record->exists) {
		record->exists = true;
	} else if (reply->error == -ENOENT && record->exists) {
		record->exists = false;
	} else if (!reply->error || reply->error == -EACCES || reply->error == -EINVAL ||
		   reply->error == -ENOENT) {
		if (reply->error)
			log_warn("cannot record an Event: %s", reply->message);
		record->exists |= !reply->error;
		record->count_sent = recorder->count_sending;
		record->due_ms = now + REPEAT_MS;
	} else {
		record->due_ms = now + RETRY_MS;
	}
	timer_arm(recorder->timer, 0);
}

static bool add_time(cJSON *event, const char *key, time_t time)
{
	char text[32];

	strftime(text, sizeof(text), "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&time, &(struct tm){}));
	return cJSON_AddStringToObject(event, key, text);
}

static int send_record(struct kube_recorder *recorder, struct record *record)
{
	const char *stem = json_string(record->subject, "involvedObject.name", "");
	AUTO(cJSON_Delete) cJSON *event = cJSON_Duplicate(record->subject, true);
	char name[NAME_STEM_MAX + 20];
	char path[2 * sizeof(name)];

	snprintf(name, sizeof(name), "%s.%" PRIx64, strlen(stem) > NAME_STEM_MAX ? "weft" : stem,
		 record->id);
	snprintf(path, sizeof(path), "/api/v1/namespaces/%s/events%s%s",
		 json_string(record->subject, "involvedObject.namespace", "default"),
		 record->exists ? "/" : "", record->exists ? name : "");
	if (!cJSON_AddStringToObject(cJSON_AddObjectToObject(event, "metadata"), "name", name) ||
	    !cJSON_AddNumberToObject(event, "count", record->count) ||
	    !add_time(event, "firstTimestamp", record->first) ||
	    !add_time(event, "lastTimestamp", record->last))
		return -ENOMEM;
	return kube_requests_send(recorder->requests, record->exists ? "PATCH" : "POST", path,
				  event, KUBE_NO_REPLY, on_sent, recorder);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	struct kube_recorder *recorder = context;
	uint64_t now = monotonic_ms();
	struct record *next = NULL;
	struct record *record;

	DL_FOREACH(recorder->records, record) {
		if (record->count != record->count_sent && (!next || record->due_ms < next->due_ms))
			next = record;
	}
	if (!next || recorder->sending)
		return;
	if (recorder->paid_until_ms < now)
		recorder->paid_until_ms = now;

	if (next->due_ms > now) {
		timer_arm(recorder->timer, next->due_ms - now);
	} else if (recorder->paid_until_ms - now >= BURST * SPACING_MS ||
		   send_record(recorder, next)) {
		timer_arm(recorder->timer, SPACING_MS);
	} else {
		recorder->paid_until_ms += SPACING_MS;
		recorder->sending = next;
		recorder->count_sending = next->count;
	}
}

/* The kubelet gives a Node's name as its uid, and `kubectl describe` looks for that. */
static cJSON *make_subject(const struct kube_recorder *recorder, const struct kube_object *object,
			   enum kube_event_type type, const char *reason, const char *message)
{
	const struct kube_kind_info *kind = &kube_kinds[object ? object->kind : KUBE_NODE];
	const char *node = recorder->node_name;
	AUTO(cJSON_Delete) cJSON *event = cJSON_CreateObject();
	cJSON *involved = cJSON_AddObjectToObject(event, "involvedObject");
	cJSON *source = cJSON_AddObjectToObject(event, "source");

	if (cJSON_AddStringToObject(involved, "apiVersion", kind->api_version) &&
	    cJSON_AddStringToObject(involved, "kind", kind->name) &&
	    cJSON_AddStringToObject(involved, "name", object ? object->name : node) &&
	    cJSON_AddStringToObject(involved, "uid", object ? object->uid : node) &&
	    (!object || !kind->namespaced ||
	     cJSON_AddStringToObject(involved, "namespace", object->namespace)) &&
	    cJSON_AddStringToObject(source, "component", recorder->component) &&
	    cJSON_AddStringToObject(source, "host", node) &&
	    cJSON_AddStringToObject(event, "type", type == KUBE_WARNING ? "Warning" : "Normal") &&
	    cJSON_AddStringToObject(event, "reason", reason) &&
	    cJSON_AddStringToObject(event, "message", message))
		return take(event);
	return NULL;
}

/* Finds or makes the record of `subject`, which it consumes. The record is in no list. */
static struct record *take_record(struct kube_recorder *recorder, cJSON *subject)
{
	const char *message = json_string(subject, "message", "");
	struct record *record;

	DL_FOREACH(recorder->records, record) {
		if (strcmp(json_string(record->subject, "message", ""), message) == 0 &&
		    cJSON_Compare(record->subject, subject, true)) {
			cJSON_Delete(subject);
			DL_DELETE(recorder->records, record);
			return record;
		}
	}
	record = recorder->records;
	if (recorder->count == RECORDS_MAX)
		forget(recorder, record == recorder->sending ? record->next : record);

	record = calloc(1, sizeof(*record));
	if (!record) {
		cJSON_Delete(subject);
		return NULL;
	}
	record->subject = subject;
	arc4random_buf(&record->id, sizeof(record->id));
	record->first = time(NULL);
	recorder->count++;
	return record;
}

void kube_record_event(struct kube_recorder *recorder, const struct kube_object *object,
		       enum kube_event_type type, const char *reason, const char *text)
{
	char message[KUBE_EVENT_MESSAGE_MAX];
	cJSON *subject = make_subject(recorder, object, type, reason,
				      text_escape(message, sizeof(message), text));
	struct record *record = subject ? take_record(recorder, subject) : NULL;

	if (!record)
		return;
	DL_APPEND(recorder->records, record);
	record->count++;
	record->last = time(NULL);
	timer_arm(recorder->timer, 0);
}

int kube_recorder_new(struct kube_recorder **out, struct kube_requests *requests,
		      const char *component, const char *node_name)
{
	AUTO(free) struct kube_recorder *recorder = calloc(1, sizeof(*recorder));

	if (!recorder)
		return -ENOMEM;
	recorder->requests = requests;
	recorder->component = component;
	recorder->node_name = node_name;
	recorder->timer = evtimer_new(requests->base, on_timer, recorder);
	if (!recorder->timer)
		return -ENOMEM;
	*out = take(recorder);
	return 0;
}

void kube_recorder_free(struct kube_recorder *recorder)
{
	if (!recorder)
		return;
	while (recorder->records)
		forget(recorder, recorder->records);
	event_free(recorder->timer);
	free(recorder);
}
