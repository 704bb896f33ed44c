#include "lib/kube/store/kind_index.h"

#include <errno.h>
#include <utlist.h>

_Static_assert(offsetof(struct kube_object, name) ==
		       offsetof(struct kube_object, namespace) + sizeof(const char *),
	       "an object's namespace and name are read as a struct name_key");

struct group {
	struct hash_node node;
	struct name_key key;
	struct kube_object *members;
	struct kube_object *last; /* of a namespace's run */
};

static struct hash_key entry_key(const void *entry)
{
	const struct kube_object *object = entry;

	return (struct hash_key){ &object->namespace, sizeof(struct name_key) };
}

struct kube_object *kind_index_find(const struct kind_index *index, struct name_key key)
{
	return hash_find(&index->names, &key, sizeof(key));
}

struct kube_object *kind_index_group(const struct kind_index *index, enum grouping by,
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

static void free_if_empty(struct kind_index *index, enum grouping by, struct group *group)
{
	if (group->members)
		return;
	hash_remove(&index->groups[by], group);
	free(group);
}

/* Either object may be NULL. The group of the new one exists. */
static void change_owner(struct kind_index *index, struct kube_object *old,
			 struct kube_object *object)
{
	struct group *from = old ? group_of(index, old, BY_OWNER) : NULL;
	struct group *to = object ? group_of(index, object, BY_OWNER) : NULL;

	if (to && to == from)
		DL_PREPEND_ELEM2(to->members, old, object, prev_of_owner, next_of_owner);
	else if (to)
		DL_PREPEND2(to->members, object, prev_of_owner, next_of_owner);
	if (!from)
		return;
	DL_DELETE2(from->members, old, prev_of_owner, next_of_owner);
	old->prev_of_owner = old->next_of_owner = NULL;
	free_if_empty(index, BY_OWNER, from);
}

static void unlist(struct kind_index *index, struct kube_object *object)
{
	struct group *group = group_of(index, object, BY_NAMESPACE);
	struct kube_object *next = object->next;

	DL_DELETE(index->objects, object);
	if (index->sweep_cursor == object)
		index->sweep_cursor = next;
	if (group->last == object)
		group->last = object->prev;
	if (group->members == object)
		group->members = next && next->namespace == object->namespace ? next : NULL;
	free_if_empty(index, BY_NAMESPACE, group);
	object->prev = object->next = NULL;
	address_index_remove(&index->addresses, object);
	hash_remove(&index->names, object);
}

int kind_index_put(struct kind_index *index, struct kube_object *old, struct kube_object *object)
{
	struct kube_object *before;
	struct group *group;

	if (make_groups(index, object) || address_index_add(&index->addresses, object))
		return -ENOMEM;
	change_owner(index, old, object);
	object->origin = old ? old->origin : 0;

	group = group_of(index, object, BY_NAMESPACE);
	before = old ?: group->last;
	if (before)
		DL_APPEND_ELEM(index->objects, before, object);
	else
		DL_APPEND(index->objects, object);
	if (before == group->last)
		group->last = object;
	group->members = group->members ?: object;
	if (old)
		unlist(index, old);
	hash_add_by(&index->names, object, by_name, entry_key);
	return 0;
}

void kind_index_remove(struct kind_index *index, struct kube_object *object)
{
	change_owner(index, object, NULL);
	unlist(index, object);
}
