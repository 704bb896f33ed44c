/*
 * A name is made when an event first needs it, and kept in a timeline. Events are read some time
 * after they happen. So when an object changes or goes, its old name is first added to the
 * timeline, in case no event has needed it yet, and then its span is ended.
 */
#include "agent/flow/naming.h"

#include <errno.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

#include "lib/kube/store/store.h"
#include "agent/datapath/names.h"
#include "agent/endpoint/endpoint.h"
#include "lib/flow/history/timeline.h"
#include "agent/host/host.h"
#include "agent/policy/policy.h"
#include "agent/service/services.h"

#define DECISION_SLOTS 256
#define POLICIES_MAX 32

/* How far the API server's clock may be ahead of this node's. */
#define CLOCK_SKEW_S 30

struct naming {
	struct agent *agent;
	bool remote_pods;
	struct endpoint_observer observer;
	struct timeline addresses;
	struct timeline services; /* qualified by port and protocol; NodePorts have no address */
	struct timeline domains;  /* qualified by the client */
	struct {
		uint32_t rule;
		struct flow_name *name;
	} decisions[DECISION_SLOTS];
};

static uint64_t now_ns(void)
{
	return clock_ns(CLOCK_MONOTONIC);
}

/* A pod must not be named in flows from before its creation, when another had the address. */
static uint64_t earliest_ns(int64_t created_s)
{
	int64_t age_s = (int64_t)time(NULL) - created_s + CLOCK_SKEW_S;
	uint64_t now = now_ns();

	if (age_s < CLOCK_SKEW_S || (uint64_t)age_s > now / NS_PER_S)
		return 0;
	return now - age_s * NS_PER_S;
}

static void add_pod(struct naming *naming, const struct ip_addr *addr, const struct kube_pod *pod)
{
	AUTO(flow_name_unref) struct flow_name *name = flow_name_of_object(&pod->meta);

	timeline_begin(&naming->addresses, &(struct timeline_key){ .addr = *addr }, name,
		       earliest_ns(pod->meta.created_s));
}

static void add_name(struct timeline *timeline, const struct timeline_key *key,
		     const struct name_spec *spec)
{
	AUTO(flow_name_unref) struct flow_name *name = flow_name_new(spec);

	timeline_begin(timeline, key, name, 0);
}

static bool endpoint_is_pod(const struct endpoint *endpoint, const struct kube_pod *pod)
{
	return endpoint && pod && strcmp(endpoint->pod_name, pod->meta.name) == 0 &&
	       strcmp(endpoint->pod_namespace, pod->meta.namespace) == 0 &&
	       (!*endpoint->pod_uid || !*pod->meta.uid ||
		strcmp(endpoint->pod_uid, pod->meta.uid) == 0);
}

static void add_endpoint(struct naming *naming, const struct ip_addr *addr,
			 const struct endpoint *endpoint)
{
	const struct kube_pod *pod =
		store_pod(naming->agent->store, endpoint->pod_namespace, endpoint->pod_name);

	if (endpoint_is_pod(endpoint, pod))
		add_pod(naming, addr, pod);
	else
		add_name(&naming->addresses, &(struct timeline_key){ .addr = *addr },
			 &(struct name_spec){ .kind = NAME_POD,
					      .namespace = endpoint->pod_namespace,
					      .name = *endpoint->pod_name
							      ? endpoint->pod_name
							      : endpoint->container_id });
}

static void add_node(struct naming *naming, const struct ip_addr *addr, const char *node)
{
	bool local = strcmp(node, naming->agent->node_name) == 0;

	add_name(&naming->addresses, &(struct timeline_key){ .addr = *addr },
		 &(struct name_spec){ .kind = local ? NAME_HOST : NAME_NODE, .name = node });
}

static bool is_named(const struct naming *naming, const struct kube_pod *pod)
{
	return pod && (naming->remote_pods || strcmp(pod->node, naming->agent->node_name) == 0);
}

/* Adds the name of the pod or node that has the address now. Returns false if none does. */
static bool add_address(struct naming *naming, const struct ip_addr *addr)
{
	const struct agent *agent = naming->agent;
	const struct endpoint *endpoint;
	const struct kube_node *node;
	const struct kube_pod *pod;

	if ((endpoint = endpoint_by_addr(agent->endpoints, addr)))
		add_endpoint(naming, addr, endpoint);
	else if (is_named(naming, pod = store_pod_by_addr(agent->store, addr)))
		add_pod(naming, addr, pod);
	else if ((node = store_node_by_addr(agent->store, addr)))
		add_node(naming, addr, node->meta.name);
	else if (host_has_addr(agent->host, addr))
		add_node(naming, addr, agent->node_name);
	else
		return false;
	return true;
}

struct flow_name *naming_address(struct naming *naming, const struct ip_addr *addr,
				 uint64_t time_ns)
{
	const struct timeline_key key = { .addr = *addr };
	struct flow_name *name = timeline_find(&naming->addresses, &key, time_ns);

	if (name || !add_address(naming, addr))
		return name;
	return timeline_find(&naming->addresses, &key, time_ns);
}

static void end_address(struct naming *naming, const struct ip_addr *addr)
{
	if (!addr_is_unset(addr))
		timeline_end(&naming->addresses, &(struct timeline_key){ .addr = *addr }, now_ns());
}

static void on_endpoint(const struct endpoint *endpoint, enum endpoint_change change, void *context)
{
	struct naming *naming = context;

	for (size_t family = 0; family < FAMILY_COUNT; family++) {
		const struct ip_addr *addr = &endpoint->addrs.addr[family];

		if (change == ENDPOINT_REMOVED && !addr_is_unset(addr))
			add_endpoint(naming, addr, endpoint);
		end_address(naming, addr);
	}
}

static bool same_name(const struct kube_pod *a, const struct kube_pod *b)
{
	return a && b && a->meta.uid == b->meta.uid &&
	       a->meta.labels.items == b->meta.labels.items && a->workload_name == b->workload_name;
}

static bool has_address(const struct kube_pod *pod, const struct ip_addr *addr)
{
	return pod && kube_pod_holds_addresses(pod) && !addr_is_unset(addr) &&
	       addr_equal(&pod->ip[addr_family(addr)], addr);
}

/* A sandbox has its addresses before its Pod's status says so, and may outlive the Pod. */
static void on_local_pod(struct naming *naming, const struct kube_pod *old,
			 const struct kube_pod *current)
{
	const struct kube_object *meta = old ? &old->meta : &current->meta;
	const struct endpoint *endpoint =
		endpoint_by_pod(naming->agent->endpoints, meta->namespace, meta->name);

	if (!endpoint || same_name(old, current))
		return;
	for (size_t family = 0; family < FAMILY_COUNT; family++) {
		const struct ip_addr *addr = &endpoint->addrs.addr[family];

		if (endpoint_is_pod(endpoint, old) && !addr_is_unset(addr))
			add_pod(naming, addr, old);
		if (endpoint_is_pod(endpoint, current))
			end_address(naming, addr);
	}
}

/* The pod that had the address may still be listed, and its events may be unread. */
static void hand_over_address(struct naming *naming, const struct ip_addr *addr,
			      const struct kube_pod *successor)
{
	const struct store *store = naming->agent->store;
	const struct kube_pod *previous = store_other_pod_by_addr(store, addr, successor);

	/* The first list's order says nothing about which pod came first. */
	if (is_named(naming, previous) && store_synced(store, KUBE_BIT(KUBE_POD)) &&
	    !store_awaits_pods(store, POD_NEED_FLOWS))
		add_pod(naming, addr, previous);
	end_address(naming, addr);
}

static void on_pod(struct naming *naming, const struct kube_pod *old,
		   const struct kube_pod *current)
{
	const struct agent *agent = naming->agent;

	on_local_pod(naming, old, current);
	old = is_named(naming, old) ? old : NULL;
	for (size_t family = 0; family < FAMILY_COUNT; family++) {
		const struct ip_addr *was = old ? &old->ip[family] : NULL;
		const struct ip_addr *is = current ? &current->ip[family] : NULL;

		if (was && has_address(old, was) &&
		    !(has_address(current, was) && same_name(old, current)) &&
		    !endpoint_by_addr(agent->endpoints, was)) {
			/* Its events may be unread, even if a new pod has the address. */
			add_pod(naming, was, old);
			end_address(naming, was);
		}
		if (is && has_address(current, is) && !has_address(old, is) &&
		    !endpoint_by_addr(agent->endpoints, is))
			hand_over_address(naming, is, current);
	}
}

static void on_node(struct naming *naming, const struct kube_node *old,
		    const struct kube_node *current)
{
	if (old && current && old->addresses == current->addresses)
		return;
	for (size_t i = 0; old && i < old->address_count; i++) {
		add_node(naming, &old->addresses[i].addr, old->meta.name);
		end_address(naming, &old->addresses[i].addr);
	}
	for (size_t i = 0; current && i < current->address_count; i++)
		end_address(naming, &current->addresses[i].addr);
}

/* The key of a ClusterIP has no port, and the key of a NodePort has no address. */
static struct timeline_key frontend_key(const struct ip_addr *addr, __be16 port, uint8_t proto)
{
	return (struct timeline_key){ .addr = addr ? *addr : (struct ip_addr){},
				      .qualifier = (uint32_t)proto << 16 | port };
}

static bool add_frontend(struct naming *naming, const struct timeline_key *key)
{
	const struct services *services = naming->agent->services;
	bool node_port = addr_is_unset(&key->addr);
	struct service_name found;

	for (enum family family = 0; family < (node_port ? FAMILY_COUNT : 1); family++) {
		struct ip_addr addr = node_port ? addr_wildcard(family) : key->addr;

		if (!services_lookup(services, &addr, key->qualifier & 0xffff, key->qualifier >> 16,
				     false, &found))
			continue;
		add_name(&naming->services, key,
			 &(struct name_spec){
				 .kind = NAME_SERVICE, .namespace = found.ns, .name = found.name });
		return true;
	}
	return false;
}

/* The Service module applies a change later, so it still has the frontend's old Service. */
static void end_frontend(struct naming *naming, const struct ip_addr *addr, uint16_t port,
			 uint8_t proto)
{
	const struct timeline_key key = frontend_key(addr, htons(port), proto);

	if (addr ? addr_is_unset(addr) : !port)
		return;
	add_frontend(naming, &key);
	timeline_end(&naming->services, &key, now_ns());
}

static void end_service(struct naming *naming, const struct kube_service *service)
{
	for (size_t i = 0; i < FAMILY_COUNT; i++)
		end_frontend(naming, &service->cluster_ip[i], 0, 0);
	for (size_t p = 0; p < service->port_count; p++) {
		uint16_t port = service->ports[p].port;
		uint8_t proto = service->ports[p].protocol;

		end_frontend(naming, NULL, service->ports[p].node_port, proto);
		for (size_t i = 0; i < service->external_ip_count; i++)
			end_frontend(naming, &service->external_ips[i], port, proto);
		for (size_t i = 0; i < service->ingress_count; i++)
			end_frontend(naming, &service->ingress[i].addr, port, proto);
	}
}

static void on_service(struct naming *naming, const struct kube_service *old,
		       const struct kube_service *current)
{
	if (old && current && old->meta.uid == current->meta.uid && old->ports == current->ports &&
	    old->external_ips == current->external_ips && old->ingress == current->ingress &&
	    memcmp(old->cluster_ip, current->cluster_ip, sizeof(old->cluster_ip)) == 0)
		return;
	if (old)
		end_service(naming, old);
	if (current && store_synced(naming->agent->store, KUBE_BIT(KUBE_SERVICE)))
		end_service(naming, current);
}

static void on_change(void *context, const struct kube_object *old,
		      const struct kube_object *current)
{
	enum kube_kind kind = old ? old->kind : current->kind;

	if (kind == KUBE_POD)
		on_pod(context, kube_as_pod(old), kube_as_pod(current));
	else if (kind == KUBE_NODE)
		on_node(context, kube_as_node(old), kube_as_node(current));
	else
		on_service(context, kube_as_service(old), kube_as_service(current));
}

static struct flow_name *name_frontend(struct naming *naming, struct timeline_key key,
				       uint64_t time_ns)
{
	struct flow_name *name = timeline_find(&naming->services, &key, time_ns);

	if (name || !add_frontend(naming, &key))
		return name;
	return timeline_find(&naming->services, &key, time_ns);
}

struct flow_name *naming_service(struct naming *naming, const struct ip_addr *addr, __be16 port,
				 uint8_t proto, uint64_t time_ns)
{
	struct flow_name *name;
	enum name_kind owner;

	if (addr_is_unset(addr))
		return NULL;
	name = name_frontend(naming, frontend_key(addr, 0, 0), time_ns);
	if (name || (name = name_frontend(naming, frontend_key(addr, port, proto), time_ns)))
		return name;
	owner = flow_name_kind(naming_address(naming, addr, time_ns));
	if (owner != NAME_HOST && owner != NAME_NODE)
		return NULL;
	return name_frontend(naming, frontend_key(NULL, port, proto), time_ns);
}

static struct flow_name *make_policies(const struct naming *naming, uint32_t decision)
{
	const char *items[POLICY_ITEMS * POLICIES_MAX];
	struct name_spec spec = { .kind = NAME_POLICIES, .items = items };
	const struct policy_ref *refs;
	size_t count = policy_decision_refs(naming->agent->policies, decision, &refs);
	char rules[POLICIES_MAX][12];

	for (size_t i = 0; i < count && i < POLICIES_MAX; i++) {
		snprintf(rules[i], sizeof(rules[i]), "%d", refs[i].rule);
		items[spec.item_count++] = refs[i].kind;
		items[spec.item_count++] = refs[i].namespace;
		items[spec.item_count++] = refs[i].name;
		items[spec.item_count++] = refs[i].rule == POLICY_NO_RULE ? "" : rules[i];
	}
	return count ? flow_name_new(&spec) : NULL;
}

/* A rule's id derives from its policies' names, so a cached entry never goes stale. */
struct flow_name *naming_policies(struct naming *naming, uint32_t decision)
{
	uint32_t rule = DECISION_RULE(decision);
	__auto_type slot = &naming->decisions[rule % DECISION_SLOTS];

	if (!rule)
		return NULL;
	if (slot->rule != rule || !slot->name) {
		flow_name_unref(slot->name);
		slot->rule = rule;
		slot->name = make_policies(naming, decision);
	}
	return slot->name;
}

/* Connections and clients' caches outlast the TTL, so a name stays until another replaces it. */
void naming_learn_dns(struct naming *naming, const struct flow_name *client,
		      const struct dns_message *answer, uint64_t time_ns)
{
	AUTO(flow_name_unref) struct flow_name *name = NULL;
	char domain[NS_MAXDNAME];

	/* A name with a slash could pass for a pod's. */
	if (!answer->addr_count || strchr(answer->text->name, '/'))
		return;
	snprintf(domain, sizeof(domain), "%.*s", (int)strlen(answer->text->name) - 1,
		 answer->text->name);
	for (size_t i = 0; i < answer->addr_count; i++) {
		const struct timeline_key key = { answer->addrs[i], client->hash };
		const struct flow_name *known = timeline_find(&naming->domains, &key, time_ns);

		if (known && strcasecmp(known->name, domain) == 0)
			continue;
		if (!name)
			name = flow_name_new(&(struct name_spec){ .name = domain });
		timeline_end(&naming->domains, &key, time_ns);
		timeline_begin(&naming->domains, &key, name, time_ns);
	}
}

struct flow_name *naming_domain(struct naming *naming, const struct flow_name *client,
				const struct ip_addr *addr, uint64_t time_ns)
{
	if (flow_name_kind(client) != NAME_POD)
		return NULL;
	return timeline_find(&naming->domains, &(struct timeline_key){ *addr, client->hash },
			     time_ns);
}

struct flow_name *naming_learned(const struct naming *naming, const struct ip_addr *client,
				 const struct ip_addr *addr)
{
	const struct endpoint *endpoint = endpoint_by_addr(naming->agent->endpoints, client);
	struct learned_name learned;

	if (!endpoint ||
	    datapath_learned_name(naming->agent->datapath, endpoint->value.ifindex, addr, &learned))
		return NULL;
	return flow_name_new(&(struct name_spec){ .name = learned.name });
}

int naming_open(struct naming **out, struct agent *agent, bool remote_pods)
{
	AUTO(naming_close) struct naming *naming = calloc(1, sizeof(*naming));
	const struct store_subscriber subscriber = {
		.kinds = KUBE_BIT(KUBE_POD) | KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_SERVICE),
		.on_change = on_change,
		.context = naming,
	};
	int error;

	if (!naming)
		return -ENOMEM;
	naming->agent = agent;
	naming->remote_pods = remote_pods;
	naming->observer = (struct endpoint_observer){ .changed = on_endpoint, .context = naming };
	endpoint_subscribe(agent->endpoints, &naming->observer);
	error = store_subscribe(agent->store, &subscriber);
	if (error)
		return error;
	*out = take(naming);
	return 0;
}

void naming_close(struct naming *naming)
{
	if (!naming)
		return;
	store_unsubscribe(naming->agent->store, naming);
	endpoint_unsubscribe(naming->agent->endpoints, &naming->observer);
	timeline_clear(&naming->addresses);
	timeline_clear(&naming->services);
	timeline_clear(&naming->domains);
	for (size_t i = 0; i < DECISION_SLOTS; i++)
		flow_name_unref(naming->decisions[i].name);
	free(naming);
}
