#include "lib/kube/objects/fields.h"

#include <string.h>

#include "lib/base/json_fields.h"

/* clang-format off */
#define ANNOTATIONS \
	"weft.io/*,*.weft.io/*," \
	"k8s.io/initial-events-end," \
	"kubernetes.io/config.mirror," \
	"kubernetes.io/egress-bandwidth," \
	"kubernetes.io/ingress-bandwidth," \
	"service.kubernetes.io/topology-aware-hints," \
	"service.kubernetes.io/topology-mode"

#define METADATA(more) \
	"metadata(name,namespace,uid,resourceVersion,creationTimestamp,deletionTimestamp,labels," \
		more "annotations(" ANNOTATIONS ")),"

#define NODE METADATA("") \
	"spec(podCIDR,podCIDRs,providerID,taints(key))," \
	"status(addresses,nodeInfo(bootID))"

#define POD METADATA("ownerReferences(kind,name,controller),") \
	"spec(nodeName,hostNetwork,serviceAccountName," \
	"containers(ports),initContainers(restartPolicy,ports))," \
	"status(phase,podIP,podIPs)"

#define SERVICE METADATA("") \
	"spec(type,clusterIP,clusterIPs,ports,externalIPs,loadBalancerSourceRanges,selector," \
		"trafficDistribution,sessionAffinity,sessionAffinityConfig,healthCheckNodePort," \
		"externalTrafficPolicy,internalTrafficPolicy)," \
	"status(loadBalancer(ingress))"

#define SLICE METADATA("") \
	"addressType,ports," \
	"endpoints(addresses,conditions,nodeName,hints)"

/* The other kinds are small, and a policy must be seen whole for an unknown field to be noticed. */
#define OTHER METADATA("ownerReferences(kind,name,uid),") "*"

#define BOTH(fields) { fields, "type,object(" fields ",code,message,details)" }
/* clang-format on */

struct kind_fields {
	const char *of_object;
	const char *of_event;
};

static const struct kind_fields *fields_of(enum kube_kind kind)
{
	static const struct kind_fields other = BOTH(OTHER);
	static const struct kind_fields kinds[KUBE_KIND_COUNT] = {
		[KUBE_NODE] = BOTH(NODE),
		[KUBE_POD] = BOTH(POD),
		[KUBE_SERVICE] = BOTH(SERVICE),
		[KUBE_SLICE] = BOTH(SLICE),
	};

	return kinds[kind].of_object ? &kinds[kind] : &other;
}

const char *kube_fields(enum kube_kind kind)
{
	return fields_of(kind)->of_object;
}

const char *kube_event_fields(enum kube_kind kind)
{
	return fields_of(kind)->of_event;
}

bool kube_annotation_is_read(const char *key)
{
	const char *members;

	return json_fields_find(ANNOTATIONS, key, strlen(key), &members);
}
