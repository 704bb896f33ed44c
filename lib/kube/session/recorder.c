/*
 * Kubernetes Events. Each distinct one is a record that counts its repeats, and one request at a
 * time brings the server up to date, so that an outage loses nothing and a storm costs little.
 */
#include <errno.h>
#include <event2/event.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "agent/cluster/internal.h"
#include "lib/base/log.h"
#include "lib/base/text.h"

#define RECORDS_MAX 256
#define MESSAGE_MAX 1024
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

struct recorder {
	struct cluster *cluster;
	struct record *records; /* the least recently seen first */
	size_t count;
	struct record *sending;
	unsigned int count_sending;
	uint64_t paid_until_ms; /* each request moves it on by SPACING_MS */
	struct event *timer;
};

static void wake_in(struct recorder *recorder, uint64_t ms)
{
	evtimer_add(recorder->timer, (&(struct timeval){ ms / 1000, ms % 1000 * 1000 }));
}

static void forget(struct recorder *recorder, struct record *record)
{
	DL_DELETE(recorder->records, record);
	recorder->count--;
	cJSON_Delete(record->subject);
	free(record);
}

static void on_sent(void *context, const struct cluster_reply *reply)
{
	struct recorder *recorder = context;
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
	wake_in(recorder, 0);
}

static bool add_time(cJSON *event, const char *key, time_t time)
{
	char text[32];

	strftime(text, sizeof(text), "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&time, &(struct tm){}));
	return cJSON_AddStringToObject(event, key, text);
}

static int send_record(struct recorder *recorder, struct record *record)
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
	return request_send(recorder->cluster, record->exists ? "PATCH" : "POST", path, event,
			    KUBE_KIND_COUNT, on_sent, recorder);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	struct recorder *recorder = context;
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
		wake_in(recorder, next->due_ms - now);
	} else if (recorder->paid_until_ms - now >= BURST * SPACING_MS ||
		   send_record(recorder, next)) {
		wake_in(recorder, SPACING_MS);
	} else {
		recorder->paid_until_ms += SPACING_MS;
		recorder->sending = next;
		recorder->count_sending = next->count;
	}
}

/* The kubelet gives a Node's name as its uid, and `kubectl describe` looks for that. */
static cJSON *make_subject(const struct cluster *cluster, const struct kube_object *object,
			   enum kube_event_type type, const char *reason, const char *message)
{
	const struct kube_kind_info *kind = &kube_kinds[object ? object->kind : KUBE_NODE];
	const char *node = cluster->node_name;
	AUTO(cJSON_Delete) cJSON *event = cJSON_CreateObject();
	cJSON *involved = cJSON_AddObjectToObject(event, "involvedObject");
	cJSON *source = cJSON_AddObjectToObject(event, "source");

	if (cJSON_AddStringToObject(involved, "apiVersion", kind->api_version) &&
	    cJSON_AddStringToObject(involved, "kind", kind->name) &&
	    cJSON_AddStringToObject(involved, "name", object ? object->name : node) &&
	    cJSON_AddStringToObject(involved, "uid", object ? object->uid : node) &&
	    (!object || !kind->namespaced ||
	     cJSON_AddStringToObject(involved, "namespace", object->namespace)) &&
	    cJSON_AddStringToObject(source, "component", cluster->component) &&
	    cJSON_AddStringToObject(source, "host", node) &&
	    cJSON_AddStringToObject(event, "type", type == KUBE_WARNING ? "Warning" : "Normal") &&
	    cJSON_AddStringToObject(event, "reason", reason) &&
	    cJSON_AddStringToObject(event, "message", message))
		return take(event);
	return NULL;
}

/* Takes `subject`. The record leaves the list, for the caller to put at its end. */
static struct record *take_record(struct recorder *recorder, cJSON *subject)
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

void cluster_event(struct cluster *cluster, const struct kube_object *object,
		   enum kube_event_type type, const char *reason, const char *format, ...)
{
	struct recorder *recorder = cluster ? cluster->recorder : NULL;
	char message[MESSAGE_MAX];
	char text[MESSAGE_MAX];
	struct record *record;
	va_list arguments;
	cJSON *subject;

	if (!recorder)
		return;
	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);

	subject = make_subject(cluster, object, type, reason,
			       text_escape(message, sizeof(message), text));
	record = subject ? take_record(recorder, subject) : NULL;
	if (!record)
		return;
	DL_APPEND(recorder->records, record);
	record->count++;
	record->last = time(NULL);
	wake_in(recorder, 0);
}

int recorder_open(struct cluster *cluster)
{
	struct recorder *recorder = calloc(1, sizeof(*recorder));

	if (!recorder)
		return -ENOMEM;
	cluster->recorder = recorder;
	recorder->cluster = cluster;
	recorder->timer = evtimer_new(cluster->base, on_timer, recorder);
	return recorder->timer ? 0 : -ENOMEM;
}

void recorder_close(struct cluster *cluster)
{
	struct recorder *recorder = take(cluster->recorder);

	if (!recorder)
		return;
	while (recorder->records)
		forget(recorder, recorder->records);
	if (recorder->timer)
		event_free(recorder->timer);
	free(recorder);
}
