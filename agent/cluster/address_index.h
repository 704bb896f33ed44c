/* The store's index of one kind's addresses. It takes no references. */
#pragma once

#include "agent/cluster/objects.h"

/* All zeroes is an empty one. */
struct address_index {
	struct address *addresses;
};

/* All of the object's addresses, or none and -ENOMEM. */
int address_index_add(struct address_index *index, const struct kube_object *object);
void address_index_remove(struct address_index *index, const struct kube_object *object);

/* Of several holders, one that is not being deleted, then the youngest. */
const struct kube_object *address_index_find(const struct address_index *index,
					     const struct ip_addr *addr);
