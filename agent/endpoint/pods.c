/* What Pod objects say about this node's sandboxes and addresses. */
#include <string.h>

#include "agent/cluster/cluster.h"
#include "agent/endpoint/internal.h"
#include "agent/host/host.h"

#define SERVICE_TRANSLATION_KEY "weft.io/service-translation"

static bool has_name(const struct endpoint *endpoint, const struct kube_pod *pod)
{
	return strcmp(endpoint->pod_name, pod->meta.name) == 0 &&
	       strcmp(endpoint->pod_namespace, pod->meta.namespace) == 0;
}

/* A static pod's sandbox has the UID that its mirror Pod holds in an annotation. */
static bool has_uid(const struct endpoint *endpoint, const struct kube_pod *pod)
{
	const char *mirrored = labels_get(&pod->meta.annotations, "kubernetes.io/config.mirror");

	return !endpoint->pod_uid[0] || !pod->meta.uid[0] ||
	       strcmp(endpoint->pod_uid, pod->meta.uid) == 0 ||
	       (mirrored && strcmp(endpoint->pod_uid, mirrored) == 0);
}

bool pods_match(const struct endpoint *endpoint, const struct kube_pod *pod)
{
	return has_name(endpoint, pod) && has_uid(endpoint, pod);
}

const struct kube_pod *pods_find(const struct endpoints *endpoints, const struct endpoint *endpoint)
{
	const struct kube_pod *pod =
		store_pod(endpoints->agent->store, endpoint->pod_namespace, endpoint->pod_name);

	return pod && has_uid(endpoint, pod) ? pod : NULL;
}

uint16_t pods_flags(const struct kube_pod *pod)
{
	const char *value =
		pod ? labels_get(&pod->meta.annotations, SERVICE_TRANSLATION_KEY) : NULL;

	return value && strcmp(value, "false") == 0 ? ENDPOINT_NO_SERVICES : 0;
}

void pods_warn(const struct endpoints *endpoints, const struct kube_pod *pod)
{
	const struct labels *annotations = &pod->meta.annotations;
	const char *translation = labels_get(annotations, SERVICE_TRANSLATION_KEY);

	if (translation && strcmp(translation, "true") != 0 && strcmp(translation, "false") != 0)
		cluster_event(
			endpoints->agent->cluster, &pod->meta, KUBE_WARNING, "InvalidAnnotation",
			"%s is \"%.40s\", not \"true\" or \"false\", so Services are translated",
			SERVICE_TRANSLATION_KEY, translation);
}

static bool has_sandbox(const struct endpoints *endpoints, const struct kube_pod *pod)
{
	for (const struct sandbox *each = endpoints->sandboxes; each; each = each->next) {
		if (has_name(&each->endpoint, pod))
			return true;
	}
	return false;
}

/*
 * After a reboot every Pod still shows its old address, as does one that an earlier CNI wired. The
 * two look alike until the runtime makes the pod a new sandbox.
 */
enum addr_standing pods_standing(const struct ip_addr *addr, void *context)
{
	const struct applicant *applicant = context;
	const struct agent *agent = applicant->endpoints->agent;
	const struct kube_pod *pod = store_pod_showing(agent->store, addr);

	if (host_has_addr(agent->host, addr))
		return ADDR_FORBIDDEN;
	if (!pod)
		return ADDR_CLEAR;
	if (strcmp(pod->node, agent->node_name) != 0)
		return ADDR_PUBLISHED;
	if ((applicant->endpoint && has_name(applicant->endpoint, pod)) ||
	    has_sandbox(applicant->endpoints, pod))
		return ADDR_STALE;
	return ADDR_PUBLISHED;
}

static bool is_unmanaged(const struct endpoints *endpoints, const struct kube_pod *pod)
{
	const struct ip_addr *addr =
		&pod->ip[addr_is_unset(&pod->ip[FAMILY_V4]) ? FAMILY_V6 : FAMILY_V4];

	return kube_pod_holds_addresses(pod) && !pod->meta.deleting && !addr_is_unset(addr) &&
	       !ipam_was_freed(endpoints->agent->ipam, addr) && !has_sandbox(endpoints, pod);
}

const struct kube_pod *pods_next_unmanaged(const struct endpoints *endpoints,
					   const struct kube_pod *previous)
{
	const struct agent *agent = endpoints->agent;
	const struct kube_pod *pod = previous ? store_next_pod_on(previous)
					      : store_first_pod_on(agent->store, agent->node_name);

	while (pod && !is_unmanaged(endpoints, pod))
		pod = store_next_pod_on(pod);
	return pod;
}
