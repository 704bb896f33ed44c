#include "lib/kube/store/kind_index.h"

#include <errno.h>
#include <utlist.h>

_Static_assert(offsetof(struct kube_object, name) ==
		       offsetof(struct kube_object, namespace) + sizeof(const char *),
	       "an object's namespace and name are read as a struct name_key");

struct group {
	struct hash_node node;
	struct name_key key;
	struct store_entry *members;
};

static struct hash_key entry_key(const void *entry)
{
	const struct kube_object *object = ((const struct store_entry *)entry)->object;

	return (struct hash_key){ &object->namespace, sizeof(struct name_key) };
}

struct store_entry *kind_index_find(const struct kind_index *index, struct name_key key)
{
	return hash_find(&index->names, &key, sizeof(key));
}

struct store_entry *kind_index_group(const struct kind_index *index, enum grouping by,
				     struct name_key key)
{
	const struct group *group = hash_find(&index->groups[by], &key, sizeof(key));

	return group ? group->members : NULL;
}

/* All NULL for an object that is in no such group. */
static struct name_key group_key(const struct kube_object *object, enum grouping by)
{
	if (!object)
		return (struct name_key){};
	if (by == BY_NAMESPACE)
		return (struct name_key){ object->namespace, NULL };
	if (object->kind == KUBE_SLICE)
		return (struct name_key){ object->namespace, kube_as_slice(object)->service };
	return (struct name_key){ NULL,
				  object->kind == KUBE_POD ? kube_as_pod(object)->node : NULL };
}

static struct group *group_of(const struct kind_index *index, const struct kube_object *object,
			      enum grouping by)
{
	struct name_key key = group_key(object, by);

	return hash_find(&index->groups[by], &key, sizeof(key));
}

static int make_groups(struct kind_index *index, const struct kube_object *object)
{
	for (enum grouping by = 0; by < GROUPING_COUNT; by++) {
		struct name_key key = group_key(object, by);
		struct group *group;

		if ((!key.namespace && !key.name) || group_of(index, object, by))
			continue;
		group = calloc(1, sizeof(*group));
		if (!group)
			return -ENOMEM;
		group->key = key;
		hash_add(&index->groups[by], group, node, key);
	}
	return 0;
}

/* Moves an entry from the indexes of its present object to the groups of `object`, which exist. */
static void move_entry(struct kind_index *index, struct store_entry *entry,
		       const struct kube_object *object)
{
	for (enum grouping by = 0; by < GROUPING_COUNT; by++) {
		struct group *from = group_of(index, entry->object, by);
		struct group *to = group_of(index, object, by);

		if (from == to)
			continue;
		if (from)
			DL_DELETE2(from->members, entry, group[by].prev, group[by].next);
		if (from && !from->members) {
			hash_remove(&index->groups[by], from);
			free(from);
		}
		if (to)
			DL_PREPEND2(to->members, entry, group[by].prev, group[by].next);
	}
	if (entry->object) {
		address_index_remove(&index->addresses, entry->object);
		entry->object->entry = NULL;
	}
}

int kind_index_put(struct kind_index *index, struct store_entry *entry, struct kube_object *object)
{
	bool is_new = !entry;

	if (is_new)
		entry = calloc(1, sizeof(*entry));
	if (!entry || make_groups(index, object) || address_index_add(&index->addresses, object)) {
		if (is_new)
			free(entry);
		return -ENOMEM;
	}
	move_entry(index, entry, object);
	entry->object = object;
	object->entry = entry;
	if (is_new) {
		hash_add_by(&index->names, entry, node, entry_key);
		DL_APPEND(index->entries, entry);
	}
	return 0;
}

void kind_index_remove(struct kind_index *index, struct store_entry *entry)
{
	if (index->sweep_cursor == entry)
		index->sweep_cursor = entry->next;
	move_entry(index, entry, NULL);
	hash_remove(&index->names, entry);
	DL_DELETE(index->entries, entry);
	free(entry);
}
