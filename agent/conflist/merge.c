#include "agent/conflist/merge.h"

#include <string.h>

#include "lib/base/json.h"
#include "weft/cni.h"

/*
 * The newest that containerd 1.7 reads. With 1.1.0, later ones would call STATUS, and a restart of
 * the agent would turn its node NotReady.
 */
#define CONFLIST_VERSION "1.0.0"

static cJSON *set(cJSON *object, const char *key, cJSON *value)
{
	cJSON_DeleteItemFromObjectCaseSensitive(object, key);
	if (cJSON_AddItemToObject(object, key, value))
		return value;
	cJSON_Delete(value);
	return NULL;
}

/* The member, if it has the type of the fallback, or else the fallback in its place. */
static cJSON *ensure(cJSON *object, const char *key, cJSON *fallback)
{
	cJSON *member = cJSON_GetObjectItemCaseSensitive(object, key);

	if (!member || !fallback || member->type != fallback->type)
		return set(object, key, fallback);
	cJSON_Delete(fallback);
	return member;
}

static bool is_weft(const cJSON *plugin)
{
	return strcmp(json_string(plugin, "type", ""), CNI_PLUGIN_NAME) == 0;
}

/* Weft's entry, which is put first if it is missing: the chained plugins need its result. */
static cJSON *ensure_entry(cJSON *plugins)
{
	cJSON *plugin;

	cJSON_ArrayForEach(plugin, plugins) {
		if (is_weft(plugin))
			return plugin;
	}
	plugin = cJSON_CreateObject();
	if (cJSON_AddStringToObject(plugin, "type", CNI_PLUGIN_NAME) &&
	    cJSON_InsertItemInArray(plugins, 0, plugin))
		return plugin;
	cJSON_Delete(plugin);
	return NULL;
}

/*
 * Given a pod's limits, the bandwidth plugin fails the ADD, because it wants the veth's ingress
 * qdisc. Without the capability it does nothing, but its DEL still removes what it made earlier.
 */
static void disarm_bandwidth(const cJSON *plugins)
{
	const cJSON *plugin;

	cJSON_ArrayForEach(plugin, plugins) {
		if (strcmp(json_string(plugin, "type", ""), "bandwidth") == 0)
			cJSON_DeleteItemFromObjectCaseSensitive(
				cJSON_GetObjectItemCaseSensitive(plugin, "capabilities"),
				"bandwidth");
	}
}

cJSON *conflist_merge(const cJSON *current, const char *socket_path)
{
	AUTO(cJSON_Delete)
	cJSON *list =
		cJSON_IsObject(current) ? cJSON_Duplicate(current, true) : cJSON_CreateObject();
	cJSON *entry, *capabilities;

	if (!ensure(list, "cniVersion", cJSON_CreateString(CONFLIST_VERSION)) ||
	    !ensure(list, "name", cJSON_CreateString("weft")))
		return NULL;
	entry = ensure_entry(ensure(list, "plugins", cJSON_CreateArray()));
	capabilities = ensure(entry, "capabilities", cJSON_CreateObject());
	if (!set(entry, "socket", cJSON_CreateString(socket_path)) ||
	    !set(capabilities, "portMappings", cJSON_CreateTrue()))
		return NULL;
	disarm_bandwidth(cJSON_GetObjectItemCaseSensitive(list, "plugins"));
	return take(list);
}
