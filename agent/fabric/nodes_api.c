/* The reply is sent in pages, since formatting thousands of Nodes at once would stall the loop. */
#include "agent/fabric/nodes_api.h"

#include <string.h>

#include "agent/core/api.h"
#include "agent/ipam/node_blocks.h"
#include "lib/base/addr.h"
#include "lib/base/array.h"
#include "lib/base/json.h"

#define PAGE_ROWS 250

struct row {
	const struct kube_node *node; /* a reference */
	ARRAY(, struct ip_prefix) blocks;
};

struct listing {
	struct api_request *request;
	const char *node_name;
	const struct hash_index *faults;
	bool out_of_memory;
	size_t sent;
	size_t count;
	struct row rows[];
};

static void listing_free(void *context)
{
	struct listing *listing = context;

	for (size_t i = 0; i < listing->count; i++) {
		kube_object_unref(&listing->rows[i].node->meta);
		free(listing->rows[i].blocks.items);
	}
	free(listing);
}

static int compare_rows(const void *left, const void *right)
{
	const struct row *a = left, *b = right;

	return strcmp(a->node->meta.name, b->node->meta.name);
}

static void add_block(const struct kube_node *node, const struct ip_prefix *block, void *context)
{
	struct listing *listing = context;
	struct row *row = bsearch(&(struct row){ .node = node }, listing->rows, listing->count,
				  sizeof(*row), compare_rows);

	if (!array_push(row->blocks.items, row->blocks.count, *block))
		listing->out_of_memory = true;
}

static char *format_row(const struct listing *listing, const struct row *row)
{
	const struct kube_node *node = row->node;
	const struct node_fault *fault = hash_find_string(listing->faults, node->meta.name);
	AUTO(cJSON_Delete) cJSON *item = cJSON_CreateObject();
	cJSON *list;

	cJSON_AddStringToObject(item, "name", node->meta.name);
	cJSON_AddBoolToObject(item, "local", strcmp(node->meta.name, listing->node_name) == 0);
	cJSON_AddStringToObject(item, "zone", node->zone);

	list = cJSON_AddArrayToObject(item, "addresses");
	for (size_t i = 0; list && i < node->address_count; i++)
		if (node->addresses[i].internal)
			cJSON_AddItemToArray(
				list, cJSON_CreateString(addr_text(&node->addresses[i].addr)));

	list = cJSON_AddArrayToObject(item, "blocks");
	for (size_t i = 0; list && i < row->blocks.count; i++)
		cJSON_AddItemToArray(list, cJSON_CreateString(prefix_text(&row->blocks.items[i])));
	if (fault)
		cJSON_AddStringToObject(item, "problem", fault->why);
	return cJSON_PrintUnformatted(item);
}

static bool send_text(const struct listing *listing, const char *text)
{
	return text && api_stream_write(listing->request, text, strlen(text)) == 0;
}

/* After a failure the reply ends early, which leaves the client with invalid JSON. */
static void send_page(void *context)
{
	struct listing *listing = context;
	bool ok = listing->sent || send_text(listing, "{\"nodes\":[");

	for (int i = 0; ok && i < PAGE_ROWS && listing->sent < listing->count; i++) {
		AUTO(free) char *text = format_row(listing, &listing->rows[listing->sent]);

		ok = (!listing->sent || send_text(listing, ",")) && send_text(listing, text);
		listing->sent++;
	}
	if (ok && listing->sent < listing->count)
		return;
	if (ok)
		send_text(listing, "]}\n");
	api_stream_end(listing->request);
	listing_free(listing);
}

void nodes_reply(struct api_request *request, const struct store *store, const char *node_name,
		 const struct hash_index *faults)
{
	struct listing *listing =
		calloc(1, sizeof(*listing) + store_count(store, KUBE_NODE) * sizeof(struct row));

	if (!listing) {
		api_reply(request, API_INTERNAL, NULL);
		return;
	}
	*listing = (struct listing){ .request = request, .node_name = node_name, .faults = faults };
	for (const struct kube_object *o = store_first(store, KUBE_NODE); o; o = store_next(o))
		listing->rows[listing->count++].node = kube_as_node(kube_object_ref(o));
	array_sort(listing->rows, listing->count, compare_rows);
	node_blocks_each(store, add_block, listing);
	if (listing->out_of_memory) {
		api_reply(request, API_INTERNAL, NULL);
		listing_free(listing);
		return;
	}
	api_stream_start(request, "application/json", listing_free, listing);
	api_stream_on_drained(request, send_page);
	send_page(listing);
}
