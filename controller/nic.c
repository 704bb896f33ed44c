/* Reading and growing a NIC's list of ipconfigs. */
#include "controller/nic.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define CONFIGS "properties.ipConfigurations"
#define NAME_PREFIX "weft-"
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

static cJSON *configs_of(const cJSON *nic)
{
	const cJSON *configs = json_get(nic, CONFIGS);

	return cJSON_IsArray(configs) ? (cJSON *)configs : NULL;
}

static const cJSON *primary_config(const cJSON *nic)
{
	const cJSON *configs = configs_of(nic);
	const cJSON *config;

	cJSON_ArrayForEach(config, configs) {
		if (json_bool(config, "properties.primary", false))
			return config;
	}
	return configs ? configs->child : NULL;
}

bool nic_is_wanted(const cJSON *nic, const char *subnet_id, bool alone)
{
	const char *subnet = json_string(primary_config(nic), "properties.subnet.id", "");

	if (*subnet_id)
		return strcasecmp(subnet, subnet_id) == 0;
	return alone || json_bool(nic, "properties.primary", false);
}

unsigned int nic_secondaries(const cJSON *nic)
{
	const cJSON *configs = configs_of(nic);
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
	return cJSON_GetArraySize(configs_of(nic));
}

static bool has_name(const cJSON *configs, const char *name)
{
	const cJSON *config;

	cJSON_ArrayForEach(config, configs) {
		if (strcasecmp(json_string(config, "name", ""), name) == 0)
			return true;
	}
	return false;
}

/* Azure wants every ipconfig of a NIC in the same subnet and application security groups. */
static bool add_config(cJSON *nic, bool standalone, unsigned int *number)
{
	const cJSON *primary = primary_config(nic);
	cJSON *config = cJSON_CreateObject();
	cJSON *properties;
	char name[32];

	do {
		snprintf(name, sizeof(name), NAME_PREFIX "%u", ++*number);
	} while (has_name(configs_of(nic), name));

	return cJSON_AddItemToArray(configs_of(nic), config) &&
	       cJSON_AddStringToObject(config, "name", name) &&
	       (properties = cJSON_AddObjectToObject(config, "properties")) &&
	       cJSON_AddFalseToObject(properties, "primary") &&
	       cJSON_AddStringToObject(properties, "privateIPAddressVersion", "IPv4") &&
	       (!standalone ||
		cJSON_AddStringToObject(properties, "privateIPAllocationMethod", "Dynamic")) &&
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

int nic_grow(cJSON *nic, const struct nic_goal *goal, struct nic_change *out)
{
	unsigned int have = nic_secondaries(nic);
	unsigned int wanted = have < goal->need ? roundup(goal->need, goal->batch) - have : 0;
	unsigned int number = 0;

	*out = (struct nic_change){};
	if (!*json_string(primary_config(nic), "properties.subnet.id", ""))
		return -EINVAL;

	while (nic_size(nic) < NIC_ADDRESSES_MAX && out->added < MIN(wanted, goal->step_max)) {
		if (!add_config(nic, goal->standalone, &number))
			return -ENOMEM;
		out->added++;
	}
	out->at_limit = wanted && !out->added;
	return set_group(nic, goal->security_group_id, &out->regrouped);
}

unsigned int nic_take_back(cJSON *nic, unsigned int count)
{
	cJSON *configs = configs_of(nic);
	unsigned int taken = 0;

	for (int i = cJSON_GetArraySize(configs); taken < count && i-- > 1;) {
		const char *name = json_string(cJSON_GetArrayItem(configs, i), "name", "");

		if (strncmp(name, NAME_PREFIX, strlen(NAME_PREFIX)) == 0) {
			cJSON_DeleteItemFromArray(configs, i);
			taken++;
		}
	}
	return taken;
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
