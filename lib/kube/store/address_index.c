#include "lib/kube/store/address_index.h"

#include <errno.h>
#include <string.h>

/* There are several owners when a new object publishes an address before the old one has gone. */
struct address {
	struct hash_node node;
	struct ip_addr addr;
	size_t count;
	const struct kube_object *owners[];
};

/* NULL after the last. Some may be unset. */
static const struct ip_addr *address_at(const struct kube_object *object, size_t n)
{
	const struct kube_service *service = kube_as_service(object);
	const struct kube_node *node = kube_as_node(object);
	const struct kube_pod *pod = kube_as_pod(object);

	if (node && n < node->address_count)
		return &node->addresses[n].addr;
	if (pod && n < FAMILY_COUNT && kube_pod_holds_addresses(pod))
		return &pod->ip[n];
	return service && n < FAMILY_COUNT ? &service->cluster_ip[n] : NULL;
}

static int add_owner(struct hash_index *index, const struct ip_addr *addr,
		     const struct kube_object *object)
{
	struct address *old = hash_find(index, addr, sizeof(*addr));
	size_t count = old ? old->count : 0;
	struct address *address = calloc(1, sizeof(*address) + (count + 1) * sizeof(object));

	if (!address)
		return -ENOMEM;
	if (old) {
		memcpy(address->owners, old->owners, count * sizeof(object));
		hash_remove(index, old);
		free(old);
	}
	address->addr = *addr;
	address->owners[count] = object;
	address->count = count + 1;
	hash_add(index, address, node, addr);
	return 0;
}

void address_index_remove(struct hash_index *index, const struct kube_object *object)
{
	const struct ip_addr *addr;

	for (size_t i = 0; (addr = address_at(object, i)); i++) {
		struct address *address = hash_find(index, addr, sizeof(*addr));

		for (size_t h = address ? address->count : 0; h-- > 0;) {
			if (address->owners[h] == object)
				address->owners[h] = address->owners[--address->count];
		}
		if (address && !address->count) {
			hash_remove(index, address);
			free(address);
		}
	}
}

int address_index_add(struct hash_index *index, const struct kube_object *object)
{
	const struct ip_addr *addr;

	for (size_t i = 0; (addr = address_at(object, i)); i++) {
		if (!addr_is_unset(addr) && add_owner(index, addr, object)) {
			address_index_remove(index, object);
			return -ENOMEM;
		}
	}
	return 0;
}

/* Names break ties, so that the answer does not depend on the order of events. */
static bool has_better_claim(const struct kube_object *a, const struct kube_object *b)
{
	if (a->deleting != b->deleting)
		return b->deleting;
	if (a->created_s != b->created_s)
		return a->created_s > b->created_s;
	return (strcmp(a->namespace, b->namespace) ?: strcmp(a->name, b->name)) > 0;
}

const struct kube_object *address_index_find(const struct hash_index *index,
					     const struct ip_addr *addr,
					     const struct kube_object *except)
{
	const struct address *address = hash_find(index, addr, sizeof(*addr));
	const struct kube_object *best = NULL;

	for (size_t i = 0; address && i < address->count; i++) {
		if (address->owners[i] != except &&
		    (!best || has_better_claim(address->owners[i], best)))
			best = address->owners[i];
	}
	return best;
}
