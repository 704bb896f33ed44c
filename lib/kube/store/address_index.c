#include "lib/kube/store/address_index.h"

#include <errno.h>
#include <string.h>

#include "lib/base/addr.h"

/* An address has several when a new object publishes it before the old one has gone. */
struct owner {
	struct hash_node node;
	const struct ip_addr *addr; /* in the object */
	const struct kube_object *object;
};

static uint32_t hash_addr(const struct ip_addr *addr)
{
	return hash_bytes(addr, sizeof(*addr));
}

static uint32_t hash_owner(const struct hash_node *node)
{
	return hash_addr(hash_entry(node, struct owner, node)->addr);
}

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

/* The number of the first that is set, or of the one after the last. */
static size_t first_set(const struct kube_object *object)
{
	size_t n = 0;

	while (address_at(object, n) && addr_is_unset(address_at(object, n)))
		n++;
	return n;
}

static const struct ip_addr *first_address(const struct kube_object *object)
{
	return address_at(object, first_set(object));
}

static uint32_t hash_first(const struct hash_node *node)
{
	return hash_addr(first_address(hash_entry(node, struct kube_object, by_address)));
}

static int add_owner(struct hash_index *index, const struct ip_addr *addr,
		     const struct kube_object *object)
{
	struct owner *owner = malloc(sizeof(*owner));

	if (!owner)
		return -ENOMEM;
	*owner = (struct owner){ .addr = addr, .object = object };
	index->hash = hash_owner;
	hash_index_add(index, &owner->node);
	return 0;
}

/* Two versions of a Node may share one interned array of addresses. */
static bool is_entry(const struct owner *owner, const struct ip_addr *addr,
		     const struct kube_object *object)
{
	return owner->addr == addr && owner->object == object;
}

static void remove_others(struct hash_index *index, const struct kube_object *object)
{
	const struct ip_addr *addr;

	for (size_t i = first_set(object) + 1; (addr = address_at(object, i)); i++) {
		struct hash_node *node = hash_index_chain(index, hash_addr(addr));

		while (node && !is_entry(hash_entry(node, struct owner, node), addr, object))
			node = node->next;
		if (node) {
			hash_index_remove(index, node);
			free(hash_entry(node, struct owner, node));
		}
	}
}

void address_index_remove(struct address_index *index, struct kube_object *object)
{
	if (first_address(object))
		hash_index_remove(&index->firsts, &object->by_address);
	remove_others(&index->others, object);
}

int address_index_add(struct address_index *index, struct kube_object *object)
{
	const struct ip_addr *addr;

	for (size_t i = first_set(object) + 1; (addr = address_at(object, i)); i++) {
		if (!addr_is_unset(addr) && add_owner(&index->others, addr, object)) {
			remove_others(&index->others, object);
			return -ENOMEM;
		}
	}
	index->firsts.hash = hash_first;
	if (first_address(object))
		hash_index_add(&index->firsts, &object->by_address);
	return 0;
}

/*
 * A kubelet can report any address, so a Node keeps its own while it lives. One that has been
 * replaced falls silent. Lower is better.
 */
static unsigned int node_rank(const struct kube_node *node, const struct ip_addr *addr)
{
	bool is_secondary = !addr_equal(&node->internal_ip[addr_family(addr)], addr);

	return node->unreachable << 2 | is_secondary << 1 | node->meta.came_second;
}

/* Names break ties, so that the answer does not depend on the order of events. */
static bool has_better_claim(const struct kube_object *a, const struct kube_object *b,
			     const struct ip_addr *addr)
{
	const struct kube_node *one = kube_as_node(a), *other = kube_as_node(b);

	if (a->deleting != b->deleting)
		return b->deleting;
	/* A replacement that loses the API server must not lose its address to a dead Node too. */
	if (one && one->unreachable && other->unreachable && a->created_s != b->created_s)
		return a->created_s > b->created_s;
	if (one && node_rank(one, addr) != node_rank(other, addr))
		return node_rank(one, addr) < node_rank(other, addr);
	if (a->created_s != b->created_s)
		return one ? a->created_s < b->created_s : a->created_s > b->created_s;
	return (strcmp(a->namespace, b->namespace) ?: strcmp(a->name, b->name)) > 0;
}

struct search {
	const struct ip_addr *addr;
	const struct kube_object *except;
	const struct pod_address_check *check;
	const struct kube_object *best;
};

static void consider(struct search *search, const struct kube_object *object,
		     const struct ip_addr *addr)
{
	if (object != search->except && memcmp(addr, search->addr, sizeof(*addr)) == 0 &&
	    (!search->best || has_better_claim(object, search->best, addr)) &&
	    (!search->check ||
	     search->check->may_have(kube_as_pod(object), addr, search->check->context)))
		search->best = object;
}

const struct kube_object *address_index_find(const struct address_index *index,
					     const struct ip_addr *addr,
					     const struct kube_object *except,
					     const struct pod_address_check *check)
{
	struct search search = { .addr = addr, .except = except, .check = check };
	uint32_t hash = hash_addr(addr);
	const struct hash_node *node;

	for (node = hash_index_chain(&index->firsts, hash); node; node = node->next) {
		const struct kube_object *object = hash_entry(node, struct kube_object, by_address);

		consider(&search, object, first_address(object));
	}
	for (node = hash_index_chain(&index->others, hash); node; node = node->next) {
		const struct owner *owner = hash_entry(node, struct owner, node);

		consider(&search, owner->object, owner->addr);
	}
	return search.best;
}
