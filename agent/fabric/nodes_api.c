#include "agent/fabric/nodes_api.h"

#include <string.h>

#include "agent/core/api.h"
#include "agent/ipam/node_blocks.h"
#include "lib/base/addr.h"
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

static void add_node(struct row *row, const char *node_name, const char *fault, cJSON *list)
{
	const struct kube_node *node = row->node;
	cJSON *item = cJSON_CreateObject();
	cJSON *addresses;

	cJSON_AddItemToArray(list, item);
	cJSON_AddStringToObject(item, "name", node->meta.name);
	cJSON_AddBoolToObject(item, "local", strcmp(node->meta.name, node_name) == 0);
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

void nodes_reply(struct api_request *request, const struct store *store, const char *node_name,
		 const struct hash_index *faults)
{
	const struct kube_object *object = store_first(store, KUBE_NODE);
	AUTO(free)
	struct row *items = calloc(store_count(store, KUBE_NODE) + 1, sizeof(*items));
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
	for (size_t i = 0; i < rows.count; i++) {
		const struct node_fault *fault = hash_find_string(faults, items[i].node->meta.name);

		add_node(&items[i], node_name, fault ? fault->why : NULL, list);
	}
	node_blocks_each(store, add_block, &rows);
	api_reply(request, API_OK, take(reply));
}
