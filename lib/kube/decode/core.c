/* Nodes, Pods and Leases. */
#include <string.h>

#include "lib/kube/decode/decoder.h"

#define CRON_SUFFIX_MIN 8

static bool read_node_address(struct decoder *d, const cJSON *value, void *item)
{
	struct kube_node_address *address = item;
	const char *type = decode_is_mapping(d, value) ? decode_text(d, value, "type") : "";

	address->internal = strcmp(type, "InternalIP") == 0;
	if (!address->internal && strcmp(type, "ExternalIP") != 0)
		return false;
	return decode_unchecked_addr(d, decode_member(d, value, "address"), &address->addr) &&
	       !addr_is_unset(&address->addr);
}

static void read_pod_cidrs(struct decoder *d, const cJSON *spec, struct kube_node *node)
{
	struct decode_list list = decode_list_start(d, sizeof(*node->pod_cidrs));

	decode_list_add_each(d, &list, decode_array(d, spec, "podCIDRs"), decode_prefix_item);
	if (!list.count && *decode_text(d, spec, "podCIDR"))
		decode_list_add(d, &list, decode_member(d, spec, "podCIDR"), decode_prefix_item);
	node->pod_cidrs = decode_list_end(d, &list, &node->pod_cidr_count);
}

void decode_node(struct decoder *d, struct kube_object *object)
{
	const cJSON *spec = decode_mapping(d, d->root, "spec");
	const cJSON *taints = decode_array(d, spec, "taints");
	struct kube_node *node = (struct kube_node *)object;
	const cJSON *taint;

	node->addresses =
		decode_items(d, decode_mapping(d, d->root, "status"), "addresses",
			     sizeof(*node->addresses), read_node_address, &node->address_count);
	for (size_t i = node->address_count; i-- > 0;) {
		const struct kube_node_address *address = &node->addresses[i];

		if (address->internal)
			node->internal_ip[addr_family(&address->addr)] = address->addr;
	}
	read_pod_cidrs(d, spec, node);
	node->provider_id = decode_string(d, spec, "providerID");
	node->boot_id = decode_intern(d, json_string(d->root, "status.nodeInfo.bootID", ""));
	node->zone =
		decode_intern(d, labels_get(&object->labels, "topology.kubernetes.io/zone") ?: "");
	cJSON_ArrayForEach(taint, taints) {
		const char *key = decode_text(d, taint, "key");

		node->to_be_deleted |= strcmp(key, "ToBeDeletedByClusterAutoscaler") == 0;
		node->unreachable |= strcmp(key, "node.kubernetes.io/unreachable") == 0;
	}
}

static bool read_pod_port(struct decoder *d, const cJSON *value, void *item)
{
	struct kube_pod_port *port = item;

	if (!decode_is_mapping(d, value) || !decode_require(d, value, "containerPort"))
		return false;
	port->name = decode_string(d, value, "name");
	port->port = decode_int(d, value, "containerPort", 1, UINT16_MAX);
	port->host_port = decode_int(d, value, "hostPort", 0, UINT16_MAX);
	port->protocol = decode_protocol(d, value);
	if (*decode_text(d, value, "hostIP")) {
		port->has_host_ip =
			decode_unchecked_addr(d, decode_member(d, value, "hostIP"), &port->host_ip);
		/* Listening on every address is not what was asked for. */
		if (!port->has_host_ip)
			port->host_port = 0;
	}
	return *port->name || port->host_port;
}

static void read_pod_ports(struct decoder *d, const cJSON *spec, struct kube_pod *pod)
{
	struct decode_list list = decode_list_start(d, sizeof(*pod->ports));
	const cJSON *containers = decode_array(d, spec, "containers");
	const cJSON *init_containers = decode_array(d, spec, "initContainers");
	const cJSON *container;
	size_t count;

	cJSON_ArrayForEach(container, containers) {
		if (decode_is_mapping(d, container))
			decode_list_add_each(d, &list, decode_array(d, container, "ports"),
					     read_pod_port);
	}
	cJSON_ArrayForEach(container, init_containers) {
		if (strcmp(decode_text(d, container, "restartPolicy"), "Always") == 0)
			decode_list_add_each(d, &list, decode_array(d, container, "ports"),
					     read_pod_port);
	}
	pod->ports = decode_list_end(d, &list, &count);
	pod->port_count = count;
}

static void read_pod_ip(struct decoder *d, const cJSON *value, struct kube_pod *pod)
{
	struct ip_addr addr;

	if (*decode_text_of(d, value) && decode_addr_item(d, value, &addr) &&
	    addr_is_unset(&pod->ip[addr_family(&addr)]))
		pod->ip[addr_family(&addr)] = addr;
}

static const cJSON *owners(struct decoder *d)
{
	return decode_array(d, decode_mapping(d, d->root, "metadata"), "ownerReferences");
}

/* A Deployment names its ReplicaSets by their template's hash, and a CronJob its Jobs by time. */
static void read_workload(struct decoder *d, struct kube_pod *pod)
{
	const char *hash = labels_get(&pod->meta.labels, "pod-template-hash");
	const cJSON *list = owners(d);
	AUTO(free) char *name = NULL;
	const cJSON *owner;
	const char *kind;
	char *dash;

	cJSON_ArrayForEach(owner, list) {
		if (decode_bool(d, owner, "controller", false))
			break;
	}
	kind = decode_text(d, owner, "kind");
	name = strdup(decode_text(d, owner, "name"));
	d->out_of_memory |= !name;
	dash = name ? strrchr(name, '-') : NULL;

	if (dash && strcmp(kind, "ReplicaSet") == 0 && hash && strcmp(dash + 1, hash) == 0) {
		kind = "Deployment";
		*dash = '\0';
	} else if (dash && strcmp(kind, "Job") == 0 && strlen(dash + 1) >= CRON_SUFFIX_MIN &&
		   strspn(dash + 1, "0123456789") == strlen(dash + 1)) {
		kind = "CronJob";
		*dash = '\0';
	}
	pod->workload_kind = decode_intern(d, kind);
	pod->workload_name = decode_intern(d, name ?: "");
}

void decode_pod(struct decoder *d, struct kube_object *object)
{
	const cJSON *spec = decode_mapping(d, d->root, "spec");
	const cJSON *status = decode_mapping(d, d->root, "status");
	const cJSON *ips = decode_array(d, status, "podIPs");
	const char *account = decode_text(d, spec, "serviceAccountName");
	struct kube_pod *pod = (struct kube_pod *)object;
	const cJSON *ip;

	pod->node = decode_string(d, spec, "nodeName");
	/* The API server fills in the present name from the old one. */
	if (!*account && d->from_file)
		account = decode_text(d, spec, "serviceAccount");
	pod->service_account = decode_intern(d, *account ? account : "default");
	pod->host_network = decode_bool(d, spec, "hostNetwork", false);
	pod->phase = decode_enum(d, status, "phase",
				 WORDS("Pending", "Running", "Succeeded", "Failed", "Unknown"));
	read_pod_ip(d, decode_member(d, status, "podIP"), pod);
	cJSON_ArrayForEach(ip, ips) {
		if (decode_is_mapping(d, ip))
			read_pod_ip(d, decode_member(d, ip, "ip"), pod);
	}
	read_pod_ports(d, spec, pod);
	read_workload(d, pod);
}

void decode_lease(struct decoder *d, struct kube_object *object)
{
	struct kube_lease *lease = (struct kube_lease *)object;
	const cJSON *list = owners(d);
	const cJSON *owner;

	cJSON_ArrayForEach(owner, list) {
		if (strcmp(decode_text(d, owner, "kind"), "Node") == 0)
			break;
	}
	lease->holder = decode_string(d, decode_mapping(d, d->root, "spec"), "holderIdentity");
	lease->owner_name = decode_string(d, owner, "name");
	lease->owner_uid = decode_string(d, owner, "uid");
}
