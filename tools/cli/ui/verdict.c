#include "tools/cli/ui/verdict.h"

#include <netinet/in.h>
#include <string.h>

#include "lib/base/addr.h"
#include "lib/flow/aggregate/workload_selector.h"
#include "tools/cli/cluster/cluster.h"
#include "tools/cli/suggest/inventory.h"

static bool is_pod(const struct flow_name *name)
{
	return flow_name_kind(name) == NAME_POD && *name->namespace;
}

static const struct ip_addr *address_of(const struct flow *flow, enum flow_slot end)
{
	return end == FLOW_SOURCE ? &flow->tuple.saddr : &flow->tuple.daddr;
}

/* The caller frees it. */
static char *name_for_explain(const struct flow *flow, enum flow_slot end, bool by_workload)
{
	const struct flow_name *name = flow->names[end];

	if (!is_pod(name))
		return strdup(addr_text(address_of(flow, end)));
	return text_printf("%s/%s", name->namespace,
			   by_workload && *name->workload ? name->workload : name->name);
}

static int ask(struct cli *cli, const struct flow *flow, bool by_workload, cJSON **reply)
{
	AUTO(free) char *from = name_for_explain(flow, FLOW_SOURCE, by_workload);
	AUTO(free) char *to = name_for_explain(flow, FLOW_DESTINATION, by_workload);
	AUTO(free) char *from_encoded = from ? text_url_encode(from) : NULL;
	AUTO(free) char *to_encoded = to ? text_url_encode(to) : NULL;
	AUTO(free) char *path = NULL;
	char port[32] = "icmp";

	if (flow_has_ports(flow))
		snprintf(port, sizeof(port), "%u/%s", ntohs(flow->tuple.dport),
			 proto_text(flow->proto));
	else if (flow->proto != IPPROTO_ICMP && flow->proto != IPPROTO_ICMPV6)
		return fail(-EINVAL, "explain does not know protocol %u", flow->proto);
	if (from_encoded && to_encoded)
		path = text_printf("/v1/explain?from=%s&to=%s&port=%s%s", from_encoded, to_encoded,
				   port, addr_is_v4(&flow->tuple.saddr) ? "" : "&ipv6=true");
	if (!path)
		return fail(-ENOMEM, "out of memory");
	return cli->cluster ? cluster_get_near(cli, from, path, reply) : cli_get(cli, path, reply);
}

static int compare_strings(const void *left, const void *right)
{
	return strcmp(*(const char *const *)left, *(const char *const *)right);
}

/* Where the user may not read the workloads, the pods that had traffic stand in for them. */
static void read_workloads(struct inventory *inventory, const struct cli *cli,
			   const struct flow *flow, const struct totals_list *totals)
{
	const char *namespaces[2];
	size_t count = 0;

	for (enum flow_slot end = FLOW_SOURCE; end <= FLOW_DESTINATION; end++)
		if (is_pod(flow->names[end]))
			namespaces[count++] = flow->names[end]->namespace;
	count = array_sort_unique_items(namespaces, count, sizeof(*namespaces), compare_strings);
	if (cli->cluster)
		inventory_read_namespaces(inventory, cli, namespaces, count);
	for (size_t i = 0; i < 2 * totals->count; i++) {
		struct flow_name *name = totals->items[i / 2].flow.names[i % 2];

		if (is_pod(name) && !inventory_has_listed(inventory, name->namespace))
			workloads_add_pod(&inventory->workloads, name);
	}
}

static void describe_end(cJSON *json, struct inventory *inventory, const struct flow *flow,
			 enum flow_slot end)
{
	struct flow_name *name = flow->names[end];
	const struct workload *workload, *rival = NULL;
	cJSON *selector;

	cJSON_AddStringToObject(json, "address", addr_text(address_of(flow, end)));
	if (!is_pod(name) || !(workload = workloads_add_pod(&inventory->workloads, name)))
		return;
	cJSON_AddStringToObject(json, "namespace", name->namespace);
	cJSON_AddStringToObject(json, "name", workload->name);
	cJSON_AddBoolToObject(json, "guessed", !inventory_covers(inventory, workload));
	if (workload_selector(&inventory->workloads, workload, &selector, &rival) == 0)
		cJSON_AddItemToObject(json, "selector", selector);
	else if (rival)
		cJSON_AddStringToObject(json, "rival", rival->name);
}

cJSON *verdict_to_json(struct cli *cli, const struct flow *flow, const struct totals_list *totals)
{
	struct observations unused = {};
	struct inventory inventory = { .observations = &unused };
	cJSON *json = cJSON_CreateObject(), *reply = NULL;

	/* The pods that were denied may since have been replaced. */
	if (ask(cli, flow, false, &reply) && ask(cli, flow, true, &reply)) {
		cJSON_AddStringToObject(json, "error", log_last_error());
		return json;
	}
	if (!cJSON_AddItemToObject(json, "explain", reply))
		cJSON_Delete(reply);
	read_workloads(&inventory, cli, flow, totals);
	describe_end(cJSON_AddObjectToObject(json, "source"), &inventory, flow, FLOW_SOURCE);
	describe_end(cJSON_AddObjectToObject(json, "destination"), &inventory, flow,
		     FLOW_DESTINATION);
	inventory_destroy(&inventory);
	observations_destroy(&unused);
	return json;
}
