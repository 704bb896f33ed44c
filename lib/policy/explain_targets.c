#include "lib/policy/explain_targets.h"

#include <errno.h>
#include <netinet/in.h>
#include <string.h>

#include "lib/base/addr.h"
#include "lib/base/text.h"
#include "lib/policy/explain_names.h"
#include "lib/policy/names/pattern.h"
#include "lib/service/backends.h"

/* An address, a Service or one pod, before the family is chosen. */
struct named {
	const char *text;
	struct ip_addr addr[FAMILY_COUNT];
	const struct kube_pod *pod;
	const struct kube_service *service;
};

static int parse_port(const char *text, struct scenario *out, struct parse_error *error)
{
	const char *slash = strchrnul(text, '/');
	char digits[8] = "";
	int64_t port;

	if (proto_parse(text, &out->protocol) == 0 &&
	    (out->protocol == IPPROTO_ICMP || out->protocol == IPPROTO_ICMPV6))
		return 0;
	out->protocol = IPPROTO_TCP;
	if ((size_t)(slash - text) < sizeof(digits))
		memcpy(digits, text, slash - text);
	if (text_parse_int(digits, 1, UINT16_MAX, &port) ||
	    (*slash && proto_parse(slash + 1, &out->protocol)) || out->protocol == IPPROTO_ICMP ||
	    out->protocol == IPPROTO_ICMPV6)
		return parse_fail(
			error, -EINVAL, 0,
			"port \"%s\": expected 1 to 65535, perhaps with /tcp, /udp or /sctp, or icmp",
			text);
	out->port = port;
	return 0;
}

static void find_pod_addrs(const struct explain_query *query, const struct kube_pod *pod,
			   struct ip_addr out[FAMILY_COUNT])
{
	const struct kube_node *node = store_node(query->store, pod->node);

	memcpy(out, pod->ip, sizeof(pod->ip));
	if (pod->host_network && node) {
		memcpy(out, node->internal_ip, sizeof(node->internal_ip));
		return;
	}
	/* A sandbox has its addresses before they appear in its Pod's status. */
	for (size_t i = 0; query->local_pods && i < query->local_pods->count; i++) {
		const struct local_pod *local = &query->local_pods->items[i];

		if (local->owner.namespace == pod->meta.namespace && local->name == pod->meta.name)
			memcpy(out, local->addr, sizeof(local->addr));
	}
}

static struct named choose_one(const struct explain_query *query, const struct lookup *lookup,
			       size_t index)
{
	struct named out = { .text = lookup->text, .service = lookup->service };

	if (lookup->service) {
		memcpy(out.addr, lookup->service->cluster_ip, sizeof(out.addr));
	} else if (lookup->pods.count) {
		out.pod = lookup->pods.items[index];
		find_pod_addrs(query, out.pod, out.addr);
	} else {
		out.addr[addr_family(&lookup->addr)] = lookup->addr;
	}
	return out;
}

/* A pod that has no address yet may get one of either family. */
static bool may_have(const struct named *named, enum family family)
{
	return !addr_is_unset(&named->addr[family]) || addr_is_unset(&named->addr[!family]);
}

static int choose_family(const struct explain_query *query, const struct named *from,
			 const struct named *to, enum family *out, struct parse_error *error)
{
	for (*out = query->ipv6 ? FAMILY_V6 : FAMILY_V4; *out < FAMILY_COUNT; (*out)++) {
		if (may_have(from, *out) && may_have(to, *out))
			return 0;
	}
	return parse_fail(error, -EINVAL, 0, "%s and %s %s", from->text, to->text,
			  query->ipv6 ? "do not both have an IPv6 address"
				      : "have no address family in common");
}

/* Where a hostNetwork pod runs, if the manifests do not say. */
static const struct kube_node some_node = { .meta.name = "" };

/* If the query named a pod, that pod is the target even if another claims its address. */
static struct target make_target(const struct explain_query *query, const struct kube_pod *pod,
				 const struct ip_addr *addr, uint16_t port)
{
	struct target target = { .end.addr = *addr, .port = port };
	const struct local_pod *local = local_pod_at(query->local_pods, addr);

	if (pod && pod->host_network) {
		target.host_pod = pod;
		target.end.owner.node = store_node(query->store, pod->node) ?: &some_node;
		return target;
	}
	if (local) {
		target.end.owner = local->owner;
		target.stale = local->stale;
	} else {
		target.end = flow_end_at(query->store, query->settings, addr);
	}
	if (pod)
		target.end.owner = owner_of_pod(query->store, pod->meta.namespace, pod);
	return target;
}

const char *target_node(const struct target *target)
{
	const struct ip_owner *owner = &target->end.owner;

	if (target->host_pod)
		return target->host_pod->node;
	if (owner->pod)
		return owner->pod->node;
	return owner->node ? owner->node->meta.name : "";
}

static bool has_external_address(const struct kube_service *service, const struct ip_addr *addr)
{
	for (size_t i = 0; i < service->external_ip_count; i++) {
		if (addr_equal(&service->external_ips[i], addr))
			return true;
	}
	return false;
}

static bool has_balancer_address(const struct kube_service *service, const struct ip_addr *addr)
{
	for (size_t i = 0; i < service->ingress_count; i++) {
		if (!service->ingress[i].proxy && addr_equal(&service->ingress[i].addr, addr))
			return true;
	}
	return false;
}

static const struct kube_service_port *find_port(const struct kube_service *service,
						 const struct scenario *scenario, bool node_port)
{
	for (size_t i = 0; scenario->port && i < service->port_count; i++) {
		const struct kube_service_port *port = &service->ports[i];

		if (port->protocol == scenario->protocol &&
		    (node_port ? port->node_port : port->port) == scenario->port)
			return port;
	}
	return NULL;
}

static void find_service_at(const struct store *store, const struct ip_addr *addr,
			    struct scenario *out)
{
	const struct kube_node *node = store_node_by_addr(store, addr);

	out->service = store_service_by_addr(store, addr);
	for (const struct kube_object *object = store_first(store, KUBE_SERVICE);
	     object && !out->service; object = store_next(object)) {
		const struct kube_service *service = kube_as_service(object);
		bool has_port = find_port(service, out, false);

		if (node && find_port(service, out, true))
			out->entry_node = node;
		else if (has_port && has_balancer_address(service, addr))
			out->by_load_balancer = true;
		else if (!has_port || !has_external_address(service, addr))
			continue;
		out->service = service;
		out->external = true;
	}
}

/* The node that a traffic policy of Local confines this client to, or NULL. */
static const char *confining_node(const struct scenario *scenario)
{
	const char *client_node = target_node(&scenario->from);

	if (!scenario->external)
		return scenario->service->internal_local && client_node[0] ? client_node : NULL;
	if (scenario->service->external_local && scenario->entry_node && !client_node[0])
		return scenario->entry_node->meta.name;
	return NULL;
}

static int add_endpoints(const struct explain_query *query, const struct kube_service_port *port,
			 struct scenario *out)
{
	struct backend_query wanted = { query->store, out->service, port, out->family,
					.node = confining_node(out) };
	struct backends backends = {};
	int err = service_backends(&backends, &wanted);

	for (size_t i = 0; !err && i < backends.count; i++) {
		const struct backend *backend = &backends.items[i];

		if (backend->roles & (wanted.node ? BACKEND_LOCAL : BACKEND_CLUSTER))
			must_push(&out->to, make_target(query, NULL, &backend->endpoint->addr,
							backend->port));
	}
	free(backends.items);
	return err;
}

/* 0 unless the Service would send this port's traffic to the pod. */
static uint16_t selected_port(const struct kube_service *service,
			      const struct kube_service_port *port, const struct kube_pod *pod)
{
	for (size_t i = 0; i < service->selector.count; i++) {
		const struct label *label = &service->selector.items[i];

		if (labels_get(&pod->meta.labels, label->key) != label->value)
			return 0;
	}
	for (size_t i = 0; !port->target_port && i < pod->port_count; i++) {
		if (pod->ports[i].name == port->target_name &&
		    pod->ports[i].protocol == port->protocol)
			return pod->ports[i].port;
	}
	return port->target_port;
}

/* Manifests seldom hold EndpointSlices, so this stands in for their controller. */
static void add_selected_pods(const struct explain_query *query,
			      const struct kube_service_port *port, struct scenario *out)
{
	const char *node = confining_node(out);

	for (const struct kube_object *object =
		     store_first_in(query->store, KUBE_POD, out->service->meta.namespace);
	     object; object = store_next_in(object)) {
		const struct kube_pod *pod = kube_as_pod(object);
		uint16_t number = selected_port(out->service, port, pod);

		if (number && (pod->host_network || kube_pod_holds_addresses(pod)) &&
		    (!node || !pod->node[0] || pod->node == node))
			must_push(&out->to, make_target(query, pod, &pod->ip[out->family], number));
	}
}

static int target_compare(const void *left, const void *right)
{
	const struct target *a = left, *b = right;
	const struct kube_pod *pod_a = a->host_pod ?: a->end.owner.pod;
	const struct kube_pod *pod_b = b->host_pod ?: b->end.owner.pod;

	return strcmp(pod_a ? pod_a->meta.name : "", pod_b ? pod_b->meta.name : "")
		       ?: addr_compare(&a->end.addr, &b->end.addr)
		       ?: ORDER(a->port, b->port);
}

static int add_backends(const struct explain_query *query, struct scenario *out,
			struct parse_error *error)
{
	const struct kube_service *service = out->service;
	const struct kube_service_port *port = find_port(service, out, out->entry_node);

	if (service->type == KUBE_EXTERNAL_NAME)
		return parse_fail(error, -EINVAL, 0,
				  "Service %s/%s is only a DNS name: give the address behind it",
				  service->meta.namespace, service->meta.name);
	if (!port)
		return 0;
	if (add_endpoints(query, port, out))
		return parse_fail(error, -ENOMEM, 0, "out of memory");
	if (!query->local_pods && service->selector.count &&
	    !store_first_slice(query->store, service->meta.namespace, service->meta.name))
		add_selected_pods(query, port, out);
	array_sort_unique(out->to.items, out->to.count, target_compare);
	return 0;
}

bool explain_is_dns_name(const char *text)
{
	return strchr(text, '.') && !strpbrk(text, "/:") && text[strspn(text, "0123456789.")];
}

/* The addresses that the source has for the name. Without any, one that stands for them all. */
static void add_named_addresses(const struct explain_query *query, struct scenario *out)
{
	struct learned_name assumed = { .trusted = true };

	for (size_t i = 0; i < out->names.count; i++) {
		const struct learned_name *learned = &out->names.items[i];

		if (strcmp(learned->name, out->name) == 0 &&
		    addr_family(&learned->addr) == out->family)
			must_push(&out->to, make_target(query, NULL, &learned->addr, out->port));
	}
	array_sort_unique(out->to.items, out->to.count, target_compare);
	if (out->to.count)
		return;
	memcpy(assumed.name, out->name, sizeof(assumed.name));
	must_push(&out->names, assumed);
	must_push(&out->to, { .port = out->port });
}

static int lookup_destination(const struct explain_query *query, struct scenario *scenario,
			      struct lookup *out, struct parse_error *error)
{
	if (!explain_is_dns_name(query->to))
		return lookup_name(query->store, query->to, out, error);
	out->text = query->to;
	if (!name_normalize(scenario->name, query->to))
		return parse_fail(error, -EINVAL, 0,
				  "\"%s\": expected one DNS name, of letters, digits, - and _",
				  query->to);
	return 0;
}

int scenario_resolve(const struct explain_query *query, size_t source, struct scenario *out,
		     struct parse_error *error)
{
	AUTO(lookup_clear) struct lookup sources = {};
	AUTO(lookup_clear) struct lookup destinations = {};
	struct named from, to;
	int err;

	*out = (struct scenario){};
	err = parse_port(query->port, out, error);
	if (err)
		return err;
	err = lookup_name(query->store, query->from, &sources, error);
	if (err)
		return err;
	err = lookup_destination(query, out, &destinations, error);
	if (err)
		return err;
	if (sources.service)
		return parse_fail(error, -EINVAL, 0,
				  "%s opens no connections: name one of its pods", sources.text);
	from = choose_one(query, &sources, source);
	to = choose_one(query, &destinations, 0);
	err = choose_family(query, &from, &to, &out->family, error);
	if (err)
		return err;

	if (!out->port)
		out->protocol = out->family == FAMILY_V4 ? IPPROTO_ICMP : IPPROTO_ICMPV6;
	out->from = make_target(query, from.pod, &from.addr[out->family], 0);
	out->source_count = sources.pods.count ?: 1;
	if (query->list_learned)
		query->list_learned(query->context, &out->from.end.addr, &out->names);
	if (out->name[0]) {
		add_named_addresses(query, out);
		return 0;
	}
	out->service = to.service;
	if (!to.service && !to.pod)
		find_service_at(query->store, &to.addr[out->family], out);
	if (out->service)
		return add_backends(query, out, error);
	for (size_t i = 0; i < (destinations.pods.count ?: 1); i++) {
		to = choose_one(query, &destinations, i);
		must_push(&out->to, make_target(query, to.pod, &to.addr[out->family], out->port));
	}
	return 0;
}
