/* Puts manifests into a store. Between calls, every object in the store is fresh. */
#include <errno.h>

#include "lib/kube/decode/decode.h"
#include "lib/kube/manifest/manifest.h"

static const struct kube_object *find_fresh(const struct store *store, enum kube_kind kind,
					    const char *namespace, const char *name)
{
	const struct kube_object *stored = store_get(store, kind, namespace, name);

	return stored && store_is_fresh(store, stored) ? stored : NULL;
}

static int put(struct store *store, const struct kube_object *object, enum store_origin origin)
{
	int err = store_put(store, object);

	if (!err)
		store_set_origin(store_get(store, object->kind, object->namespace, object->name),
				 origin);
	return err;
}

static int imply_namespace(struct store *store, const char *name)
{
	AUTO(kube_object_unref) const struct kube_object *object = NULL;
	AUTO(cJSON_Delete) cJSON *json = NULL;
	int err;

	if (!*name || find_fresh(store, KUBE_NAMESPACE, "", name))
		return 0;
	json = cJSON_CreateObject();
	if (!cJSON_AddStringToObject(cJSON_AddObjectToObject(json, "metadata"), "name", name))
		return -ENOMEM;
	err = kube_decode(&object, KUBE_NAMESPACE, json, DECODE_API, NULL);
	return err ? err : put(store, object, ORIGIN_IMPLIED);
}

/* It goes backwards, so that subscribers never see an object that a later one overrides. */
static int put_kind(struct store *store, const struct manifest *manifest, enum kube_kind kind,
		    bool *repeats)
{
	for (size_t i = manifest->count; i-- > 0;) {
		const struct kube_object *object = manifest->objects[i], *later;
		int err;

		if (object->kind != kind)
			continue;
		later = find_fresh(store, kind, object->namespace, object->name);
		if (later && store_origin(later) != ORIGIN_IMPLIED) {
			store_set_origin(later, ORIGIN_REPEATED);
			*repeats = true;
			continue;
		}
		err = imply_namespace(store, object->namespace);
		if (!err)
			err = put(store, object, ORIGIN_DEFINED);
		if (err)
			return err;
	}
	return 0;
}

int manifest_apply(struct store *store, const struct manifest *const *manifests, size_t count)
{
	bool repeats = false;
	int err = 0;

	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		store_sweep_begin(store, kind);
		for (size_t i = count; !err && i-- > 0;)
			err = put_kind(store, manifests[i], kind, &repeats);
	}
	if (!err) {
		for (enum kube_kind kind = KUBE_KIND_COUNT; kind-- > 0;)
			store_sweep_end(store, kind);
		store_mark_synced(store, KUBE_ALL_KINDS);
	}
	store_flush(store);
	return err;
}

static bool is_in_use(const struct store *store, const char *namespace)
{
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		if (kube_kinds[kind].namespaced && store_first_in(store, kind, namespace))
			return true;
	}
	return false;
}

/* A Namespace that nothing defines exists for as long as some object is in it. */
static int update_namespace(struct store *store, const char *name)
{
	const struct kube_object *stored = find_fresh(store, KUBE_NAMESPACE, "", name);

	if (!*name || (stored && store_origin(stored) != ORIGIN_IMPLIED))
		return 0;
	if (is_in_use(store, name))
		return imply_namespace(store, name);
	store_remove(store, KUBE_NAMESPACE, "", name);
	return 0;
}

static int remove_stale(struct store *store, const struct manifest *old)
{
	for (size_t i = 0; i < old->count; i++) {
		const struct kube_object *object = old->objects[i];
		bool is_namespace = object->kind == KUBE_NAMESPACE;
		int err;

		if (find_fresh(store, object->kind, object->namespace, object->name))
			continue;
		if (!is_namespace)
			store_remove(store, object->kind, object->namespace, object->name);
		err = update_namespace(store, is_namespace ? object->name : object->namespace);
		if (err)
			return err;
	}
	return 0;
}

bool manifest_replace(struct store *store, const struct manifest *old, const struct manifest *new)
{
	bool repeats = false;

	for (size_t i = 0; i < old->count; i++) {
		const struct kube_object *object = old->objects[i];

		object = store_get(store, object->kind, object->namespace, object->name);
		if (object && store_origin(object) == ORIGIN_REPEATED)
			return false;
		if (object)
			store_set_fresh(store, object, false);
	}
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		if (put_kind(store, new, kind, &repeats) || repeats)
			return false;
	}
	if (remove_stale(store, old))
		return false;
	store_flush(store);
	return true;
}
