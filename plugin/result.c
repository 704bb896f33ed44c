#include "plugin/result.h"

#include <string.h>

static bool is_list_of_objects(const cJSON *list)
{
	const cJSON *item;

	cJSON_ArrayForEach(item, list) {
		if (!cJSON_IsObject(item))
			return false;
	}
	return cJSON_IsArray(list);
}

static bool replace(cJSON *object, const char *key, cJSON *value)
{
	cJSON_DeleteItemFromObjectCaseSensitive(object, key);
	if (cJSON_AddItemToObject(object, key, value))
		return true;
	cJSON_Delete(value);
	return false;
}

int result_start(struct call *call)
{
	static const char *const lists[] = { "interfaces", "ips", "routes" };
	const cJSON *previous = json_get(call->config, "prevResult");
	const cJSON *dns = json_get(call->config, "dns");
	bool ok;

	if (previous && !cJSON_IsObject(previous))
		return call_fail(call, CNI_UNDECODABLE, "prevResult is %s, not an object",
				 json_type_name(previous));
	call->result = previous ? cJSON_Duplicate(previous, true) : cJSON_CreateObject();
	ok = replace(call->result, "cniVersion", cJSON_CreateString(cni_versions[call->version]));

	for (size_t i = 0; ok && i < ARRAY_SIZE(lists); i++) {
		const cJSON *list = json_get(call->result, lists[i]);

		if (!list)
			ok = replace(call->result, lists[i], cJSON_CreateArray());
		else if (!is_list_of_objects(list))
			return call_fail(call, CNI_UNDECODABLE,
					 "prevResult.%s is not a list of objects", lists[i]);
	}
	if (ok && cJSON_IsObject(dns) && dns->child)
		ok = replace(call->result, "dns", cJSON_Duplicate(dns, true));
	return ok ? 0 : call_fail_memory(call);
}

static cJSON *list_of(const struct call *call, const char *name)
{
	return cJSON_GetObjectItemCaseSensitive(call->result, name);
}

static cJSON *append(const struct call *call, const char *list)
{
	cJSON *item = cJSON_CreateObject();

	cJSON_AddItemToArray(list_of(call, list), item);
	return item;
}

static bool append_interface(const struct call *call, const struct link_info *link, uint32_t mtu,
			     const char *sandbox)
{
	cJSON *item = append(call, "interfaces");

	return cJSON_AddStringToObject(item, "name", link->name) &&
	       cJSON_AddStringToObject(item, "mac", mac_text(link->mac)) &&
	       (call->version < CNI_1_1_0 || cJSON_AddNumberToObject(item, "mtu", mtu)) &&
	       (!sandbox || cJSON_AddStringToObject(item, "sandbox", sandbox));
}

static bool append_family(const struct call *call, const struct ip_addr *addr, uint32_t metric,
			  int interface)
{
	const struct ip_prefix address = prefix_of_addr(addr);
	const struct ip_addr gateway = veth_gateway(addr_family(addr));
	cJSON *ip = append(call, "ips");
	cJSON *route = append(call, "routes");

	return cJSON_AddStringToObject(ip, "address", prefix_text(&address)) &&
	       cJSON_AddStringToObject(ip, "gateway", addr_text(&gateway)) &&
	       cJSON_AddNumberToObject(ip, "interface", interface) &&
	       cJSON_AddStringToObject(route, "dst", addr_is_v4(addr) ? "0.0.0.0/0" : "::/0") &&
	       cJSON_AddStringToObject(route, "gw", addr_text(&gateway)) &&
	       (call->version < CNI_1_1_0 || !metric ||
		cJSON_AddNumberToObject(route, "priority", metric));
}

/* Before 1.0.0 each address names its family. From then on none does. */
static bool shape_addresses(const struct call *call)
{
	cJSON *ip;

	cJSON_ArrayForEach(ip, list_of(call, "ips")) {
		const char *family = strchr(json_string(ip, "address", ""), ':') ? "6" : "4";

		if (call->version >= CNI_1_0_0)
			cJSON_DeleteItemFromObjectCaseSensitive(ip, "version");
		else if (!replace(ip, "version", cJSON_CreateString(family)))
			return false;
	}
	return true;
}

int result_append(struct call *call, const struct veth *veth, const struct pod_network *network)
{
	bool ok = append_interface(call, &veth->host_link, network->mtu, NULL) &&
		  append_interface(call, &veth->pod_link, network->mtu, call->netns_path);
	int interface = cJSON_GetArraySize(list_of(call, "interfaces")) - 1;

	for (enum family family = 0; ok && family < FAMILY_COUNT; family++) {
		if (!addr_is_unset(&network->addr[family]))
			ok = append_family(call, &network->addr[family], network->metric[family],
					   interface);
	}
	return ok && shape_addresses(call) ? 0 : call_fail_memory(call);
}
