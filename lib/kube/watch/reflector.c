/*
 * The reply to a request can be ahead of the watch. Such an object, known by a version above the
 * mirror's, is not undone by older news. Anything else yields to a list, even to an older one, so
 * that a cluster restored from a backup is followed.
 */
#include "lib/kube/watch/reflector.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "lib/kube/decode/decode.h"
#include "lib/base/log.h"

#define RETRY_AFTER_MAX_S 3600

static uint64_t version_of(const cJSON *json)
{
	return kube_parse_version(json_string(json, "metadata.resourceVersion", ""));
}

static const struct kube_object *find_stored(const struct mirror *mirror, const cJSON *json)
{
	return store_get(mirror->store, mirror->kind, json_string(json, "metadata.namespace", ""),
			 json_string(json, "metadata.name", ""));
}

static bool is_ahead(const struct mirror *mirror, const struct kube_object *stored,
		     uint64_t version)
{
	return stored && stored->version > version && stored->version > mirror->version;
}

/* Part of a list, over older objects, may leave a pod with no policy though it always had one. */
static bool takes_whole_lists(const struct mirror *mirror)
{
	return mirror->kind == KUBE_POLICY || mirror->kind == KUBE_CLUSTER_POLICY;
}

static int put_or_hold(struct mirror *mirror, const struct kube_object *object)
{
	if (mirror->splitter.is_list && (mirror->paused || takes_whole_lists(mirror)))
		return manifest_add(&mirror->held, object);
	return store_put(mirror->store, object);
}

static int release_held(struct mirror *mirror)
{
	int err = 0;

	for (size_t i = 0; !err && i < mirror->held.count; i++)
		err = store_put(mirror->store, mirror->held.objects[i]);
	manifest_clear(&mirror->held);
	return err;
}

static int take_object(void *context, const cJSON *json)
{
	AUTO(kube_object_unref) const struct kube_object *object = NULL;
	struct mirror *mirror = context;
	const struct kube_object *stored = find_stored(mirror, json);
	struct parse_error error;
	int err;

	if (stored)
		store_set_fresh(mirror->store, stored, true);
	if (is_ahead(mirror, stored, version_of(json)))
		return 0;
	err = kube_decode(&object, mirror->kind, json, DECODE_API, &error);
	if (err == -EINVAL) {
		mirror->unreadable++;
		log_warn("ignoring an object that cannot be read: %s", error.message);
		return 0;
	}
	if (err || put_or_hold(mirror, object))
		return parse_fail(&mirror->error, -ENOMEM, 0, "out of memory");
	return 0;
}

static int take_error(struct mirror *mirror, const cJSON *status)
{
	double retry_after = json_number(status, "details.retryAfterSeconds", 0);
	double code = json_number(status, "code", 0);

	mirror->status = code >= 400 && code < 600 ? (int)code : 500;
	if (retry_after > 0 && retry_after < RETRY_AFTER_MAX_S)
		mirror->retry_after_s = (unsigned int)retry_after;
	return parse_fail(&mirror->error, -EREMOTEIO, 0, "HTTP %d: %s", mirror->status,
			  json_string(status, "message", "the watch failed"));
}

static int take_event(void *context, const cJSON *event)
{
	const char *type = json_string(event, "type", "");
	const cJSON *json = json_get(event, "object");
	uint64_t version = version_of(json);
	struct mirror *mirror = context;
	int err = 0;

	if (strcmp(type, "ERROR") == 0)
		return take_error(mirror, json);
	if (!version)
		return parse_fail(&mirror->error, -EINVAL, 0, "an event has no resourceVersion");

	if (strcmp(type, "ADDED") == 0 || strcmp(type, "MODIFIED") == 0) {
		err = take_object(mirror, json);
	} else if (strcmp(type, "DELETED") == 0) {
		const struct kube_object *stored = find_stored(mirror, json);

		if (stored && !is_ahead(mirror, stored, version))
			store_remove(mirror->store, mirror->kind, stored->namespace, stored->name);
	} else if (strcmp(type, "BOOKMARK") != 0) {
		err = parse_fail(&mirror->error, -EINVAL, 0, "an event has type \"%.40s\"", type);
	}
	if (!err) {
		mirror->version = version;
		mirror->changes++;
	}
	return err;
}

static void begin_stream(struct mirror *mirror, bool is_list)
{
	splitter_clear(&mirror->splitter);
	mirror->splitter = (struct splitter){ .is_list = is_list,
					      .on_object = is_list ? take_object : take_event,
					      .context = mirror };
	mirror->status = 0;
	mirror->retry_after_s = 0;
}

void mirror_begin_list(struct mirror *mirror)
{
	manifest_clear(&mirror->held);
	mirror->held_version = 0;
	store_sweep_begin(mirror->store, mirror->kind);
}

void mirror_begin_page(struct mirror *mirror)
{
	begin_stream(mirror, true);
}

void mirror_begin_watch(struct mirror *mirror)
{
	begin_stream(mirror, false);
}

int mirror_feed(struct mirror *mirror, const char *data, size_t size)
{
	int err = splitter_feed(&mirror->splitter, data, size, &mirror->error);

	store_flush(mirror->store);
	return err;
}

static void end_list(struct mirror *mirror, uint64_t version)
{
	store_sweep_end(mirror->store, mirror->kind);
	mirror->version = version;
	store_mark_synced(mirror->store, KUBE_BIT(mirror->kind));
	store_flush(mirror->store);
}

static int commit_list(struct mirror *mirror, uint64_t version)
{
	if (release_held(mirror))
		return parse_fail(&mirror->error, -ENOMEM, 0, "out of memory");
	for (const struct kube_object *stored = store_first(mirror->store, mirror->kind); stored;
	     stored = store_next(stored)) {
		if (is_ahead(mirror, stored, version))
			store_set_fresh(mirror->store, stored, true);
	}
	end_list(mirror, version);
	return 0;
}

int mirror_end_page(struct mirror *mirror, char **next_page)
{
	AUTO(cJSON_Delete) cJSON *list = NULL;
	const char *token;
	uint64_t version;
	char kind[40];
	int err = splitter_finish(&mirror->splitter, &list, &mirror->error);

	if (err)
		return err;
	/* Whatever else answered with 200 must not be taken for an empty cluster. */
	snprintf(kind, sizeof(kind), "%sList", kube_kinds[mirror->kind].name);
	version = version_of(list);
	if (!version || strcmp(json_string(list, "kind", ""), kind) != 0)
		return parse_fail(&mirror->error, -EINVAL, 0, "the reply is not a %s", kind);

	token = json_string(list, "metadata.continue", "");
	*next_page = *token ? strdup(token) : NULL;
	if (*token)
		return *next_page ? 0 : parse_fail(&mirror->error, -ENOMEM, 0, "out of memory");

	if (!mirror->paused)
		return commit_list(mirror, version);
	mirror->held_version = version;
	return 0;
}

int mirror_resume(struct mirror *mirror)
{
	mirror->paused = false;
	if (mirror->held_version)
		return commit_list(mirror, mirror->held_version);
	if (!takes_whole_lists(mirror) && release_held(mirror))
		return parse_fail(&mirror->error, -ENOMEM, 0, "out of memory");
	store_flush(mirror->store);
	return 0;
}

void mirror_set_empty(struct mirror *mirror)
{
	mirror_begin_list(mirror);
	end_list(mirror, 0);
}

int mirror_offer(struct mirror *mirror, const struct kube_object *object)
{
	struct store *store = mirror->store;
	const struct kube_object *stored =
		store_get(store, object->kind, object->namespace, object->name);
	bool listed = stored && store_is_fresh(store, stored);
	int err;

	if (object->version <= mirror->version || (stored && stored->version >= object->version))
		return 0;
	err = store_put(store, object);
	if (err)
		return err;
	/* It may be gone again by the time of a list that is under way. */
	store_set_fresh(store, store_get(store, object->kind, object->namespace, object->name),
			listed);
	store_flush(store);
	return 0;
}

void mirror_clear(struct mirror *mirror)
{
	manifest_clear(&mirror->held);
	splitter_clear(&mirror->splitter);
}
