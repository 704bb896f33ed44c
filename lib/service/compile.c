#include "lib/service/compile.h"

#include <errno.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/addr.h"

struct plan_block {
	struct plan_block *next;
	uint64_t data[];
};

/* An endpoint, with the number that its slice gives the Service's port. */
struct candidate {
	const struct kube_endpoint *endpoint;
	uint16_t port;
};

/* One family of one Service. */
struct compiler {
	struct service_plan *plan;
	const struct store *store;
	const struct kube_service *service;
	const struct service_node *node;
	enum family family;
	struct source_list sources;
	struct candidate *candidates; /* of the port in hand */
	size_t candidate_count;
	unsigned int hint; /* the enum pick by which its ready endpoints are narrowed, or 0 */
};

enum pick {
	PICK_READY = 1 << 0,
	PICK_DRAINING = 1 << 1,
	PICK_LOCAL = 1 << 2,
	PICK_NODE_HINT = 1 << 3,
	PICK_ZONE_HINT = 1 << 4,
	PICK_KEEPS_FLOWS = 1 << 5, /* it serves, though new flows may go elsewhere */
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
	if (plan->count == plan->capacity) {
		size_t capacity = plan->capacity ? 2 * plan->capacity : 8;
		void *grown = reallocarray(plan->frontends, capacity, sizeof(frontend));

		if (!grown) {
			plan->out_of_memory = true;
			return;
		}
		plan->frontends = grown;
		plan->capacity = capacity;
	}
	frontend.key.addr = addr;
	frontend.key.port = htons(port);
	plan->frontends[plan->count++] = frontend;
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

/* Returns how many are left. */
static size_t sort_unique(void *items, size_t count, size_t size,
			  int (*compare)(const void *, const void *))
{
	char *bytes = items;
	size_t kept = 0;

	qsort(items, count, size, compare);
	for (size_t i = 0; i < count; i++) {
		if (!kept || compare(bytes + (kept - 1) * size, bytes + i * size))
			memmove(bytes + kept++ * size, bytes + i * size, size);
	}
	return kept;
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

static const struct kube_slice *first_slice(const struct compiler *c)
{
	return store_first_slice(c->store, c->service->meta.namespace, c->service->meta.name);
}

static uint16_t slice_port(const struct kube_slice *slice, const struct kube_service_port *port)
{
	for (size_t i = 0; i < slice->port_count; i++) {
		if (slice->ports[i].name == port->name &&
		    slice->ports[i].protocol == port->protocol)
			return slice->ports[i].port;
	}
	return 0;
}

static void gather_candidates(struct compiler *c, const struct kube_service_port *port)
{
	c->candidate_count = 0;
	for (const struct kube_slice *s = first_slice(c); s; s = store_next_slice(s)) {
		uint16_t number = s->family == c->family ? slice_port(s, port) : 0;

		for (size_t i = 0; number && i < s->endpoint_count; i++)
			c->candidates[c->candidate_count++] =
				(struct candidate){ &s->endpoints[i], number };
	}
}

static bool names_hold(const char *const *names, size_t count, const char *name)
{
	for (size_t i = 0; i < count; i++) {
		if (names[i] == name)
			return true;
	}
	return false;
}

/* Every enum pick that the endpoint satisfies. */
static unsigned int traits(const struct compiler *c, const struct kube_endpoint *endpoint)
{
	unsigned int found = 0;

	if (endpoint->ready)
		found |= PICK_READY;
	if (endpoint->serving && endpoint->terminating)
		found |= PICK_DRAINING;
	if (endpoint->node == c->node->name)
		found |= PICK_LOCAL;
	if (names_hold(endpoint->node_hints, endpoint->node_hint_count, c->node->name))
		found |= PICK_NODE_HINT;
	if (names_hold(endpoint->zone_hints, endpoint->zone_hint_count, c->node->zone))
		found |= PICK_ZONE_HINT;
	if (found & PICK_DRAINING || (endpoint->ready && c->hint & ~found))
		found |= PICK_KEEPS_FLOWS;
	return found;
}

static struct backend_list pick(const struct compiler *c, unsigned int wanted)
{
	struct backend_value *items = plan_alloc(c->plan, c->candidate_count, sizeof(*items));
	size_t count = 0;

	if (!items)
		return (struct backend_list){};
	for (size_t i = 0; i < c->candidate_count; i++) {
		const struct candidate *candidate = &c->candidates[i];

		if ((traits(c, candidate->endpoint) & wanted) == wanted)
			items[count++] = backend_make(&candidate->endpoint->addr, candidate->port);
	}
	return (struct backend_list){ items,
				      sort_unique(items, count, sizeof(*items), backend_compare) };
}

/* Hints of a kind count only if every ready endpoint has one, and one of them names us. */
static unsigned int usable_hint(const struct compiler *c)
{
	unsigned int complete = PICK_NODE_HINT | PICK_ZONE_HINT, ours = 0;

	for (size_t i = 0; i < c->candidate_count; i++) {
		const struct kube_endpoint *endpoint = c->candidates[i].endpoint;

		if (!endpoint->ready)
			continue;
		if (!endpoint->node_hint_count)
			complete &= ~PICK_NODE_HINT;
		if (!endpoint->zone_hint_count)
			complete &= ~PICK_ZONE_HINT;
		ours |= traits(c, endpoint);
	}
	return complete & ours & PICK_NODE_HINT ?: complete & ours & PICK_ZONE_HINT;
}

static struct backend_list pick_cluster(const struct compiler *c)
{
	struct backend_list ready = pick(c, PICK_READY | c->hint);

	return ready.count ? ready : pick(c, PICK_DRAINING);
}

static struct backend_list pick_local(const struct compiler *c)
{
	struct backend_list ready = pick(c, PICK_READY | PICK_LOCAL);

	return ready.count ? ready : pick(c, PICK_DRAINING | PICK_LOCAL);
}

/*
 * The backends that keep their UDP flows although they are terminating, or are no longer hinted for
 * this node. TCP and SCTP connections keep any backend. A list too long for a set is left out.
 */
static struct backend_list pick_draining(const struct compiler *c, uint8_t protocol)
{
	if (protocol != IPPROTO_UDP || c->candidate_count > BACKEND_SET_MAX / 2)
		return (struct backend_list){};
	return pick(c, PICK_KEEPS_FLOWS);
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
	uint32_t count = pick(c, PICK_READY | PICK_LOCAL).count;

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

	gather_candidates(c, port);
	c->hint = usable_hint(c);
	draining = pick_draining(c, port->protocol);
	content->draining = draining.count;
	cluster = followed_by(c, pick_cluster(c), draining);
	if (service->internal_local || service->external_local)
		local = followed_by(c, pick_local(c), draining);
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

static int source_compare(const void *a, const void *b)
{
	return prefix_compare(a, b);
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
	return (struct source_list){ items,
				     sort_unique(items, count, sizeof(*items), source_compare) };
}

static void compile_family(struct compiler *c)
{
	const struct kube_service *service = c->service;
	size_t endpoints = 0;

	for (const struct kube_slice *s = first_slice(c); s; s = store_next_slice(s))
		endpoints += s->family == c->family ? s->endpoint_count : 0;
	c->candidates = plan_alloc(c->plan, endpoints, sizeof(*c->candidates));
	if (!c->candidates)
		return;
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

int host_ports_compile(struct service_plan *plan, const struct endpoint *endpoint)
{
	for (size_t i = 0; i < endpoint->port_count; i++) {
		for (enum family family = 0; family < FAMILY_COUNT; family++) {
			const struct ip_addr *pod = &endpoint->addrs.addr[family];

			if (!addr_is_unset(pod))
				compile_host_port(plan, &endpoint->ports[i], pod);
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
