/* Services, EndpointSlices and ServiceCIDRs. */
#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "lib/kube/decode/decoder.h"
#include "lib/base/text.h"

#define AFFINITY_DEFAULT_S 10800
#define AFFINITY_MAX_S 86400

static bool read_service_port(struct decoder *d, const cJSON *value, void *item)
{
	struct kube_service_port *port = item;
	const cJSON *target = decode_member(d, value, "targetPort");

	if (!decode_is_mapping(d, value) || !decode_require(d, value, "port"))
		return false;
	port->name = decode_string(d, value, "name");
	port->protocol = decode_protocol(d, value);
	port->port = decode_int(d, value, "port", 1, UINT16_MAX);
	port->node_port = decode_int(d, value, "nodePort", 0, UINT16_MAX);
	port->target_name = decode_intern(d, json_string(target, "", ""));
	if (!cJSON_IsString(target))
		port->target_port = decode_int(d, value, "targetPort", 0, UINT16_MAX);
	if (!port->target_port && !*port->target_name)
		port->target_port = port->port;
	return true;
}

static void warn(struct decoder *d, const char *field, const char *text, const char *effect)
{
	if (!d->warning[0])
		snprintf(d->warning, sizeof(d->warning), "%s has \"%.60s\", %s", field, text,
			 effect);
}

/* As in kube-proxy, a bad address costs the Service only that address. */
static bool read_address(struct decoder *d, const cJSON *value, const char *field,
			 struct ip_addr *out)
{
	if (decode_unchecked_addr(d, value, out))
		return true;
	warn(d, field, decode_text_of(d, value), "which is not an IP address and is left out");
	return false;
}

static bool read_external_ip(struct decoder *d, const cJSON *value, void *item)
{
	return read_address(d, value, "externalIPs", item);
}

/*
 * Reads a CIDR whose address is IPv4-mapped, as Go does. The length counts IPv6 bits, so from 96 on
 * it is an IPv4 range. A shorter one masks away the mapping, and leaves an IPv6 range.
 */
static int parse_mapped_range(const char *text, struct ip_prefix *out)
{
	char head[PREFIX_TEXT_SIZE];
	size_t size = strcspn(text, "/");
	struct ip_addr addr;
	int64_t length;

	if (size >= sizeof(head) || !text[size])
		return -EINVAL;
	snprintf(head, sizeof(head), "%.*s", (int)size, text);
	if (!strchr(head, ':') || addr_parse(head, &addr) || !addr_is_v4(&addr) ||
	    text[size + 1] == '-' || text_parse_int(text + size + 1, 0, ADDR_BITS, &length))
		return -EINVAL;

	if (length >= ADDR_V4_OFFSET_BITS)
		length -= ADDR_V4_OFFSET_BITS;
	else
		addr.word[2] &= ~htonl(1);
	*out = prefix_make(&addr, (unsigned int)length);
	return 0;
}

static bool read_source_range(struct decoder *d, const cJSON *value, void *item)
{
	const char *field = "loadBalancerSourceRanges";
	const char *text = decode_text_of(d, value);
	char buffer[PREFIX_TEXT_SIZE];
	const char *tidy = decode_tidy_address(buffer, text);

	if (parse_mapped_range(tidy, item) == 0) {
		if (prefix_family(item) == FAMILY_V6)
			warn(d, field, text,
			     "which is shorter than /96 and so restricts only IPv6 clients");
		return true;
	}
	if (d->from_file)
		return decode_prefix_item(d, value, item);
	if (prefix_parse(tidy, item) == 0)
		return true;
	warn(d, field, text, "which is not a CIDR and admits no client");
	return false;
}

static void read_source_ranges(struct decoder *d, const cJSON *spec, struct kube_service *service)
{
	const cJSON *ranges = decode_array(d, spec, "loadBalancerSourceRanges");

	service->source_ranges =
		decode_items(d, spec, "loadBalancerSourceRanges", sizeof(struct ip_prefix),
			     read_source_range, &service->source_range_count);
	service->source_range_lost =
		service->source_range_count != (size_t)cJSON_GetArraySize(ranges);
}

static bool read_ingress(struct decoder *d, const cJSON *value, void *item)
{
	struct kube_ingress *ingress = item;

	if (!decode_is_mapping(d, value) || !*decode_text(d, value, "ip"))
		return false;
	ingress->proxy = decode_enum(d, value, "ipMode", WORDS("VIP", "Proxy"));
	return read_address(d, decode_member(d, value, "ip"), "status.loadBalancer.ingress",
			    &ingress->addr);
}

static void read_cluster_ip(struct decoder *d, const cJSON *value, struct kube_service *service)
{
	const char *text = decode_text_of(d, value);
	struct ip_addr addr;

	if (strcmp(text, "None") == 0)
		service->headless = true;
	else if (*text && decode_addr_item(d, value, &addr) &&
		 addr_is_unset(&service->cluster_ip[addr_family(&addr)]))
		service->cluster_ip[addr_family(&addr)] = addr;
}

static uint32_t read_affinity(struct decoder *d, const cJSON *spec)
{
	const cJSON *config = decode_mapping(d, spec, "sessionAffinityConfig");

	if (!decode_enum(d, spec, "sessionAffinity", WORDS("None", "ClientIP")))
		return 0;
	config = decode_mapping(d, config, "clientIP");
	return decode_int(d, config, "timeoutSeconds", 1, AFFINITY_MAX_S) ?: AFFINITY_DEFAULT_S;
}

/* As in kube-proxy: the older annotation wins, and any mode but "disabled" counts. */
static bool wants_topology(const struct labels *annotations)
{
	const char *mode = labels_get(annotations, "service.kubernetes.io/topology-aware-hints");

	if (!mode)
		mode = labels_get(annotations, "service.kubernetes.io/topology-mode");
	return mode && *mode && strcasecmp(mode, "disabled") != 0;
}

void decode_service(struct decoder *d, struct kube_object *object)
{
	const cJSON *spec = decode_mapping(d, d->root, "spec");
	const cJSON *status = decode_mapping(d, d->root, "status");
	const cJSON *ips = decode_array(d, spec, "clusterIPs");
	struct kube_service *service = (struct kube_service *)object;
	const char *const *policies = WORDS("Cluster", "Local");
	const cJSON *ip;

	service->type = decode_enum(d, spec, "type",
				    WORDS("ClusterIP", "NodePort", "LoadBalancer", "ExternalName"));
	read_cluster_ip(d, decode_member(d, spec, "clusterIP"), service);
	cJSON_ArrayForEach(ip, ips)
		read_cluster_ip(d, ip, service);

	service->ports = decode_items(d, spec, "ports", sizeof(*service->ports), read_service_port,
				      &service->port_count);
	service->external_ips = decode_items(d, spec, "externalIPs", sizeof(struct ip_addr),
					     read_external_ip, &service->external_ip_count);
	service->ingress =
		decode_items(d, decode_mapping(d, status, "loadBalancer"), "ingress",
			     sizeof(*service->ingress), read_ingress, &service->ingress_count);
	read_source_ranges(d, spec, service);
	service->warning = d->warning[0] ? decode_intern(d, d->warning) : NULL;

	service->selector = decode_labels(d, spec, "selector");
	service->traffic_distribution = decode_string(d, spec, "trafficDistribution");
	service->affinity_timeout_s = read_affinity(d, spec);
	service->health_check_node_port = decode_int(d, spec, "healthCheckNodePort", 0, UINT16_MAX);
	service->external_local = decode_enum(d, spec, "externalTrafficPolicy", policies);
	service->internal_local = decode_enum(d, spec, "internalTrafficPolicy", policies);
	service->other_proxy =
		labels_get(&object->labels, "service.kubernetes.io/service-proxy-name");
	service->topology_auto = wants_topology(&object->annotations);
}

static bool read_slice_port(struct decoder *d, const cJSON *value, void *item)
{
	struct kube_slice_port *port = item;
	int number;

	if (!decode_is_mapping(d, value))
		return false;
	/* The API server does not check this number's range. */
	number = d->from_file ? decode_int(d, value, "port", 0, UINT16_MAX)
			      : decode_int(d, value, "port", INT32_MIN, INT32_MAX);
	port->name = decode_string(d, value, "name");
	port->protocol = decode_protocol(d, value);
	port->port = number;
	return number > 0 && number <= UINT16_MAX;
}

static bool read_hint(struct decoder *d, const cJSON *value, void *item)
{
	return decode_is_mapping(d, value) &&
	       decode_string_item(d, decode_member(d, value, "name"), item);
}

static void read_hints(struct decoder *d, const cJSON *hints, struct kube_endpoint *endpoint)
{
	struct decode_list list = decode_list_start(d, sizeof(*endpoint->hints));
	size_t zones, count;

	decode_list_add_each(d, &list, decode_array(d, hints, "forZones"), read_hint);
	zones = list.count;
	decode_list_add_each(d, &list, decode_array(d, hints, "forNodes"), read_hint);
	endpoint->hints = decode_list_end(d, &list, &count);
	if (count && count <= UINT16_MAX) {
		endpoint->zone_hint_count = zones;
		endpoint->node_hint_count = count - zones;
	}
}

static bool read_endpoint(struct decoder *d, const cJSON *value, void *item)
{
	const cJSON *addresses = decode_array(d, value, "addresses");
	const cJSON *conditions = decode_mapping(d, value, "conditions");
	struct kube_endpoint *endpoint = item;

	if (!decode_is_mapping(d, value) || !decode_require(d, value, "addresses") || !addresses ||
	    !addresses->child || !decode_addr_item(d, addresses->child, &endpoint->addr))
		return false;
	if (addr_is_v4(&endpoint->addr) !=
	    (strcmp(decode_text(d, d->root, "addressType"), "IPv4") == 0)) {
		if (d->from_file)
			decode_fail(d, addresses->child, "does not match the slice's addressType");
		return false;
	}
	endpoint->node = decode_string(d, value, "nodeName");
	read_hints(d, decode_mapping(d, value, "hints"), endpoint);
	endpoint->ready = decode_bool(d, conditions, "ready", true);
	endpoint->serving = decode_bool(d, conditions, "serving", true);
	endpoint->terminating = decode_bool(d, conditions, "terminating", false);
	return true;
}

void decode_slice(struct decoder *d, struct kube_object *object)
{
	struct kube_slice *slice = (struct kube_slice *)object;
	int type = decode_enum(d, d->root, "addressType", WORDS("IPv4", "IPv6", "FQDN"));

	decode_require(d, d->root, "addressType");
	slice->service =
		decode_intern(d, labels_get(&object->labels, "kubernetes.io/service-name") ?: "");
	slice->ports = decode_items(d, d->root, "ports", sizeof(*slice->ports), read_slice_port,
				    &slice->port_count);
	if (type >= FAMILY_COUNT)
		return;
	slice->family = type;
	slice->endpoints = decode_items(d, d->root, "endpoints", sizeof(*slice->endpoints),
					read_endpoint, &slice->endpoint_count);
}

void decode_service_cidr(struct decoder *d, struct kube_object *object)
{
	struct kube_service_cidr *range = (struct kube_service_cidr *)object;

	range->cidrs = decode_items(d, decode_mapping(d, d->root, "spec"), "cidrs",
				    sizeof(*range->cidrs), decode_prefix_item, &range->cidr_count);
}
