/* The kinds, and the life of an object. */
#include "lib/kube/objects/objects.h"

#include <string.h>

#include "lib/base/intern.h"
#include "lib/kube/objects/egress_policy.h"

const struct kube_kind_info kube_kinds[KUBE_KIND_COUNT] = {
	[KUBE_NODE] = { "Node", "v1", "nodes", sizeof(struct kube_node), false, NULL },
	[KUBE_NAMESPACE] = { "Namespace", "v1", "namespaces", sizeof(struct kube_namespace), false,
			     NULL },
	[KUBE_POD] = { "Pod", "v1", "pods", sizeof(struct kube_pod), true, NULL },
	[KUBE_SERVICE] = { "Service", "v1", "services", sizeof(struct kube_service), true, NULL },
	[KUBE_SLICE] = { "EndpointSlice", "discovery.k8s.io/v1", "endpointslices",
			 sizeof(struct kube_slice), true, NULL },
	[KUBE_POLICY] = { "NetworkPolicy", "networking.k8s.io/v1", "networkpolicies",
			  sizeof(struct kube_policy), true, NULL },
	[KUBE_CLUSTER_POLICY] = { "ClusterNetworkPolicy", "policy.networking.k8s.io/v1alpha2",
				  "clusternetworkpolicies", sizeof(struct kube_policy), false,
				  "policy.networking.k8s.io/v1beta1" },
	[KUBE_CILIUM_POLICY] = { "CiliumNetworkPolicy", "cilium.io/v2", "ciliumnetworkpolicies",
				 sizeof(struct kube_policy), true, "cilium.io/v2" },
	[KUBE_CILIUM_CLUSTER_POLICY] = { "CiliumClusterwideNetworkPolicy", "cilium.io/v2",
					 "ciliumclusterwidenetworkpolicies",
					 sizeof(struct kube_policy), false, "cilium.io/v2" },
	[KUBE_CIDR_GROUP] = { "CiliumCIDRGroup", "cilium.io/v2", "ciliumcidrgroups",
			      sizeof(struct kube_cidr_group), false, "cilium.io/v2alpha1" },
	[KUBE_LEASE] = { "Lease", "coordination.k8s.io/v1", "leases", sizeof(struct kube_lease),
			 true, NULL },
	[KUBE_SERVICE_CIDR] = { "ServiceCIDR", "networking.k8s.io/v1", "servicecidrs",
				sizeof(struct kube_service_cidr), false,
				"networking.k8s.io/v1beta1" },
	[KUBE_EGRESS_POLICY] = { "CiliumEgressGatewayPolicy", "cilium.io/v2",
				 "ciliumegressgatewaypolicies", sizeof(struct kube_egress_policy),
				 false, "cilium.io/v2" },
};

/*
 * Nearly all of an object's references are members, so a bit for each word says which to release.
 * The last bit says that others follow the struct, up to a NULL.
 */
#define HELD_WORDS 15
#define HELD_MORE (1u << HELD_WORDS)

static const void *word_at(const struct kube_object *object, size_t number)
{
	size_t offset = offsetof(struct kube_object, namespace) + number * sizeof(void *);
	const void *word = NULL;

	if (offset < kube_kinds[object->kind].size)
		memcpy(&word, (const char *)object + offset, sizeof(word));
	return word;
}

struct kube_object *kube_object_new(const struct kube_object *draft, const void **held,
				    size_t held_count)
{
	size_t size = kube_kinds[draft->kind].size, others = held_count;
	struct kube_object *object;
	uint32_t mask = 0;

	for (size_t number = 0; number < HELD_WORDS && others; number++) {
		const void *word = word_at(draft, number);
		size_t i = 0;

		while (i < others && held[i] != word)
			i++;
		if (i == others)
			continue;
		held[i] = held[--others];
		held[others] = word;
		mask |= 1u << number;
	}
	object = calloc(1, size + (others + !!others) * sizeof(*held));
	if (!object)
		return NULL;
	memcpy(object, draft, size);
	if (others)
		memcpy((char *)object + size, held, others * sizeof(*held));
	object->references = 1;
	object->held = mask | (others ? HELD_MORE : 0);
	return object;
}

const struct kube_object *kube_object_ref(const struct kube_object *object)
{
	if (object)
		((struct kube_object *)object)->references++;
	return object;
}

void kube_object_unref(const struct kube_object *object)
{
	const void *const *others;

	if (!object || --((struct kube_object *)object)->references)
		return;
	for (size_t number = 0; number < HELD_WORDS; number++) {
		if (object->held & 1u << number)
			intern_unref(word_at(object, number));
	}
	others = (const void *)((const char *)object + kube_kinds[object->kind].size);
	while (object->held & HELD_MORE && *others)
		intern_unref(*others++);
	free((void *)object);
}

/* Padding is zero and every pointer is interned, so equal objects have equal bytes. */
bool kube_object_equal(const struct kube_object *a, const struct kube_object *b)
{
	size_t start = offsetof(struct kube_object, created_s);

	return a->kind == b->kind && a->deleting == b->deleting &&
	       memcmp((const char *)a + start, (const char *)b + start,
		      kube_kinds[a->kind].size - start) == 0;
}
