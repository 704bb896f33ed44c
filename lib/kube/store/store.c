#include "lib/kube/store/store.h"

#include <errno.h>
#include <string.h>

#include "lib/base/addr.h"
#include "lib/base/intern.h"
#include "lib/kube/store/kind_index.h"

#define SUBSCRIBERS_MAX 32

struct store {
	struct kind_index kinds[KUBE_KIND_COUNT];
	struct store_subscriber subscribers[SUBSCRIBERS_MAX];
	size_t subscriber_count;
	unsigned int synced;
	unsigned int due; /* kinds whose subscribers are owed an on_batch */

	const struct pod_address_check *pod_check;
	bool lacks_pods;
	unsigned int pod_needs;
	void (*on_pod_needs)(void *context);
	void *pod_needs_context;
};

/* ---- Changes ---- */

/* An object's bookkeeping is the store's to change. */
static struct kube_object *writable(const struct kube_object *object)
{
	return (struct kube_object *)object;
}

static void notify(struct store *store, enum kube_kind kind, const struct kube_object *old,
		   const struct kube_object *new)
{
	store->due |= KUBE_BIT(kind);
	for (size_t i = 0; i < store->subscriber_count; i++) {
		const struct store_subscriber *subscriber = &store->subscribers[i];

		if (subscriber->kinds & KUBE_BIT(kind) && subscriber->on_change)
			subscriber->on_change(subscriber->context, old, new);
	}
}

/* The order of a first list says nothing. */
static bool came_second(const struct store *store, const struct kube_node *old,
			const struct kube_node *new)
{
	if (old && memcmp(old->internal_ip, new->internal_ip, sizeof(new->internal_ip)) == 0)
		return old->meta.came_second;
	for (int family = 0; store_synced(store, KUBE_BIT(KUBE_NODE)) && family < FAMILY_COUNT;
	     family++) {
		const struct kube_node *holder =
			store_node_by_addr(store, &new->internal_ip[family]);

		if (holder && holder != old &&
		    addr_equal(&holder->internal_ip[family], &new->internal_ip[family]))
			return true;
	}
	return false;
}

int store_put(struct store *store, const struct kube_object *object)
{
	struct kind_index *index = &store->kinds[object->kind];
	struct kube_object *old =
		kind_index_find(index, (struct name_key){ object->namespace, object->name });

	if (old && kube_object_equal(old, object)) {
		old->sweep = index->sweep;
		old->version = object->version;
		return 0;
	}
	if (object->kind == KUBE_NODE)
		writable(object)->came_second =
			came_second(store, kube_as_node(old), kube_as_node(object));
	if (kind_index_put(index, old, writable(object)))
		return -ENOMEM;
	writable(kube_object_ref(object))->sweep = index->sweep;
	notify(store, object->kind, old, object);
	kube_object_unref(old);
	return 0;
}

static void remove_object(struct store *store, const struct kube_object *object)
{
	kind_index_remove(&store->kinds[object->kind], writable(object));
	notify(store, object->kind, object, NULL);
	kube_object_unref(object);
}

void store_remove(struct store *store, enum kube_kind kind, const char *namespace, const char *name)
{
	const struct kube_object *object = store_get(store, kind, namespace, name);

	if (object)
		remove_object(store, object);
}

void store_sweep_begin(struct store *store, enum kube_kind kind)
{
	store->kinds[kind].sweep++;
	store->kinds[kind].sweep_cursor = NULL;
}

void store_set_fresh(struct store *store, const struct kube_object *stored, bool fresh)
{
	writable(stored)->sweep = store->kinds[stored->kind].sweep - !fresh;
}

bool store_is_fresh(const struct store *store, const struct kube_object *stored)
{
	return stored->sweep == store->kinds[stored->kind].sweep;
}

void store_set_origin(const struct kube_object *stored, enum store_origin origin)
{
	writable(stored)->origin = origin;
}

enum store_origin store_origin(const struct kube_object *stored)
{
	return stored->origin;
}

bool store_sweep_some(struct store *store, enum kube_kind kind, uint64_t keep_above, size_t limit)
{
	struct kind_index *index = &store->kinds[kind];

	if (!index->sweep_cursor)
		index->sweep_cursor = index->objects;
	for (; index->sweep_cursor && limit; limit--) {
		const struct kube_object *object = index->sweep_cursor;

		index->sweep_cursor = object->next;
		if (object->sweep != index->sweep && object->version <= keep_above)
			remove_object(store, object);
	}
	return index->sweep_cursor;
}

void store_sweep_end(struct store *store, enum kube_kind kind)
{
	store_sweep_some(store, kind, UINT64_MAX, SIZE_MAX);
}

void store_mark_synced(struct store *store, unsigned int kinds)
{
	if (kinds & ~store->synced)
		store->due = KUBE_ALL_KINDS;
	store->synced |= kinds;
}

void store_flush(struct store *store)
{
	unsigned int due = store->due;

	store->due = 0;
	for (size_t i = 0; due && i < store->subscriber_count; i++) {
		const struct store_subscriber *subscriber = &store->subscribers[i];

		if (subscriber->kinds & due && subscriber->on_batch)
			subscriber->on_batch(subscriber->context);
	}
}

/* ---- Pods of other nodes ---- */

void store_need_all_pods(struct store *store, enum pod_need need, bool needed)
{
	if (needed == !!(store->pod_needs & 1u << need))
		return;
	store->pod_needs ^= 1u << need;
	if (store->on_pod_needs)
		store->on_pod_needs(store->pod_needs_context);
}

unsigned int store_pod_needs(const struct store *store)
{
	return store->pod_needs;
}

void store_on_pod_needs(struct store *store, void (*changed)(void *context), void *context)
{
	store->on_pod_needs = changed;
	store->pod_needs_context = context;
}

bool store_has_all_pods(const struct store *store)
{
	return !store->lacks_pods;
}

bool store_awaits_pods(const struct store *store, enum pod_need need)
{
	return store->lacks_pods && store->pod_needs & 1u << need;
}

void store_set_all_pods(struct store *store, bool all)
{
	if (all != store_has_all_pods(store))
		store->due |= KUBE_BIT(KUBE_POD);
	store->lacks_pods = !all;
}

/* ---- The store itself ---- */

int store_new(struct store **out)
{
	struct store *store = calloc(1, sizeof(*store));

	if (!store)
		return -ENOMEM;
	*out = store;
	return 0;
}

void store_free(struct store *store)
{
	if (!store)
		return;
	store->subscriber_count = 0;
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		store_sweep_begin(store, kind);
		store_sweep_end(store, kind);
	}
	free(store);
}

int store_subscribe(struct store *store, const struct store_subscriber *subscriber)
{
	if (store->subscriber_count == SUBSCRIBERS_MAX)
		return -ENOSPC;
	store->subscribers[store->subscriber_count++] = *subscriber;
	return 0;
}

void store_unsubscribe(struct store *store, const void *context)
{
	size_t kept = 0;

	if (!store)
		return;
	for (size_t i = 0; i < store->subscriber_count; i++) {
		if (store->subscribers[i].context != context)
			store->subscribers[kept++] = store->subscribers[i];
	}
	store->subscriber_count = kept;
}

bool store_synced(const struct store *store, unsigned int kinds)
{
	return (store->synced & kinds) == kinds;
}

size_t store_count(const struct store *store, enum kube_kind kind)
{
	return store->kinds[kind].names.count;
}

/* ---- Lookups. A name that is not interned becomes NULL, under which nothing is filed. ---- */

const struct kube_object *store_get(const struct store *store, enum kube_kind kind,
				    const char *namespace, const char *name)
{
	struct name_key key = { intern_find(kube_kinds[kind].namespaced ? namespace : ""),
				intern_find(name) };

	return kind_index_find(&store->kinds[kind], key);
}

const struct kube_node *store_node(const struct store *store, const char *name)
{
	return kube_as_node(store_get(store, KUBE_NODE, "", name));
}

const struct kube_namespace *store_namespace(const struct store *store, const char *name)
{
	return kube_as_namespace(store_get(store, KUBE_NAMESPACE, "", name));
}

const struct kube_pod *store_pod(const struct store *store, const char *namespace, const char *name)
{
	return kube_as_pod(store_get(store, KUBE_POD, namespace, name));
}

const struct kube_service *store_service(const struct store *store, const char *namespace,
					 const char *name)
{
	return kube_as_service(store_get(store, KUBE_SERVICE, namespace, name));
}

void store_check_pod_addresses(struct store *store, const struct pod_address_check *check)
{
	store->pod_check = check;
}

const struct kube_pod *store_pod_showing(const struct store *store, const struct ip_addr *addr)
{
	return kube_as_pod(address_index_find(&store->kinds[KUBE_POD].addresses, addr, NULL, NULL));
}

const struct kube_pod *store_pod_by_addr(const struct store *store, const struct ip_addr *addr)
{
	return kube_as_pod(address_index_find(&store->kinds[KUBE_POD].addresses, addr, NULL,
					      store->pod_check));
}

const struct kube_pod *store_other_pod_by_addr(const struct store *store,
					       const struct ip_addr *addr,
					       const struct kube_pod *pod)
{
	return kube_as_pod(address_index_find(&store->kinds[KUBE_POD].addresses, addr, &pod->meta,
					      store->pod_check));
}

const struct kube_node *store_node_by_addr(const struct store *store, const struct ip_addr *addr)
{
	return kube_as_node(
		address_index_find(&store->kinds[KUBE_NODE].addresses, addr, NULL, NULL));
}

const struct kube_service *store_service_by_addr(const struct store *store,
						 const struct ip_addr *addr)
{
	return kube_as_service(
		address_index_find(&store->kinds[KUBE_SERVICE].addresses, addr, NULL, NULL));
}

const struct kube_object *store_first(const struct store *store, enum kube_kind kind)
{
	return store->kinds[kind].objects;
}

const struct kube_object *store_next(const struct kube_object *object)
{
	return object->next;
}

static const void *first_in_group(const struct store *store, enum kube_kind kind, enum grouping by,
				  struct name_key key)
{
	return kind_index_group(&store->kinds[kind], by, key);
}

const struct kube_object *store_first_in(const struct store *store, enum kube_kind kind,
					 const char *namespace)
{
	struct name_key key = { intern_find(kube_kinds[kind].namespaced ? namespace : ""), NULL };

	return first_in_group(store, kind, BY_NAMESPACE, key);
}

const struct kube_object *store_next_in(const struct kube_object *object)
{
	return object->next && object->next->namespace == object->namespace ? object->next : NULL;
}

const struct kube_slice *store_first_slice(const struct store *store, const char *namespace,
					   const char *service)
{
	return first_in_group(store, KUBE_SLICE, BY_OWNER,
			      (struct name_key){ intern_find(namespace), intern_find(service) });
}

const struct kube_slice *store_next_slice(const struct kube_slice *slice)
{
	return kube_as_slice(slice->meta.next_of_owner);
}

const struct kube_pod *store_first_pod_on(const struct store *store, const char *node)
{
	return first_in_group(store, KUBE_POD, BY_OWNER,
			      (struct name_key){ NULL, intern_find(node) });
}

const struct kube_pod *store_next_pod_on(const struct kube_pod *pod)
{
	return kube_as_pod(pod->meta.next_of_owner);
}
