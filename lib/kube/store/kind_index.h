/*
 * The store's indexes of one kind. Their links are in the objects, so an object is in one store at
 * most. Keys hold interned pointers, which the objects filed under them keep alive. Nothing here
 * takes a reference or tells a subscriber.
 */
#pragma once

#include "lib/kube/store/address_index.h"

enum grouping {
	BY_NAMESPACE, /* a run of neighbours in the list of all objects */
	BY_OWNER,     /* a slice's Service, or a pod's node */
	GROUPING_COUNT,
};

/* All zeroes is an empty one. */
struct kind_index {
	struct kube_object *objects;
	struct hash_index names;
	struct hash_index groups[GROUPING_COUNT];
	struct address_index addresses;
	unsigned int sweep;
	struct kube_object *sweep_cursor; /* the next that a sweep looks at */
};

/* Interned strings. A group's key has NULL for the one that it does not use. */
struct name_key {
	const char *namespace;
	const char *name;
};

struct kube_object *kind_index_find(const struct kind_index *index, struct name_key key);

/* The group's first member. */
struct kube_object *kind_index_group(const struct kind_index *index, enum grouping by,
				     struct name_key key);

/* Files `object` in the place of `old`, which has its name or is NULL. Returns 0 or -ENOMEM. */
int kind_index_put(struct kind_index *index, struct kube_object *old, struct kube_object *object);
void kind_index_remove(struct kind_index *index, struct kube_object *object);
