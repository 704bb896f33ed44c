/* The store's index of one kind's addresses. It takes no references. */
#pragma once

#include "lib/kube/objects/objects.h"
#include "lib/base/hash_index.h"

struct address_index {
	struct hash_index addresses;
};

void address_index_init(struct address_index *index);

/* For one whose objects have all been removed. */
void address_index_clear(struct address_index *index);

/* All of the object's addresses, or none and -ENOMEM. */
int address_index_add(struct address_index *index, const struct kube_object *object);
void address_index_remove(struct address_index *index, const struct kube_object *object);

/* Of several holders, one that is not being deleted, then the youngest. */
const struct kube_object *address_index_find(const struct address_index *index,
					     const struct ip_addr *addr);
