#include "lib/azure/pod_network.h"

#include <errno.h>
#include <string.h>

#include "lib/base/text.h"

#define IPV4_SUBNET_LONGEST 29
#define IPV6_SUBNET_LENGTH 64

static const char *const fields[] = {
	"name", "nodeSelector", "subnet", "subnetIPv6", "subnetID", "securityGroupID",
};

static int check_field(const cJSON *field, struct parse_error *error)
{
	bool is_selector = strcmp(field->string, "nodeSelector") == 0;
	struct nearest nearest = { .word = field->string };

	for (size_t i = 0; i < ARRAY_SIZE(fields); i++) {
		if (strcmp(field->string, fields[i]) != 0) {
			nearest_offer(&nearest, fields[i]);
			continue;
		}
		if (cJSON_IsNull(field) ||
		    (is_selector ? cJSON_IsObject(field) : cJSON_IsString(field)))
			return 0;
		return parse_fail(error, -EINVAL, 0, "%s is %s, not %s", field->string,
				  json_type_name(field),
				  is_selector ? "a map of labels" : "a string");
	}
	if (nearest.best)
		return parse_fail(error, -EINVAL, 0, "unknown field \"%.40s\": did you mean %s?",
				  field->string, nearest.best);
	return parse_fail(error, -EINVAL, 0, "unknown field \"%.40s\"", field->string);
}

static int parse_subnets(struct pod_network *network, const cJSON *json, struct parse_error *error)
{
	const char *v4 = json_string(json, "subnet", ""), *v6 = json_string(json, "subnetIPv6", "");
	struct ip_prefix *subnet = &network->subnet[FAMILY_V4];

	if (prefix_parse(v4, subnet) || prefix_family(subnet) != FAMILY_V4 ||
	    prefix_length(subnet) > IPV4_SUBNET_LONGEST || !prefix_length(subnet))
		return parse_fail(error, -EINVAL, 0,
				  "subnet is \"%.60s\", not an IPv4 subnet such as 10.1.0.0/22",
				  v4);

	subnet = &network->subnet[FAMILY_V6];
	if (v6[0] && (prefix_parse(v6, subnet) || prefix_family(subnet) != FAMILY_V6 ||
		      prefix_length(subnet) != IPV6_SUBNET_LENGTH))
		return parse_fail(error, -EINVAL, 0, "subnetIPv6 is \"%.60s\", not an IPv6 /64",
				  v6);
	return 0;
}

static int parse_network(struct pod_network *network, const cJSON *json, struct parse_error *error)
{
	const cJSON *item;

	if (!cJSON_IsObject(json))
		return parse_fail(error, -EINVAL, 0, "it is %s, not a map", json_type_name(json));
	cJSON_ArrayForEach(item, json) {
		if (check_field(item, error))
			return -EINVAL;
	}

	network->name = json_string(json, "name", "");
	network->node_selector = json_get(json, "nodeSelector");
	network->subnet_id = json_string(json, "subnetID", "");
	network->security_group_id = json_string(json, "securityGroupID", "");
	if (!network->name[0])
		return parse_fail(error, -EINVAL, 0, "it has no name");
	cJSON_ArrayForEach(item, network->node_selector) {
		if (!cJSON_IsString(item))
			return parse_fail(error, -EINVAL, 0,
					  "the label %.80s in nodeSelector is %s, not a string",
					  item->string, json_type_name(item));
	}
	return parse_subnets(network, json, error);
}

static int check_against(const struct pod_network *network, const struct pod_networks *earlier,
			 struct parse_error *error)
{
	const struct ip_prefix *subnet = &network->subnet[FAMILY_V4];

	for (const struct pod_network *other = earlier->items;
	     other < earlier->items + earlier->count; other++) {
		if (strcmp(other->name, network->name) == 0)
			return parse_fail(error, -EINVAL, 0, "the name %.60s is used twice",
					  network->name);
		if (prefix_overlaps(subnet, &other->subnet[FAMILY_V4]) &&
		    !prefix_equal(subnet, &other->subnet[FAMILY_V4]))
			return parse_fail(error, -EINVAL, 0, "%s overlaps the subnet of %.60s",
					  prefix_text(subnet), other->name);
	}
	return 0;
}

int pod_networks_parse(struct pod_networks *out, const cJSON *list, struct parse_error *error)
{
	struct pod_networks networks = {};
	struct parse_error cause;
	const cJSON *item;

	if (list && !cJSON_IsNull(list) && !cJSON_IsArray(list))
		return parse_fail(error, -EINVAL, 0, "expected a list, not %s",
				  json_type_name(list));
	cJSON_ArrayForEach(item, list) {
		struct pod_network network = { .name = "" };

		if (networks.count == POD_NETWORKS_MAX)
			return parse_fail(error, -EINVAL, 0, "at most %d networks can be listed",
					  POD_NETWORKS_MAX);
		if (parse_network(&network, item, &cause) ||
		    check_against(&network, &networks, &cause))
			return parse_fail(error, -EINVAL, 0, "entry %zu: %.200s",
					  networks.count + 1, cause.message);
		networks.items[networks.count++] = network;
	}
	*out = networks;
	return 0;
}

const struct pod_network *
pod_networks_match(const struct pod_networks *networks,
		   const char *(*label)(const void *node, const char *key), const void *node)
{
	for (size_t i = 0; i < networks->count; i++) {
		const cJSON *wanted;

		cJSON_ArrayForEach(wanted, networks->items[i].node_selector) {
			const char *value = label(node, wanted->string);

			if (!value || strcmp(value, wanted->valuestring) != 0)
				break;
		}
		if (!wanted)
			return &networks->items[i];
	}
	return NULL;
}
