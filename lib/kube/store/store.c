/*
 * The store. An entry stands for a name and outlives the versions of its object. Keys hold interned
 * pointers, which the objects filed under them keep alive.
 */
#include "lib/kube/store/store.h"

#include <errno.h>
#include <string.h>
#include <utlist.h>

#include "lib/kube/store/address_index.h"
#include "lib/base/intern.h"
#include "weft/maps.h"

#define SUBSCRIBERS_MAX 32

enum grouping {
	BY_NAMESPACE,
	BY_OWNER, /* a slice's Service, or a pod's node */
	GROUPING_COUNT,
};

struct key {
	const char *namespace;
	const char *name;
};

struct store_entry {
	struct hash_node node;
	struct kube_object *object; /* whose names are its key */
	struct store_entry *prev, *next;
	struct {
		struct store_entry *next;
		struct store_entry *previous;
	} link[GROUPING_COUNT];
	unsigned int sweep;
	bool repeated;
};

struct group {
	struct hash_node node;
	struct key key;
	struct store_entry *first;
};

struct table {
	struct store_entry *entries; /* oldest first */
	struct hash_index names;
	struct hash_index groups[GROUPING_COUNT];
	struct address_index addresses;
	unsigned int sweep;
};

struct store {
	struct table tables[KUBE_KIND_COUNT];
	struct store_subscriber subscribers[SUBSCRIBERS_MAX];
	size_t subscriber_count;
	unsigned int synced;
	unsigned int due; /* kinds whose subscribers are owed an on_batch */

	bool lacks_pods;
	unsigned int pod_needs;
	void (*on_pod_needs)(void *context);
	void *pod_needs_context;
};

static uint32_t key_hash(struct key key)
{
	return hash_mix((uint32_t)(uintptr_t)key.namespace, (uint32_t)(uintptr_t)key.name);
}

static bool key_equal(struct key a, struct key b)
{
	return a.namespace == b.namespace && a.name == b.name;
}

/* ---- Groups ---- */

static uint32_t group_hash(const struct hash_node *node)
{
	return key_hash(hash_entry(node, struct group, node)->key);
}

static struct key group_key(const struct kube_object *object, enum grouping by)
{
	if (!object)
		return (struct key){};
	if (by == BY_NAMESPACE)
		return (struct key){ object->namespace, NULL };
	if (object->kind == KUBE_SLICE)
		return (struct key){ object->namespace, kube_as_slice(object)->service };
	return (struct key){ NULL, object->kind == KUBE_POD ? kube_as_pod(object)->node : NULL };
}

static struct group *find_group(const struct table *table, enum grouping by, struct key key)
{
	struct hash_node *node = hash_index_chain(&table->groups[by], key_hash(key));

	while (node && !key_equal(hash_entry(node, struct group, node)->key, key))
		node = node->next;
	return node ? hash_entry(node, struct group, node) : NULL;
}

static int make_groups(struct table *table, const struct kube_object *object)
{
	for (enum grouping by = 0; by < GROUPING_COUNT; by++) {
		struct key key = group_key(object, by);
		struct group *group;

		if ((!key.namespace && !key.name) || find_group(table, by, key))
			continue;
		group = calloc(1, sizeof(*group));
		if (!group)
			return -ENOMEM;
		group->key = key;
		hash_index_add(&table->groups[by], &group->node);
	}
	return 0;
}

static void leave_group(struct table *table, struct group *group, enum grouping by,
			struct store_entry *entry)
{
	struct store_entry *previous = take(entry->link[by].previous);
	struct store_entry *next = take(entry->link[by].next);

	*(previous ? &previous->link[by].next : &group->first) = next;
	if (next)
		next->link[by].previous = previous;
	if (!group->first) {
		hash_index_remove(&table->groups[by], &group->node);
		free(group);
	}
}

/* Moves an entry from the groups of its object to those of `object`, which exist. */
static void regroup(struct table *table, struct store_entry *entry,
		    const struct kube_object *object)
{
	for (enum grouping by = 0; by < GROUPING_COUNT; by++) {
		struct group *from = find_group(table, by, group_key(entry->object, by));
		struct group *to = find_group(table, by, group_key(object, by));

		if (from == to)
			continue;
		if (from)
			leave_group(table, from, by, entry);
		if (!to)
			continue;
		entry->link[by].next = to->first;
		if (to->first)
			to->first->link[by].previous = entry;
		to->first = entry;
	}
}

static const void *first_in_group(const struct store *store, enum kube_kind kind, enum grouping by,
				  struct key key)
{
	const struct group *group = find_group(&store->tables[kind], by, key);

	return group && group->first ? group->first->object : NULL;
}

static const void *next_in_group(const struct kube_object *object, enum grouping by)
{
	const struct store_entry *next = object->entry ? object->entry->link[by].next : NULL;

	return next ? next->object : NULL;
}

/* ---- Changes ---- */

static struct key entry_key(const struct hash_node *node)
{
	const struct kube_object *object = hash_entry(node, struct store_entry, node)->object;

	return (struct key){ object->namespace, object->name };
}

static uint32_t entry_hash(const struct hash_node *node)
{
	return key_hash(entry_key(node));
}

static struct store_entry *find_entry(const struct table *table, struct key key)
{
	struct hash_node *node = hash_index_chain(&table->names, key_hash(key));

	while (node && !key_equal(entry_key(node), key))
		node = node->next;
	return node ? hash_entry(node, struct store_entry, node) : NULL;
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

/* Makes `object`, or nothing, the entry's object. Its groups and addresses are ready. */
static void replace(struct store *store, enum kube_kind kind, struct store_entry *entry,
		    const struct kube_object *object)
{
	struct table *table = &store->tables[kind];
	struct kube_object *old = entry->object;

	regroup(table, entry, object);
	if (old) {
		address_index_remove(&table->addresses, old);
		old->entry = NULL;
	}
	if (object) {
		entry->object = (struct kube_object *)kube_object_ref(object);
		entry->object->entry = entry;
	} else {
		hash_index_remove(&table->names, &entry->node);
		DL_DELETE(table->entries, entry);
		free(entry);
	}
	if (object && !old) {
		hash_index_add(&table->names, &entry->node);
		DL_APPEND(table->entries, entry);
	}
	notify(store, kind, old, object);
	kube_object_unref(old);
}

int store_put(struct store *store, const struct kube_object *object)
{
	struct table *table = &store->tables[object->kind];
	struct key key = { object->namespace, object->name };
	struct store_entry *entry = find_entry(table, key);
	AUTO(free) struct store_entry *added = NULL;

	if (entry) {
		entry->sweep = table->sweep;
		if (kube_object_equal(entry->object, object)) {
			entry->object->version = object->version;
			return 0;
		}
	} else {
		added = calloc(1, sizeof(*added));
		if (!added)
			return -ENOMEM;
	}
	if (make_groups(table, object) || address_index_add(&table->addresses, object))
		return -ENOMEM;
	if (!entry) {
		entry = take(added);
		entry->sweep = table->sweep;
	}
	replace(store, object->kind, entry, object);
	return 0;
}

void store_remove(struct store *store, enum kube_kind kind, const char *namespace, const char *name)
{
	const struct kube_object *object = store_get(store, kind, namespace, name);

	if (object)
		replace(store, kind, object->entry, NULL);
}

void store_sweep_begin(struct store *store, enum kube_kind kind)
{
	store->tables[kind].sweep++;
}

void store_set_fresh(struct store *store, const struct kube_object *stored, bool fresh)
{
	stored->entry->sweep = store->tables[stored->kind].sweep - !fresh;
}

bool store_is_fresh(const struct store *store, const struct kube_object *stored)
{
	return stored->entry->sweep == store->tables[stored->kind].sweep;
}

void store_set_repeated(const struct kube_object *stored, bool repeated)
{
	stored->entry->repeated = repeated;
}

bool store_is_repeated(const struct kube_object *stored)
{
	return stored->entry->repeated;
}

void store_sweep_end(struct store *store, enum kube_kind kind)
{
	struct store_entry *entry;
	struct store_entry *next;

	DL_FOREACH_SAFE(store->tables[kind].entries, entry, next) {
		if (!store_is_fresh(store, entry->object))
			replace(store, kind, entry, NULL);
	}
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
	for (struct table *table = store->tables; table < store->tables + KUBE_KIND_COUNT;
	     table++) {
		table->names.hash = entry_hash;
		for (enum grouping by = 0; by < GROUPING_COUNT; by++)
			table->groups[by].hash = group_hash;
		address_index_init(&table->addresses);
	}
	*out = store;
	return 0;
}

void store_free(struct store *store)
{
	if (!store)
		return;
	store->subscriber_count = 0;
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		struct table *table = &store->tables[kind];

		store_sweep_begin(store, kind);
		store_sweep_end(store, kind);
		hash_index_clear(&table->names, NULL);
		for (enum grouping by = 0; by < GROUPING_COUNT; by++)
			hash_index_clear(&table->groups[by], NULL);
		address_index_clear(&table->addresses);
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
	return store->tables[kind].names.count;
}

/* ---- Lookups. A name that is not interned becomes NULL, under which nothing is filed. ---- */

const struct kube_object *store_get(const struct store *store, enum kube_kind kind,
				    const char *namespace, const char *name)
{
	struct key key = { intern_find(kube_kinds[kind].namespaced ? namespace : ""),
			   intern_find(name) };
	const struct store_entry *entry = find_entry(&store->tables[kind], key);

	return entry ? entry->object : NULL;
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

const struct kube_pod *store_pod_by_addr(const struct store *store, const struct ip_addr *addr)
{
	return kube_as_pod(address_index_find(&store->tables[KUBE_POD].addresses, addr));
}

const struct kube_node *store_node_by_addr(const struct store *store, const struct ip_addr *addr)
{
	return kube_as_node(address_index_find(&store->tables[KUBE_NODE].addresses, addr));
}

const struct kube_service *store_service_by_addr(const struct store *store,
						 const struct ip_addr *addr)
{
	return kube_as_service(address_index_find(&store->tables[KUBE_SERVICE].addresses, addr));
}

const struct kube_object *store_first(const struct store *store, enum kube_kind kind)
{
	const struct store_entry *entry = store->tables[kind].entries;

	return entry ? entry->object : NULL;
}

const struct kube_object *store_next(const struct kube_object *object)
{
	const struct store_entry *next = object->entry ? object->entry->next : NULL;

	return next ? next->object : NULL;
}

const struct kube_object *store_first_in(const struct store *store, enum kube_kind kind,
					 const char *namespace)
{
	struct key key = { intern_find(kube_kinds[kind].namespaced ? namespace : ""), NULL };

	return first_in_group(store, kind, BY_NAMESPACE, key);
}

const struct kube_object *store_next_in(const struct kube_object *object)
{
	return next_in_group(object, BY_NAMESPACE);
}

const struct kube_slice *store_first_slice(const struct store *store, const char *namespace,
					   const char *service)
{
	return first_in_group(store, KUBE_SLICE, BY_OWNER,
			      (struct key){ intern_find(namespace), intern_find(service) });
}

const struct kube_slice *store_next_slice(const struct kube_slice *slice)
{
	return next_in_group(&slice->meta, BY_OWNER);
}

const struct kube_pod *store_first_pod_on(const struct store *store, const char *node)
{
	return first_in_group(store, KUBE_POD, BY_OWNER, (struct key){ NULL, intern_find(node) });
}

const struct kube_pod *store_next_pod_on(const struct kube_pod *pod)
{
	return next_in_group(&pod->meta, BY_OWNER);
}
