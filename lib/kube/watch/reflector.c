/*
 * The reply to a single request can be newer than the watch. Such an object has a version above the
 * reflector's, and older events and lists do not undo it. Every other object yields to a list, even
 * to an older one, so that a cluster that is restored from a backup is followed.
 */
#include "lib/kube/watch/reflector.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "lib/kube/decode/decode.h"
#include "lib/kube/objects/fields.h"
#include "lib/base/log.h"

#define RETRY_AFTER_MAX_S 3600
#define SWEEP_SLICE 1000 /* objects */

static uint64_t version_of(const cJSON *json)
{
	return kube_parse_version(json_string(json, "metadata.resourceVersion", ""));
}

static const struct kube_object *find_stored(const struct reflector *reflector, const cJSON *json)
{
	return store_get(reflector->store, reflector->kind,
			 json_string(json, "metadata.namespace", ""),
			 json_string(json, "metadata.name", ""));
}

static bool is_ahead(const struct reflector *reflector, const struct kube_object *stored,
		     uint64_t version)
{
	return stored && stored->version > version && stored->version > reflector->version;
}

static bool was_deleted(const struct reflector *reflector, const struct kube_object *object)
{
	for (size_t i = 0; i < reflector->deleted.count; i++) {
		const struct kube_object *gone = reflector->deleted.objects[i];

		if (gone->name == object->name && gone->namespace == object->namespace &&
		    gone->version >= object->version)
			return true;
	}
	return false;
}

/* Deletions are offered in the order of their versions. */
static void set_version(struct reflector *reflector, uint64_t version)
{
	struct manifest *deleted = &reflector->deleted;

	reflector->version = version;
	if (deleted->count && deleted->objects[deleted->count - 1]->version <= version)
		manifest_clear(deleted);
}

/*
 * A list of policies takes effect all at once. A mix of its objects with older ones could leave a
 * pod without a policy, although the cluster had one for it at all times.
 */
static bool takes_whole_lists(const struct reflector *reflector)
{
	return KUBE_BIT(reflector->kind) & KUBE_POLICY_KINDS;
}

static int put_or_hold(struct reflector *reflector, const struct kube_object *object)
{
	if (reflector->in_list && (reflector->paused || takes_whole_lists(reflector)))
		return manifest_add(&reflector->held, object);
	return store_put(reflector->store, object);
}

static int release_held(struct reflector *reflector)
{
	int err = 0;

	for (size_t i = 0; !err && i < reflector->held.count; i++)
		err = store_put(reflector->store, reflector->held.objects[i]);
	manifest_clear(&reflector->held);
	return err;
}

static int give_to_sink(struct reflector *reflector, enum reflector_change change, cJSON *json)
{
	int err = reflector->sink->on_object(reflector->sink->context, change, json);

	return err ? parse_fail(&reflector->error, err, 0, "%s", strerror(-err)) : 0;
}

static int take_object(void *context, cJSON *json)
{
	AUTO(kube_object_unref) const struct kube_object *object = NULL;
	struct reflector *reflector = context;
	const struct kube_object *stored = find_stored(reflector, json);
	struct parse_error error;
	int err;

	if (reflector->sink)
		return give_to_sink(reflector,
				    reflector->in_list ? REFLECTOR_LISTED : REFLECTOR_PUT, json);
	if (stored)
		store_set_fresh(reflector->store, stored, true);
	if (is_ahead(reflector, stored, version_of(json)))
		return 0;
	err = kube_decode(&object, reflector->kind, json, DECODE_API, &error);
	if (err == -EINVAL) {
		reflector->unreadable++;
		log_warn("ignoring an object that cannot be read: %s", error.message);
		return 0;
	}
	if (err || (!was_deleted(reflector, object) && put_or_hold(reflector, object)))
		return parse_fail(&reflector->error, -ENOMEM, 0, "out of memory");
	return 0;
}

static int take_error(struct reflector *reflector, const cJSON *status)
{
	double retry_after = json_number(status, "details.retryAfterSeconds", 0);
	double code = json_number(status, "code", 0);

	reflector->status = code >= 400 && code < 600 ? (int)code : 500;
	if (retry_after > 0 && retry_after < RETRY_AFTER_MAX_S)
		reflector->retry_after_s = (unsigned int)retry_after;
	return parse_fail(&reflector->error, -EPROTO, 0, "HTTP %d: %s", reflector->status,
			  json_string(status, "message", "the watch failed"));
}

static int take_deletion(struct reflector *reflector, cJSON *json)
{
	const struct kube_object *stored = find_stored(reflector, json);

	if (reflector->sink)
		return give_to_sink(reflector, REFLECTOR_DELETED, json);
	if (stored && !is_ahead(reflector, stored, version_of(json)))
		store_remove(reflector->store, reflector->kind, stored->namespace, stored->name);
	return 0;
}

/* The watch that follows starts before a change that ends the list, and so brings it again. */
static int end_replay(struct reflector *reflector, bool is_bookmark, uint64_t version)
{
	uint64_t reached = is_bookmark ? version : version - 1;

	if (reached >= reflector->replay_version) {
		reflector->list_version = reached;
		return REFLECTOR_STREAM_ENDED;
	}
	if (is_bookmark)
		return 0;
	return parse_fail(&reflector->error, -EINVAL, 0, "the server's cache is behind");
}

static int take_listed_event(struct reflector *reflector, const char *type, cJSON *json)
{
	const cJSON *annotations = json_get(json, "metadata.annotations");

	if (strcmp(type, "ADDED") == 0)
		return take_object(reflector, json);
	if (reflector->replay_version)
		return end_replay(reflector, strcmp(type, "BOOKMARK") == 0, version_of(json));
	if (strcmp(type, "BOOKMARK") != 0)
		return parse_fail(&reflector->error, -EINVAL, 0,
				  "the server does not stream lists");
	if (!cJSON_GetObjectItemCaseSensitive(annotations, "k8s.io/initial-events-end"))
		return 0;
	reflector->list_version = version_of(json);
	return REFLECTOR_STREAM_ENDED;
}

static int take_event(void *context, cJSON *event)
{
	const char *type = json_string(event, "type", "");
	cJSON *json = cJSON_GetObjectItemCaseSensitive(event, "object");
	uint64_t version = version_of(json);
	struct reflector *reflector = context;
	int err = 0;

	if (strcmp(type, "ERROR") == 0)
		return take_error(reflector, json);
	if (!version)
		return parse_fail(&reflector->error, -EINVAL, 0, "an event has no resourceVersion");
	if (reflector->in_list)
		return take_listed_event(reflector, type, json);

	if (strcmp(type, "ADDED") == 0 || strcmp(type, "MODIFIED") == 0) {
		err = take_object(reflector, json);
	} else if (strcmp(type, "DELETED") == 0) {
		err = take_deletion(reflector, json);
	} else if (strcmp(type, "BOOKMARK") != 0) {
		err = parse_fail(&reflector->error, -EINVAL, 0, "an event has type \"%.40s\"",
				 type);
	}
	if (!err) {
		set_version(reflector, version);
		reflector->changes++;
	}
	return err;
}

static void begin_stream(struct reflector *reflector, bool is_list)
{
	splitter_clear(&reflector->splitter);
	reflector->splitter =
		(struct splitter){ .is_list = is_list,
				   .fields = is_list ? kube_fields(reflector->kind)
						     : kube_event_fields(reflector->kind),
				   .on_object = is_list ? take_object : take_event,
				   .context = reflector };
	reflector->in_list = is_list;
	reflector->replay_version = 0;
	reflector->status = 0;
	reflector->retry_after_s = 0;
}

void reflector_begin_list(struct reflector *reflector)
{
	manifest_clear(&reflector->held);
	reflector->held_version = reflector->sweep_version = reflector->list_version = 0;
	store_sweep_begin(reflector->store, reflector->kind);
	if (reflector->sink)
		reflector->sink->on_list_begin(reflector->sink->context);
}

void reflector_begin_page(struct reflector *reflector)
{
	begin_stream(reflector, true);
}

void reflector_begin_watch(struct reflector *reflector)
{
	begin_stream(reflector, false);
}

void reflector_begin_streamed_list(struct reflector *reflector)
{
	begin_stream(reflector, false);
	reflector->in_list = true;
}

void reflector_begin_replayed_list(struct reflector *reflector, uint64_t version)
{
	reflector_begin_streamed_list(reflector);
	reflector->replay_version = MAX(MAX(version, reflector->version), 1);
}

int reflector_feed(struct reflector *reflector, const char *data, size_t size)
{
	return splitter_feed(&reflector->splitter, data, size, &reflector->error);
}

static void end_list(struct reflector *reflector, uint64_t version)
{
	set_version(reflector, version);
	reflector->sweep_version = 0;
	store_mark_synced(reflector->store, KUBE_BIT(reflector->kind));
}

bool reflector_sweep(struct reflector *reflector)
{
	uint64_t version = reflector->sweep_version;

	if (!version)
		return false;
	if (!store_sweep_some(reflector->store, reflector->kind, MAX(version, reflector->version),
			      takes_whole_lists(reflector) ? SIZE_MAX : SWEEP_SLICE))
		end_list(reflector, version);
	store_flush(reflector->store);
	return reflector->sweep_version;
}

static int commit_list(struct reflector *reflector, uint64_t version)
{
	if (release_held(reflector))
		return parse_fail(&reflector->error, -ENOMEM, 0, "out of memory");
	reflector->sweep_version = version;
	reflector_sweep(reflector);
	return 0;
}

static int read_envelope(struct reflector *reflector, char **next_page)
{
	AUTO(cJSON_Delete) cJSON *list = NULL;
	const char *token;
	uint64_t version;
	char kind[40];
	int err = splitter_finish(&reflector->splitter, &list, &reflector->error);

	if (err)
		return err;
	/* Whatever else answered with 200 must not be taken for an empty cluster. */
	snprintf(kind, sizeof(kind), "%sList", kube_kinds[reflector->kind].name);
	version = version_of(list);
	if (!version || strcmp(json_string(list, "kind", ""), kind) != 0)
		return parse_fail(&reflector->error, -EINVAL, 0, "the reply is not a %s", kind);

	/* If a list outlasts its version, later pages are newer. The watch must miss nothing. */
	reflector->list_version = reflector->list_version ?: version;
	token = json_string(list, "metadata.continue", "");
	if (*token && !(*next_page = strdup(token)))
		return parse_fail(&reflector->error, -ENOMEM, 0, "out of memory");
	return 0;
}

int reflector_end_page(struct reflector *reflector, char **next_page)
{
	int err;

	*next_page = NULL;
	err = reflector->splitter.is_list ? read_envelope(reflector, next_page) : 0;
	if (err || *next_page)
		return err;
	if (!reflector->list_version)
		return parse_fail(&reflector->error, -EINVAL, 0, "the list was cut short");
	if (!reflector->paused)
		return commit_list(reflector, reflector->list_version);
	reflector->held_version = reflector->list_version;
	return 0;
}

int reflector_resume(struct reflector *reflector)
{
	reflector->paused = false;
	if (reflector->held_version)
		return commit_list(reflector, reflector->held_version);
	if (!takes_whole_lists(reflector) && release_held(reflector))
		return parse_fail(&reflector->error, -ENOMEM, 0, "out of memory");
	store_flush(reflector->store);
	return 0;
}

void reflector_set_empty(struct reflector *reflector)
{
	reflector_begin_list(reflector);
	store_sweep_end(reflector->store, reflector->kind);
	end_list(reflector, 0);
	store_flush(reflector->store);
}

/* A list that has ended knows better too, since its sweep may have passed the object's place. */
static bool knows_better(const struct reflector *reflector, const struct kube_object *stored,
			 const struct kube_object *object)
{
	return object->version <= MAX(reflector->version, reflector->sweep_version) ||
	       (stored && stored->version >= object->version) || was_deleted(reflector, object);
}

int reflector_offer(struct reflector *reflector, const struct kube_object *object)
{
	struct store *store = reflector->store;
	const struct kube_object *stored =
		store_get(store, object->kind, object->namespace, object->name);
	bool listed = stored && store_is_fresh(store, stored);
	int err;

	if (knows_better(reflector, stored, object))
		return 0;
	err = store_put(store, object);
	if (err)
		return err;
	/* It may have been deleted again, so a list that is under way decides whether it stays. */
	store_set_fresh(store, store_get(store, object->kind, object->namespace, object->name),
			listed);
	store_flush(store);
	return 0;
}

int reflector_offer_deletion(struct reflector *reflector, const struct kube_object *object)
{
	struct store *store = reflector->store;

	if (knows_better(reflector, store_get(store, object->kind, object->namespace, object->name),
			 object))
		return 0;
	if (manifest_add(&reflector->deleted, object))
		return -ENOMEM;
	store_remove(store, object->kind, object->namespace, object->name);
	store_flush(store);
	return 0;
}

void reflector_clear(struct reflector *reflector)
{
	manifest_clear(&reflector->deleted);
	manifest_clear(&reflector->held);
	splitter_clear(&reflector->splitter);
}
