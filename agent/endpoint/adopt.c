/*
 * Adopting a running sandbox whose record is lost. The link's alias names its pod, the host's
 * routes and neighbours give its addresses and MAC, and its Pod gives the rest.
 */
#include <errno.h>
#include <linux/neighbour.h>
#include <string.h>

#include "agent/endpoint/internal.h"
#include "lib/base/log.h"
#include "lib/kube/store/store.h"
#include "weft/link.h"

static int collect_entry(const void *key, const void *value, void *context)
{
	const struct endpoint_value *entry = value;
	struct endpoint *endpoint = context;

	if (entry->ifindex == endpoint->value.ifindex) {
		endpoint->addrs.addr[addr_family(key)] = *(const struct ip_addr *)key;
		endpoint->value = *entry;
	}
	return 0;
}

static int collect_route(const struct route_info *route, void *context)
{
	const struct ip_prefix host_route = prefix_of_addr(&route->dst.addr);
	struct endpoint *endpoint = context;
	struct ip_addr *addr = &endpoint->addrs.addr[prefix_family(&route->dst)];

	/* A route with a next hop leads to a range behind a gateway, and not to the pod itself. */
	if ((uint32_t)route->ifindex == endpoint->value.ifindex && route->protocol == RTPROT_WEFT &&
	    prefix_equal(&route->dst, &host_route) && addr_is_unset(&route->gateway) &&
	    addr_is_unset(addr))
		*addr = route->dst.addr;
	return 0;
}

/* Until the pod's own MAC is found, the endpoint holds that of the link's host end. */
static bool mac_is_known(const struct endpoint *endpoint)
{
	static const uint8_t gateway[MAC_SIZE] = GATEWAY_MAC;

	return memcmp(endpoint->value.mac, gateway, MAC_SIZE) != 0;
}

static void read_mac(struct netlink *netlink, struct endpoint *endpoint)
{
	for (enum family family = 0; family < FAMILY_COUNT && !mac_is_known(endpoint); family++) {
		const struct ip_addr *addr = &endpoint->addrs.addr[family];
		struct neighbour_info neighbour;

		if (!addr_is_unset(addr) &&
		    !neighbour_get(netlink, (int)endpoint->value.ifindex, addr, &neighbour) &&
		    neighbour.state == NUD_PERMANENT)
			memcpy(endpoint->value.mac, neighbour.mac, MAC_SIZE);
	}
}

static int read_link(const struct link_info *link, struct endpoint *out)
{
	AUTO(cJSON_Delete) cJSON *json = cJSON_CreateObject();
	char alias[sizeof(link->alias)];
	char *name = memcpy(alias, link->alias, sizeof(alias));
	const char *namespace = strsep(&name, "/");
	int err;

	if (!cJSON_AddStringToObject(json, "namespace", name ? namespace : "") ||
	    !cJSON_AddStringToObject(json, "name", name ? name : "") ||
	    !cJSON_AddStringToObject(json, "hostInterface", link->name) ||
	    !cJSON_AddNumberToObject(json, "ifindex", link->ifindex) ||
	    !cJSON_AddStringToObject(json, "mac", mac_text(link->mac)))
		return -ENOMEM;
	err = endpoint_from_json(out, json, NULL);
	return err == -EINVAL ? -ENOENT : err;
}

int adopt_from_kernel(struct endpoints *endpoints, const struct link_info *link,
		      struct endpoint *out)
{
	int err = read_link(link, out);

	if (!err)
		err = table_each(endpoints->agent->datapath, TABLE_ENDPOINTS, collect_entry, out);
	if (!err)
		err = route_each(endpoints->netlink, collect_route, out);
	if (err)
		return err;
	if (addr_is_unset(&out->addrs.addr[FAMILY_V4]) &&
	    addr_is_unset(&out->addrs.addr[FAMILY_V6]))
		return -ENOENT;
	read_mac(endpoints->netlink, out);
	out->rebuilt = true;
	return 0;
}

/* A name that is too long for an alias is found by the address that its Pod publishes. */
static const struct kube_pod *find_pod(const struct sandbox *sandbox)
{
	const struct agent *agent = sandbox->owner->agent;
	const struct endpoint *endpoint = &sandbox->endpoint;
	const struct kube_pod *pod = pods_find(sandbox->owner, endpoint);

	if (!endpoint->pod_name[0] && sandbox->state == SANDBOX_WAITING) {
		for (enum family family = 0; family < FAMILY_COUNT && !pod; family++)
			pod = store_pod_by_addr(agent->store, &endpoint->addrs.addr[family]);
	}

	/* A Pod of this name on another node is the successor of one that was deleted. */
	return pod && (!pod->node[0] || strcmp(pod->node, agent->node_name) == 0) ? pod : NULL;
}

/* The kubelet gives the runtime these same ports. Returns how many. */
static size_t list_host_ports(const struct kube_pod *pod, struct port_mapping *out)
{
	size_t count = 0;

	for (size_t i = 0; i < pod->port_count && count < RECORD_PORTS_MAX; i++) {
		const struct kube_pod_port *port = &pod->ports[i];

		if (!port->host_port)
			continue;
		out[count++] = (struct port_mapping){
			.host_addr = port->has_host_ip ? port->host_ip : (struct ip_addr){},
			.host_port = port->host_port,
			.container_port = port->port,
			.proto = port->protocol,
		};
	}
	return count;
}

static int copy_from_pod(struct endpoint *endpoint, const struct kube_pod *pod)
{
	AUTO(free) struct port_mapping *ports = calloc(pod->port_count + 1, sizeof(*ports));
	AUTO(free) char *namespace = strdup(pod->meta.namespace);
	AUTO(free) char *name = strdup(pod->meta.name);

	if (!ports || !namespace || !name)
		return -ENOMEM;
	if (!endpoint->pod_name[0]) {
		free(endpoint->pod_namespace);
		free(endpoint->pod_name);
		endpoint->pod_namespace = take(namespace);
		endpoint->pod_name = take(name);
	}
	endpoint->port_count = list_host_ports(pod, ports);
	endpoint->ports = take(ports);
	endpoint_note_pod(endpoint, pod);
	endpoint->rebuilt = false;
	return 0;
}

void adopt_complete(struct sandbox *sandbox)
{
	struct endpoint *endpoint = &sandbox->endpoint;
	const struct kube_pod *pod;
	int err;

	if (!endpoint->rebuilt || sandbox->state == SANDBOX_DISCONNECTED || !mac_is_known(endpoint))
		return;
	pod = find_pod(sandbox);
	if (!pod)
		return;

	err = copy_from_pod(endpoint, pod);
	if (!err)
		err = record_save(sandbox->owner->record_dir, endpoint, false);
	if (err)
		log_warn("cannot record %s in %s again: %s", sandbox_name(endpoint),
			 sandbox->owner->record_dir, strerror(-err));
	if (endpoint->port_count)
		sandbox_announce(sandbox, ENDPOINT_ADDED);
}

static bool policy_might_select(const struct store *store, const struct endpoint *endpoint)
{
	if (store_count(store, KUBE_CLUSTER_POLICY) ||
	    store_count(store, KUBE_CILIUM_CLUSTER_POLICY))
		return true;
	if (!endpoint->pod_name[0])
		return store_count(store, KUBE_POLICY) || store_count(store, KUBE_CILIUM_POLICY);
	return store_first_in(store, KUBE_POLICY, endpoint->pod_namespace) ||
	       store_first_in(store, KUBE_CILIUM_POLICY, endpoint->pod_namespace);
}

const char *adopt_obstacle(const struct sandbox *sandbox)
{
	const struct endpoint *endpoint = &sandbox->endpoint;

	if (!endpoint->rebuilt)
		return NULL;
	if (!mac_is_known(endpoint))
		return "its record and its neighbour entries are lost, so its MAC is unknown";
	if (policy_might_select(sandbox->owner->agent->store, endpoint))
		return "its record is lost and it has no Pod, so its policy is unknown";
	return NULL;
}

bool endpoint_ports_are_known(const struct endpoints *endpoints)
{
	const struct endpoint *endpoint = NULL;

	if (store_synced(endpoints->agent->store, KUBE_BIT(KUBE_POD)))
		return true;
	while ((endpoint = endpoint_next(endpoints, endpoint))) {
		if (endpoint->rebuilt)
			return false;
	}
	return true;
}
