#include "lib/service/compile.h"

#include <errno.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

#include "lib/service/backends.h"

struct plan_block {
	struct plan_block *next;
	uint64_t data[];
};

/* One family of one Service. */
struct compiler {
	struct service_plan *plan;
	const struct store *store;
	const struct kube_service *service;
	const struct service_node *node;
	enum family family;
	struct source_list sources;
	struct backends backends; /* of the port that is being compiled */
};

static void *plan_alloc(struct service_plan *plan, size_t count, size_t size)
{
	struct plan_block *block = malloc(sizeof(*block) + count * size);

	if (!block) {
		plan->out_of_memory = true;
		return NULL;
	}
	block->next = plan->blocks;
	plan->blocks = block;
	return block->data;
}

static void plan_add(struct service_plan *plan, struct planned_frontend frontend,
		     struct ip_addr addr, uint16_t port)
{
	frontend.key.addr = addr;
	frontend.key.port = htons(port);
	if (!array_push(plan->frontends, plan->count, frontend))
		plan->out_of_memory = true;
}

void service_plan_clear(struct service_plan *plan)
{
	while (plan->blocks) {
		struct plan_block *block = plan->blocks;

		plan->blocks = block->next;
		free(block);
	}
	free(plan->frontends);
	*plan = (struct service_plan){};
}

static struct backend_value backend_make(const struct ip_addr *addr, uint16_t port)
{
	return (struct backend_value){ *addr, htons(port), 0, backend_hash(addr, htons(port)) };
}

/* A frontend for one address on this node, which sees every client's own address. */
static struct frontend_content local_content(struct service_plan *plan, const struct ip_addr *addr,
					     uint16_t port)
{
	struct backend_value *backend = plan_alloc(plan, 1, sizeof(*backend));

	if (!backend)
		return (struct frontend_content){};
	*backend = backend_make(addr, port);
	return (struct frontend_content){
		.inside = { backend, 1 },
		.outside = { backend, 1 },
		.flags = FRONTEND_KEEP_SOURCE,
	};
}

static void find_backends(struct compiler *c, const struct kube_service_port *port)
{
	struct backend_query query = { c->store,  c->service,	 port,
				       c->family, c->node->name, c->node->zone };

	c->backends.count = 0;
	if (service_backends(&c->backends, &query))
		c->plan->out_of_memory = true;
}

static struct backend_list pick(const struct compiler *c, enum backend_role role)
{
	struct backend_value *items = plan_alloc(c->plan, c->backends.count, sizeof(*items));
	size_t count = 0;

	if (!items)
		return (struct backend_list){};
	for (size_t i = 0; i < c->backends.count; i++) {
		const struct backend *backend = &c->backends.items[i];

		if (backend->roles & role)
			items[count++] = backend_make(&backend->endpoint->addr, backend->port);
	}
	array_sort_unique(items, count, backend_compare);
	return (struct backend_list){ items, count };
}

/*
 * The backends that keep their UDP flows although they are terminating, or are no longer hinted for
 * this node. TCP and SCTP connections keep any backend. A list too long for a set is left out.
 */
static struct backend_list pick_draining(const struct compiler *c, uint8_t protocol)
{
	if (protocol != IPPROTO_UDP || c->backends.count > BACKEND_SET_MAX / 2)
		return (struct backend_list){};
	return pick(c, BACKEND_KEEPS_FLOWS);
}

/* The same list, with the draining backends behind its end. */
static struct backend_list followed_by(const struct compiler *c, struct backend_list list,
				       struct backend_list draining)
{
	struct backend_value *items;

	if (!draining.count)
		return list;
	items = plan_alloc(c->plan, list.count + draining.count, sizeof(*items));
	if (!items)
		return list;
	if (list.count)
		memcpy(items, list.items, list.count * sizeof(*items));
	memcpy(items + list.count, draining.items, draining.count * sizeof(*items));
	return (struct backend_list){ items, list.count };
}

static void count_local_endpoints(struct compiler *c)
{
	uint32_t count = pick(c, BACKEND_LOCAL_READY).count;

	if (count > c->plan->local_endpoints)
		c->plan->local_endpoints = count;
}

static bool ingress_is_ours(const struct compiler *c, const struct kube_ingress *ingress)
{
	return c->service->type == KUBE_LOAD_BALANCER && !ingress->proxy &&
	       addr_family(&ingress->addr) == c->family;
}

/* A wildcard would take the place of a NodePort, and loopback would capture the node's daemons. */
static bool addr_can_be_external(const struct ip_addr *addr)
{
	struct ip_addr wildcard = addr_wildcard(addr_family(addr));

	return !addr_equal(addr, &wildcard) && !addr_is_loopback(addr) && !addr_is_link_local(addr);
}

static void add_external_addr(struct compiler *c, struct planned_frontend frontend,
			      const struct ip_addr *addr, uint16_t port)
{
	if (addr_can_be_external(addr)) {
		plan_add(c->plan, frontend, *addr, port);
		return;
	}
	c->plan->refused_addr = *addr;
	c->plan->has_refused_addr = true;
}

static void add_external(struct compiler *c, const struct kube_service_port *port,
			 struct planned_frontend frontend)
{
	const struct kube_service *service = c->service;

	frontend.kind = KIND_NODE_PORT;
	if (port->node_port && service->type != KUBE_CLUSTER_IP)
		plan_add(c->plan, frontend, addr_wildcard(c->family), port->node_port);

	frontend.kind = KIND_LOAD_BALANCER;
	frontend.content.sources = c->sources;
	for (size_t i = 0; i < service->ingress_count; i++) {
		const struct kube_ingress *ingress = &service->ingress[i];

		if (ingress_is_ours(c, ingress))
			add_external_addr(c, frontend, &ingress->addr, port->port);
	}

	frontend.kind = KIND_EXTERNAL_IP;
	frontend.content.sources = (struct source_list){};
	for (size_t i = 0; i < service->external_ip_count; i++) {
		const struct ip_addr *addr = &service->external_ips[i];

		if (addr_family(addr) == c->family)
			add_external_addr(c, frontend, addr, port->port);
	}
}

static void compile_port(struct compiler *c, const struct kube_service_port *port)
{
	const struct kube_service *service = c->service;
	const struct ip_addr *cluster_ip = &service->cluster_ip[c->family];
	struct planned_frontend frontend = { .key.proto = port->protocol, .port_name = port->name };
	struct frontend_content *content = &frontend.content;
	struct backend_list draining, cluster, local = {};
	bool elsewhere;

	find_backends(c, port);
	draining = pick_draining(c, port->protocol);
	content->draining = draining.count;
	cluster = followed_by(c, pick(c, BACKEND_CLUSTER), draining);
	if (service->internal_local || service->external_local)
		local = followed_by(c, pick(c, BACKEND_LOCAL), draining);
	if (c->plan->health_port)
		count_local_endpoints(c);
	if (service->affinity_timeout_s) {
		content->affinity_seconds = service->affinity_timeout_s;
		content->affinity_id =
			hash_mix(backend_hash(cluster_ip, htons(port->port)), port->protocol);
	}

	/* A Local policy drops while other nodes could serve, so that the client tries again. */
	elsewhere = cluster.count && !local.count;

	frontend.kind = KIND_CLUSTER_IP;
	content->inside = content->outside = service->internal_local ? local : cluster;
	content->flags = FRONTEND_CLUSTER_IP;
	if (service->internal_local && elsewhere)
		content->flags |= FRONTEND_DROP_INSIDE | FRONTEND_DROP_OUTSIDE;
	plan_add(c->plan, frontend, *cluster_ip, port->port);

	/* Clients on this node are served as if they had gone out to a load balancer and back. */
	content->inside = content->outside = cluster;
	content->flags = 0;
	if (service->external_local) {
		content->outside = local;
		content->flags = FRONTEND_KEEP_SOURCE | (elsewhere ? FRONTEND_DROP_OUTSIDE : 0);
	}
	add_external(c, port, frontend);
}

/* Some load balancers send their probes to the frontend's address instead of the node's. */
static void add_probes(struct compiler *c, uint16_t port)
{
	const struct ip_addr *node = &c->node->addr[c->family];
	struct planned_frontend frontend = { .key.proto = IPPROTO_TCP, .kind = KIND_PROBE };

	for (size_t i = 0; port && !addr_is_unset(node) && i < c->service->ingress_count; i++) {
		const struct kube_ingress *ingress = &c->service->ingress[i];

		if (!ingress_is_ours(c, ingress) || !addr_can_be_external(&ingress->addr) ||
		    store_node_by_addr(c->store, &ingress->addr))
			continue;
		frontend.content = local_content(c->plan, node, port);
		plan_add(c->plan, frontend, ingress->addr, port);
	}
}

static struct source_list compile_sources(const struct compiler *c)
{
	const struct kube_service *service = c->service;
	struct ip_prefix *items =
		plan_alloc(c->plan, service->source_range_count + 1, sizeof(*items));
	struct ip_addr nobody = addr_wildcard(c->family);
	size_t count = 0;

	if (!items)
		return (struct source_list){};
	for (size_t i = 0; i < service->source_range_count; i++) {
		if (prefix_family(&service->source_ranges[i]) == c->family)
			items[count++] = service->source_ranges[i];
	}
	/* An empty list would admit every client. */
	if (!count && service->source_range_lost)
		items[count++] = prefix_of_addr(&nobody);
	array_sort_unique(items, count, source_compare);
	return (struct source_list){ items, count };
}

static void compile_family(struct compiler *c)
{
	const struct kube_service *service = c->service;

	c->sources = compile_sources(c);

	for (size_t i = 0; i < service->port_count; i++)
		compile_port(c, &service->ports[i]);
	add_probes(c, c->plan->health_port);
	add_probes(c, c->node->health_port);

	/* Last, so that no port of a new Service is refused on the way to being served. */
	plan_add(c->plan,
		 (struct planned_frontend){ .kind = KIND_REFUSAL,
					    .content.flags = FRONTEND_CLUSTER_IP },
		 service->cluster_ip[c->family], 0);
}

bool service_is_proxied(const struct kube_service *service)
{
	return service && service->type != KUBE_EXTERNAL_NAME && !service->headless &&
	       !service->other_proxy;
}

int service_compile(struct service_plan *plan, const struct store *store,
		    const struct kube_service *service, const struct service_node *node)
{
	struct compiler c = { .plan = plan, .store = store, .service = service, .node = node };

	if (!service_is_proxied(service))
		return 0;
	plan->warning = service->warning;
	if (service->type == KUBE_LOAD_BALANCER && service->external_local)
		plan->health_port = service->health_check_node_port;

	for (c.family = 0; c.family < FAMILY_COUNT; c.family++) {
		if (!addr_is_unset(&service->cluster_ip[c.family]))
			compile_family(&c);
	}
	free(c.backends.items);
	return plan->out_of_memory ? -ENOMEM : 0;
}

static void compile_host_port(struct service_plan *plan, const struct port_mapping *mapping,
			      const struct ip_addr *pod)
{
	struct planned_frontend frontend = { .key.proto = mapping->proto, .kind = KIND_HOST_PORT };
	struct ip_addr addr = mapping->host_addr;

	if (addr_is_unset(&addr))
		addr = addr_wildcard(addr_family(pod));
	if (addr_family(&addr) != addr_family(pod))
		return;

	frontend.content = local_content(plan, pod, mapping->container_port);
	frontend.content.flags |= FRONTEND_HOST_PORT;
	plan_add(plan, frontend, addr, mapping->host_port);
}

int host_ports_compile(struct service_plan *plan, const struct port_mapping *ports, size_t count,
		       const struct ip_addr pod[FAMILY_COUNT])
{
	for (size_t i = 0; i < count; i++) {
		for (enum family family = 0; family < FAMILY_COUNT; family++) {
			if (!addr_is_unset(&pod[family]))
				compile_host_port(plan, &ports[i], &pod[family]);
		}
	}
	return plan->out_of_memory ? -ENOMEM : 0;
}

const char *frontend_kind_name(enum frontend_kind kind)
{
	static const char *const names[] = {
		[KIND_CLUSTER_IP] = "ClusterIP",
		[KIND_NODE_PORT] = "NodePort",
		[KIND_LOAD_BALANCER] = "LoadBalancer",
		[KIND_HOST_PORT] = "HostPort",
		[KIND_EXTERNAL_IP] = "ExternalIP",
		[KIND_PROBE] = "HealthCheck",
		[KIND_REFUSAL] = "Refusal",
	};

	return names[kind];
}

char *frontend_format(char out[FRONTEND_TEXT_SIZE], const struct frontend_key *key)
{
	if (key->proto)
		snprintf(out, FRONTEND_TEXT_SIZE, "%s/%s", addr_port_text(&key->addr, key->port),
			 proto_text(key->proto));
	else
		addr_format(out, &key->addr);
	return out;
}
