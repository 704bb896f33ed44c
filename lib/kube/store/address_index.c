/* Which object holds an address. */
#include "lib/kube/store/address_index.h"

#include <errno.h>
#include <string.h>

#include "weft/maps.h"

/* Nearly always one holder, but an address can be published again before it is withdrawn. */
struct address {
	struct hash_node node;
	struct ip_addr addr;
	size_t count;
	const struct kube_object *holders[];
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

static uint32_t node_hash(const struct hash_node *node)
{
	return backend_hash(&hash_entry(node, struct address, node)->addr, 0);
}

void address_index_init(struct address_index *index)
{
	*index = (struct address_index){ .addresses.hash = node_hash };
}

void address_index_clear(struct address_index *index)
{
	hash_index_clear(&index->addresses, NULL);
}

static struct address *find_address(const struct address_index *index, const struct ip_addr *addr)
{
	struct hash_node *node = hash_index_chain(&index->addresses, backend_hash(addr, 0));

	while (node && !addr_equal(&hash_entry(node, struct address, node)->addr, addr))
		node = node->next;
	return node ? hash_entry(node, struct address, node) : NULL;
}

static int add_holder(struct address_index *index, const struct ip_addr *addr,
		      const struct kube_object *object)
{
	struct address *old = find_address(index, addr);
	size_t count = old ? old->count : 0;
	struct address *address = calloc(1, sizeof(*address) + (count + 1) * sizeof(object));

	if (!address)
		return -ENOMEM;
	if (old) {
		memcpy(address->holders, old->holders, count * sizeof(object));
		hash_index_remove(&index->addresses, &old->node);
		free(old);
	}
	address->addr = *addr;
	address->holders[count] = object;
	address->count = count + 1;
	hash_index_add(&index->addresses, &address->node);
	return 0;
}

void address_index_remove(struct address_index *index, const struct kube_object *object)
{
	const struct ip_addr *addr;

	for (size_t i = 0; (addr = address_at(object, i)); i++) {
		struct address *address = find_address(index, addr);

		for (size_t h = address ? address->count : 0; h-- > 0;) {
			if (address->holders[h] == object)
				address->holders[h] = address->holders[--address->count];
		}
		if (address && !address->count) {
			hash_index_remove(&index->addresses, &address->node);
			free(address);
		}
	}
}

int address_index_add(struct address_index *index, const struct kube_object *object)
{
	const struct ip_addr *addr;

	for (size_t i = 0; (addr = address_at(object, i)); i++) {
		if (!addr_is_unset(addr) && add_holder(index, addr, object)) {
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

const struct kube_object *address_index_find(const struct address_index *index,
					     const struct ip_addr *addr)
{
	const struct address *address = find_address(index, addr);
	const struct kube_object *best = NULL;

	for (size_t i = 0; address && i < address->count; i++) {
		if (!best || has_better_claim(address->holders[i], best))
			best = address->holders[i];
	}
	return best;
}
