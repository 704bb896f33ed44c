/*
 * The store's indexes of one kind. An entry stands for a name, and outlives the versions of its
 * object. Keys hold interned pointers, which the objects filed under them keep alive. Nothing here
 * takes a reference or tells a subscriber.
 */
#pragma once

#include "lib/kube/store/address_index.h"

enum grouping {
	BY_NAMESPACE,
	BY_OWNER, /* a slice's Service, or a pod's node */
	GROUPING_COUNT,
};

struct store_entry {
	struct hash_node node;
	struct kube_object *object; /* whose namespace and name are the key */
	struct store_entry *prev, *next;
	struct {
		struct store_entry *prev, *next;
	} group[GROUPING_COUNT];
	unsigned int sweep; /* the last sweep in which it was fresh */
	uint8_t origin;	    /* enum store_origin */
};

/* All zeroes is an empty one. */
struct kind_index {
	struct store_entry *entries; /* oldest first */
	struct hash_index names;
	struct hash_index groups[GROUPING_COUNT];
	struct hash_index addresses;
	unsigned int sweep;
	struct store_entry *sweep_cursor; /* the next that a sweep looks at */
};

/* Interned strings. A group's key has NULL for the one that it does not use. */
struct name_key {
	const char *namespace;
	const char *name;
};

struct store_entry *kind_index_find(const struct kind_index *index, struct name_key key);
struct store_entry *kind_index_group(const struct kind_index *index, enum grouping by,
				     struct name_key key);

/* Files `object` under its name's entry, or a new one if `entry` is NULL. Returns 0 or -ENOMEM. */
int kind_index_put(struct kind_index *index, struct store_entry *entry, struct kube_object *object);
void kind_index_remove(struct kind_index *index, struct store_entry *entry);
