/* Finds the object of one kind that has an address. All zeroes is an empty index. */
#pragma once

#include "lib/base/hash_index.h"
#include "lib/kube/store/store.h"

struct address_index {
	struct hash_index
		firsts; /* of objects, by their first address, which is most pods' only one */
	struct hash_index others;
};

/* Adds all of the object's addresses, or none and returns -ENOMEM. It takes no reference. */
int address_index_add(struct address_index *index, struct kube_object *object);
void address_index_remove(struct address_index *index, struct kube_object *object);

/*
 * store.h says which wins if several have the address. `except` is never the answer, and nor is a
 * Pod that fails the check. Both may be NULL.
 */
const struct kube_object *address_index_find(const struct address_index *index,
					     const struct ip_addr *addr,
					     const struct kube_object *except,
					     const struct pod_address_check *check);
