/* GET /v1/nodes: each Node by name, with its addresses and blocks. */
#include <string.h>

#include "agent/core/agent.h"
#include "agent/core/api.h"
#include "agent/fabric/routes.h"
#include "lib/base/json.h"

struct row {
	const struct kube_node *node;
	cJSON *blocks;
};

struct rows {
	struct row *items;
	size_t count;
};

static int compare_rows(const void *left, const void *right)
{
	const struct row *a = left, *b = right;

	return strcmp(a->node->meta.name, b->node->meta.name);
}

static void add_block(const struct kube_node *node, const struct ip_prefix *block, void *context)
{
	const struct rows *rows = context;
	const struct row *row = bsearch(&(struct row){ .node = node }, rows->items, rows->count,
					sizeof(*row), compare_rows);

	if (row && row->blocks)
		cJSON_AddItemToArray(row->blocks, cJSON_CreateString(prefix_text(block)));
}

static void add_node(const struct agent *agent, struct row *row, cJSON *list)
{
	const struct kube_node *node = row->node;
	const char *fault = routes_fault(agent->routes, node->meta.name);
	cJSON *item = cJSON_CreateObject();
	cJSON *addresses;

	cJSON_AddItemToArray(list, item);
	cJSON_AddStringToObject(item, "name", node->meta.name);
	cJSON_AddBoolToObject(item, "local", strcmp(node->meta.name, agent->node_name) == 0);
	cJSON_AddStringToObject(item, "zone", node->zone);

	addresses = cJSON_AddArrayToObject(item, "addresses");
	for (size_t i = 0; addresses && i < node->address_count; i++)
		if (node->addresses[i].internal)
			cJSON_AddItemToArray(
				addresses, cJSON_CreateString(addr_text(&node->addresses[i].addr)));

	row->blocks = cJSON_AddArrayToObject(item, "blocks");
	if (fault)
		cJSON_AddStringToObject(item, "problem", fault);
}

void nodes_list(struct api_request *request, void *context)
{
	const struct agent *agent = context;
	const struct kube_object *object = store_first(agent->store, KUBE_NODE);
	AUTO(free)
	struct row *items = calloc(store_count(agent->store, KUBE_NODE) + 1, sizeof(*items));
	AUTO(cJSON_Delete) cJSON *reply = cJSON_CreateObject();
	cJSON *list = cJSON_AddArrayToObject(reply, "nodes");
	struct rows rows = { .items = items };

	if (!items || !list) {
		api_reply(request, API_INTERNAL, NULL);
		return;
	}

	for (; object; object = store_next(object))
		items[rows.count++].node = kube_as_node(object);
	qsort(items, rows.count, sizeof(*items), compare_rows);
	for (size_t i = 0; i < rows.count; i++)
		add_node(agent, &items[i], list);
	node_blocks_each(agent->store, add_block, &rows);
	api_reply(request, API_OK, take(reply));
}
