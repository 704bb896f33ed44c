/* CiliumEgressGatewayPolicy. */
#include "lib/kube/objects/egress_policy.h"

#include "lib/kube/decode/cilium_selector.h"

static void push_terms(struct decoder *d, struct decode_list *list, struct selector selector)
{
	for (size_t i = 0; i < selector.count; i++) {
		decode_keep(d, selector.terms[i].key);
		decode_keep(d, selector.terms[i].values);
		decode_list_push(d, list, &selector.terms[i]);
	}
}

static struct selector both(struct decoder *d, struct selector a, struct selector b)
{
	struct decode_list list = decode_list_start(d, sizeof(struct selector_term));

	push_terms(d, &list, a);
	push_terms(d, &list, b);
	return decode_selector_end(d, &list);
}

static bool read_pods(struct decoder *d, const cJSON *value, void *item)
{
	const cJSON *namespaces = decode_mapping(d, value, "namespaceSelector");
	const cJSON *pods = decode_mapping(d, value, "podSelector");
	struct cilium_selector selector = decode_cilium_selector(d, pods);
	struct pod_selector *out = item;

	decode_is_mapping(d, value);
	decode_only(d, value, WORDS("podSelector", "namespaceSelector", "nodeSelector"));
	if (!pods && !namespaces)
		decode_fail(d, value, "needs a podSelector or a namespaceSelector");
	*out = selector.pods;
	out->namespaces = both(d, out->namespaces, decode_cilium_labels(d, namespaces, "k8s:"));
	return !selector.no_pod;
}

static bool read_nodes(struct decoder *d, const cJSON *value, void *item)
{
	const cJSON *nodes = decode_mapping(d, value, "nodeSelector");

	*(struct selector *)item = decode_cilium_labels(d, nodes, "node:");
	return nodes;
}

static bool read_gateway(struct decoder *d, const cJSON *value, void *item)
{
	struct kube_egress_gateway *gateway = item;
	bool has_addr = *decode_text(d, value, "egressIP");

	decode_is_mapping(d, value);
	decode_only(d, value, WORDS("nodeSelector", "egressIP", "interface"));
	decode_require(d, value, "nodeSelector");
	gateway->nodes = decode_cilium_labels(d, decode_mapping(d, value, "nodeSelector"), "node:");
	gateway->interface = decode_string(d, value, "interface");
	if (has_addr)
		decode_addr_item(d, decode_member(d, value, "egressIP"), &gateway->addr);
	if (has_addr && *gateway->interface)
		decode_fail(d, value, "has both egressIP and interface");
	return true;
}

/* A list that has any entries takes the place of the single gateway. */
static void read_gateways(struct decoder *d, const cJSON *spec, struct kube_egress_policy *policy)
{
	struct decode_list list = decode_list_start(d, sizeof(*policy->gateways));
	const cJSON *several = decode_array(d, spec, "egressGateways");
	int count = cJSON_GetArraySize(several);

	if (count > KUBE_EGRESS_GATEWAYS_MAX)
		decode_fail(d, several, "has more than %d entries", KUBE_EGRESS_GATEWAYS_MAX);
	else if (count)
		decode_list_add_each(d, &list, several, read_gateway);
	else if (decode_require(d, spec, "egressGateway"))
		decode_list_add(d, &list, decode_member(d, spec, "egressGateway"), read_gateway);
	if (d->faults)
		list.count = 0;
	policy->gateways = decode_list_end(d, &list, &policy->gateway_count);
}

void decode_egress_policy(struct decoder *d, struct kube_object *object)
{
	struct kube_egress_policy *policy = (struct kube_egress_policy *)object;
	const cJSON *spec = decode_mapping(d, d->root, "spec");
	bool traffic_is_known;

	decode_only(d, d->root, WORDS("apiVersion", "kind", "metadata", "spec", "status"));
	decode_require(d, d->root, "spec");
	decode_only(d, spec,
		    WORDS("selectors", "destinationCIDRs", "excludedCIDRs", "egressGateway",
			  "egressGateways"));
	decode_require(d, spec, "selectors");
	decode_require(d, spec, "destinationCIDRs");
	policy->pods = decode_items(d, spec, "selectors", sizeof(*policy->pods), read_pods,
				    &policy->pod_count);
	policy->nodes = decode_items(d, spec, "selectors", sizeof(*policy->nodes), read_nodes,
				     &policy->node_count);
	policy->destinations = decode_items(d, spec, "destinationCIDRs", sizeof(struct ip_prefix),
					    decode_prefix_item, &policy->destination_count);
	policy->excluded = decode_items(d, spec, "excludedCIDRs", sizeof(struct ip_prefix),
					decode_prefix_item, &policy->excluded_count);

	/* Refusing the object for its gateways would let the traffic out with a wrong address. */
	traffic_is_known = !d->faults;
	read_gateways(d, spec, policy);
	if (traffic_is_known && !d->from_file)
		d->faults = 0;
}
