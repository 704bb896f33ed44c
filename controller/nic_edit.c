/* Only ipconfigs that weft-azure added are ever removed. */
#include "controller/nic_edit.h"

#include <errno.h>
#include <string.h>

#define ADDRESS "properties.privateIPAddress"

/* The IPv4 address of one of the NIC's ipconfigs, or "". */
static const char *address_of(const cJSON *config, const cJSON *live)
{
	const cJSON *found = nic_find_named(nic_configs(live), json_string(config, "name", ""));
	const char *text = json_string(found, ADDRESS, "");
	struct ip_addr addr;

	return !addr_parse(text, &addr) && !strchr(text, ':') ? text : "";
}

bool nic_has_addresses(const cJSON *live)
{
	return *address_of(nic_primary_config(live), live);
}

static bool is_ours(const cJSON *nic, const cJSON *config)
{
	const char *name = json_string(config, "name", "");

	return config != nic_primary_config(nic) &&
	       strncmp(name, NIC_CONFIG_PREFIX, strlen(NIC_CONFIG_PREFIX)) == 0;
}

bool nic_is_assigned(const cJSON *nic, const cJSON *live)
{
	const cJSON *configs = nic_configs(nic), *config;

	cJSON_ArrayForEach(config, configs) {
		if (is_ours(nic, config) && !*address_of(config, live))
			return false;
	}
	return true;
}

bool nic_explains_pods(const cJSON *live, const struct nic_usage *usage)
{
	const cJSON *configs = nic_configs(live), *config;
	struct addr_list known = usage->missing;
	char addr[ADDR_TEXT_SIZE];

	cJSON_ArrayForEach(config, configs)
		addr_list_add(&known, json_string(config, ADDRESS, ""));
	for (const char *cursor = usage->published.text; addr_list_next(&cursor, addr);) {
		if (!addr_list_has(known.text, addr))
			return false;
	}
	return true;
}

/* Removes the ipconfigs that have these addresses, or with NULL those that have none. */
static unsigned int remove_configs(cJSON *nic, const cJSON *live, const char *addrs)
{
	cJSON *configs = nic_configs(nic);
	unsigned int removed = 0;

	for (cJSON *config = configs ? configs->child : NULL, *next; config; config = next) {
		const char *addr = address_of(config, live);

		next = config->next;
		if (is_ours(nic, config) && (addrs ? addr_list_has(addrs, addr) : !*addr)) {
			cJSON_Delete(cJSON_DetachItemViaPointer(configs, config));
			removed++;
		}
	}
	return removed;
}

unsigned int nic_drop_unassigned(cJSON *nic, const cJSON *live)
{
	return remove_configs(nic, live, NULL);
}

/* What was requested before comes first, so that the choice stands until the agent has answered. */
static void choose_surplus(const cJSON *nic, const cJSON *live, const struct nic_usage *usage,
			   unsigned int count, struct addr_list *out)
{
	const cJSON *configs = nic_configs(nic);

	for (int round = 0; round < 2; round++) {
		for (int i = cJSON_GetArraySize(configs); count && i--;) {
			const cJSON *config = cJSON_GetArrayItem(configs, i);
			const char *addr = address_of(config, live);

			if (is_ours(nic, config) && !addr_list_has(usage->published.text, addr) &&
			    (round || addr_list_has(usage->requested.text, addr)))
				count -= addr_list_add(out, addr);
		}
	}
}

static int reclaim(cJSON *nic, const char *missing, struct nic_findings *out)
{
	char addr[ADDR_TEXT_SIZE];
	unsigned int number = 0;

	while (nic_size(nic) < NIC_ADDRESSES_MAX && addr_list_next(&missing, addr)) {
		if (!addr_list_has(out->held.text, addr) && addr_list_add(&out->reclaimed, addr) &&
		    !nic_add_config(nic, true, addr, &number))
			return -ENOMEM;
	}
	return 0;
}

int nic_edit(cJSON *nic, const cJSON *live, const struct nic_goal *goal,
	     const struct nic_usage *usage, struct nic_findings *out)
{
	unsigned int have = nic_secondaries(nic), target = nic_target(goal->need, goal->batch);
	const cJSON *configs = nic_configs(nic), *config;
	struct addr_list agreed = {};
	char addr[ADDR_TEXT_SIZE];
	int err;

	*out = (struct nic_findings){};
	cJSON_ArrayForEach(config, configs)
		addr_list_add(&out->held, address_of(config, live));
	if (usage->may_release && have > target)
		choose_surplus(nic, live, usage, have - target, &out->surplus);

	/* A scale set's ipconfigs have no field for an address: Azure always chooses. */
	err = goal->standalone ? reclaim(nic, usage->missing.text, out) : 0;
	for (const char *cursor = out->surplus.text; addr_list_next(&cursor, addr);) {
		if (addr_list_has(usage->agreed.text, addr))
			addr_list_add(&agreed, addr);
	}
	if (!*out->reclaimed.text)
		out->removed = remove_configs(nic, live, agreed.text);

	for (const char *cursor = usage->unsure.text; addr_list_next(&cursor, addr);) {
		if (addr_list_has(out->held.text, addr))
			addr_list_add(&out->surplus, addr);
	}
	for (const char *cursor = out->surplus.text; addr_list_next(&cursor, addr);)
		out->set_aside++;
	return err;
}
