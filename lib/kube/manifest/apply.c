/* Manifests into a store. Between calls every object there is fresh. */
#include <errno.h>

#include "lib/kube/decode/decode.h"
#include "lib/kube/manifest/manifest.h"

static bool is_settled(const struct store *store, enum kube_kind kind, const char *namespace,
		       const char *name)
{
	const struct kube_object *stored = store_get(store, kind, namespace, name);

	return stored && store_is_fresh(store, stored);
}

static int imply_namespace(struct store *store, const char *name)
{
	AUTO(kube_object_unref) const struct kube_object *object = NULL;
	AUTO(cJSON_Delete) cJSON *json = NULL;

	if (!*name || is_settled(store, KUBE_NAMESPACE, "", name))
		return 0;
	json = cJSON_CreateObject();
	if (!cJSON_AddStringToObject(cJSON_AddObjectToObject(json, "metadata"), "name", name))
		return -ENOMEM;
	return kube_decode(&object, KUBE_NAMESPACE, json, DECODE_API, NULL)
		       ?: store_put(store, object);
}

/* Backwards, so that an object that a later one replaces is never seen. */
static int put_kind(struct store *store, const struct manifest *manifest, enum kube_kind kind,
		    bool *repeats)
{
	int err = 0;

	for (size_t i = manifest->count; !err && i-- > 0;) {
		const struct kube_object *object = manifest->objects[i];
		bool repeated;

		if (object->kind != kind)
			continue;
		repeated = is_settled(store, kind, object->namespace, object->name);
		*repeats |= repeated;
		if (!repeated)
			err = imply_namespace(store, object->namespace) ?: store_put(store, object);
		if (!err)
			store_set_repeated(store_get(store, kind, object->namespace, object->name),
					   repeated);
	}
	return err;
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

/* Whether a Namespace is implied, or defined, takes all of the manifests to say. */
static bool remove_stale(struct store *store, const struct manifest *old)
{
	for (size_t i = 0; i < old->count; i++) {
		const struct kube_object *object = old->objects[i];

		if (is_settled(store, object->kind, object->namespace, object->name))
			continue;
		if (object->kind == KUBE_NAMESPACE)
			return false;
		store_remove(store, object->kind, object->namespace, object->name);
		if (*object->namespace && !is_in_use(store, object->namespace))
			return false;
	}
	return true;
}

bool manifest_replace(struct store *store, const struct manifest *old, const struct manifest *new)
{
	bool repeats = false;

	for (size_t i = 0; i < old->count; i++) {
		const struct kube_object *object = old->objects[i];

		object = store_get(store, object->kind, object->namespace, object->name);
		if (object && store_is_repeated(object))
			return false;
		if (object)
			store_set_fresh(store, object, false);
	}
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		if (put_kind(store, new, kind, &repeats) || repeats)
			return false;
	}
	/* A Namespace that is no longer defined may just have been implied, which is right. */
	if (!remove_stale(store, old))
		return false;
	store_flush(store);
	return true;
}
