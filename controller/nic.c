/* Reading and growing a NIC's list of ipconfigs. */
#include "controller/nic.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define CONFIGS "properties.ipConfigurations"
#define PROVIDERS "/subscriptions/?*/resourceGroups/?*/providers/"
#define ID_MAX 1024

enum resource_type resource_type_of(const char *id)
{
	static const char *const patterns[] = {
		[RESOURCE_INSTANCE] =
			PROVIDERS "Microsoft.Compute/virtualMachineScaleSets/?*/virtualMachines/?*",
		[RESOURCE_VM] = PROVIDERS "Microsoft.Compute/virtualMachines/?*",
		[RESOURCE_NIC] = PROVIDERS "Microsoft.Network/networkInterfaces/?*",
	};

	if (strlen(id) > ID_MAX || strpbrk(id, "?#%\\ \t\r\n") || strstr(id, "/."))
		return RESOURCE_OTHER;
	for (enum resource_type type = RESOURCE_INSTANCE; type <= RESOURCE_NIC; type++) {
		if (fnmatch(patterns[type], id, FNM_PATHNAME | FNM_CASEFOLD) == 0)
			return type;
	}
	return RESOURCE_OTHER;
}

cJSON *nic_configs(const cJSON *nic)
{
	const cJSON *configs = json_get(nic, CONFIGS);

	return cJSON_IsArray(configs) ? (cJSON *)configs : NULL;
}

const cJSON *nic_primary_config(const cJSON *nic)
{
	const cJSON *configs = nic_configs(nic);
	const cJSON *config;

	cJSON_ArrayForEach(config, configs) {
		if (json_bool(config, "properties.primary", false))
			return config;
	}
	return configs ? configs->child : NULL;
}

bool nic_is_wanted(const cJSON *nic, const char *subnet_id, bool alone)
{
	const char *subnet = json_string(nic_primary_config(nic), "properties.subnet.id", "");

	if (*subnet_id)
		return strcasecmp(subnet, subnet_id) == 0;
	return alone || json_bool(nic, "properties.primary", false);
}

unsigned int nic_secondaries(const cJSON *nic)
{
	const cJSON *configs = nic_configs(nic);
	unsigned int count = 0;
	const cJSON *config;

	cJSON_ArrayForEach(config, configs) {
		const char *version =
			json_string(config, "properties.privateIPAddressVersion", "IPv4");

		count += strcasecmp(version, "IPv4") == 0;
	}
	return count ? count - 1 : 0;
}

unsigned int nic_size(const cJSON *nic)
{
	return cJSON_GetArraySize(nic_configs(nic));
}

const cJSON *nic_find_named(const cJSON *list, const char *name)
{
	const cJSON *item;

	cJSON_ArrayForEach(item, list) {
		if (strcasecmp(json_string(item, "name", ""), name) == 0)
			return item;
	}
	return NULL;
}

/* Azure wants every ipconfig of a NIC in the same subnet and application security groups. */
bool nic_add_config(cJSON *nic, bool standalone, const char *addr, unsigned int *number)
{
	const cJSON *primary = nic_primary_config(nic);
	cJSON *config = cJSON_CreateObject();
	cJSON *properties;
	char name[32];

	do {
		snprintf(name, sizeof(name), NIC_CONFIG_PREFIX "%u", ++*number);
	} while (nic_find_named(nic_configs(nic), name));

	return cJSON_AddItemToArray(nic_configs(nic), config) &&
	       cJSON_AddStringToObject(config, "name", name) &&
	       (properties = cJSON_AddObjectToObject(config, "properties")) &&
	       cJSON_AddFalseToObject(properties, "primary") &&
	       cJSON_AddStringToObject(properties, "privateIPAddressVersion", "IPv4") &&
	       (!standalone || cJSON_AddStringToObject(properties, "privateIPAllocationMethod",
						       addr ? "Static" : "Dynamic")) &&
	       (!addr || cJSON_AddStringToObject(properties, "privateIPAddress", addr)) &&
	       json_copy_member(properties, primary, "properties.subnet") &&
	       json_copy_member(properties, primary, "properties.applicationSecurityGroups");
}

static int set_group(cJSON *nic, const char *id, bool *changed)
{
	cJSON *properties = (cJSON *)json_get(nic, "properties");
	cJSON *group;

	if (!*id || strcasecmp(json_string(properties, "networkSecurityGroup.id", ""), id) == 0)
		return 0;
	*changed = true;
	cJSON_DeleteItemFromObjectCaseSensitive(properties, "networkSecurityGroup");
	group = cJSON_AddObjectToObject(properties, "networkSecurityGroup");
	return cJSON_AddStringToObject(group, "id", id) ? 0 : -ENOMEM;
}

unsigned int nic_target(unsigned int need, unsigned int batch)
{
	return roundup(need, batch);
}

int nic_grow(cJSON *nic, const struct nic_goal *goal, struct nic_change *out)
{
	unsigned int have = nic_secondaries(nic);
	unsigned int wanted = have < goal->need ? nic_target(goal->need, goal->batch) - have : 0;
	unsigned int number = 0;

	*out = (struct nic_change){};
	if (!*json_string(nic_primary_config(nic), "properties.subnet.id", ""))
		return -EINVAL;

	while (nic_size(nic) < NIC_ADDRESSES_MAX && out->added < MIN(wanted, goal->step_max)) {
		if (!nic_add_config(nic, goal->standalone, NULL, &number))
			return -ENOMEM;
		out->added++;
	}
	out->at_limit = wanted && !out->added;
	return set_group(nic, goal->security_group_id, &out->regrouped);
}

/*
 * Only these fields are sent, as by Azure's cloud controller. The rest has the image reference, and
 * writing that back needs rights to an image gallery that the cluster's identity lacks.
 */
cJSON *instance_update(const cJSON *instance)
{
	AUTO(cJSON_Delete) cJSON *update = cJSON_CreateObject();
	cJSON *properties = cJSON_AddObjectToObject(update, "properties");

	if (json_copy_member(update, instance, "location") &&
	    json_copy_member(properties, instance, "properties.hardwareProfile") &&
	    json_copy_member(properties, instance, "properties.networkProfileConfiguration"))
		return take(update);
	return NULL;
}
