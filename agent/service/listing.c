/* The reply is sent a few owners at a time, as fast as the client reads. */
#include "agent/service/listing.h"

#include <errno.h>
#include <netinet/in.h>
#include <string.h>

#include "agent/service/proxy.h"
#include "lib/base/addr.h"
#include "lib/base/array.h"
#include "lib/base/intern.h"
#include "lib/base/json.h"
#include "lib/base/text.h"

#define SLICE_OWNERS 64
#define LIST_START "{\"services\":["
#define LIST_END "]}\n"

struct listing {
	const struct proxy *proxy;
	struct api_request *request;
	struct owner_key *keys; /* not the owners themselves, which may go between two slices */
	size_t count;
	size_t next;
	size_t sent;
};

static int address_compare(const void *left, const void *right)
{
	const struct backend_value *a = left, *b = right;

	return addr_compare(&a->addr, &b->addr) ?: ntohs(a->port) - ntohs(b->port);
}

static void add_backends(cJSON *json, const char *name, struct backend_list list)
{
	AUTO(free) struct backend_value *sorted = calloc(list.count + 1, sizeof(*sorted));
	cJSON *array = cJSON_AddArrayToObject(json, name);

	if (!sorted || !list.count)
		return;
	memcpy(sorted, list.items, list.count * sizeof(*sorted));
	qsort(sorted, list.count, sizeof(*sorted), address_compare);
	for (uint32_t i = 0; i < list.count; i++)
		cJSON_AddItemToArray(
			array, cJSON_CreateString(addr_port_text(&sorted[i].addr, sorted[i].port)));
}

static cJSON *frontend_json(const struct proxy *proxy, const struct claim *claim)
{
	const struct frontend_key *key = &claim->frontend->key;
	struct frontend_content content = {};
	cJSON *json = cJSON_CreateObject(), *sources;
	bool programmed = claim->active && claim->frontend->written;

	if (programmed)
		content = service_tables_content(proxy->tables, claim->frontend);
	cJSON_AddStringToObject(json, "type", frontend_kind_name(claim->kind));
	cJSON_AddStringToObject(json, "address", addr_text(&key->addr));
	cJSON_AddNumberToObject(json, "port", ntohs(key->port));
	cJSON_AddStringToObject(json, "protocol", proto_text(key->proto));
	cJSON_AddStringToObject(json, "portName", claim->port_name ?: "");
	cJSON_AddBoolToObject(json, "programmed", programmed);
	add_backends(json, "backends", content.inside);
	add_backends(json, "externalBackends", content.outside);
	cJSON_AddBoolToObject(json, "keepsSource", content.flags & FRONTEND_KEEP_SOURCE);
	cJSON_AddNumberToObject(json, "affinitySeconds", content.affinity_seconds);
	sources = cJSON_AddArrayToObject(json, "sourceRanges");
	for (uint32_t i = 0; i < content.sources.count; i++)
		cJSON_AddItemToArray(sources,
				     cJSON_CreateString(prefix_text(&content.sources.items[i])));
	return json;
}

static int claim_compare(const void *left, const void *right)
{
	const struct claim *a = *(const struct claim *const *)left;
	const struct claim *b = *(const struct claim *const *)right;
	const struct frontend_key *x = &a->frontend->key, *y = &b->frontend->key;

	if (a->kind != b->kind)
		return a->kind < b->kind ? -1 : 1;
	return addr_compare(&x->addr, &y->addr) ?:
		       ntohs(x->port) - ntohs(y->port) ?: x->proto - y->proto;
}

static int add_frontends(cJSON *json, const struct proxy *proxy, const struct owner *owner)
{
	cJSON *array = cJSON_AddArrayToObject(json, "frontends");
	AUTO(free) const struct claim **claims = NULL;
	size_t count = 0;

	for (const struct claim *claim = owner->claims; claim; claim = claim->next) {
		if (claim->kind < KIND_PROBE && !array_push(claims, count, claim))
			return -ENOMEM;
	}
	if (!array)
		return -ENOMEM;
	array_sort(claims, count, claim_compare);
	for (size_t i = 0; i < count; i++)
		cJSON_AddItemToArray(array, frontend_json(proxy, claims[i]));
	return 0;
}

static int send_owner(struct listing *listing, const struct owner *owner)
{
	AUTO(cJSON_Delete) cJSON *json = cJSON_CreateObject();
	AUTO(free) char *text = NULL;
	AUTO(free) char *item = NULL;

	cJSON_AddStringToObject(json, "kind", owner->key.endpoint ? "Pod" : "Service");
	cJSON_AddStringToObject(json, "namespace", owner->key.namespace);
	cJSON_AddStringToObject(json, "name", owner->key.name);
	if (owner->problem)
		cJSON_AddStringToObject(json, "problem", owner->problem);
	if (owner->health_port) {
		cJSON_AddNumberToObject(json, "healthCheckNodePort", owner->health_port);
		cJSON_AddNumberToObject(json, "localEndpoints", owner->local_endpoints);
	}
	if (add_frontends(json, listing->proxy, owner))
		return -ENOMEM;

	text = cJSON_PrintUnformatted(json);
	item = text ? text_printf("%s%s", listing->sent++ ? "," : "", text) : NULL;
	return item ? api_stream_write(listing->request, item, strlen(item)) : -ENOMEM;
}

static void listing_free(void *context)
{
	struct listing *listing = context;

	for (size_t i = 0; i < listing->count; i++) {
		intern_unref(listing->keys[i].namespace);
		intern_unref(listing->keys[i].name);
	}
	free(listing->keys);
	free(listing);
}

/* After an error the JSON is left unfinished, which the client notices. */
static void send_slice(void *context)
{
	struct listing *listing = context;
	size_t limit = listing->sent + SLICE_OWNERS;
	int error = 0;

	while (!error && listing->next < listing->count) {
		const struct owner_key *key = &listing->keys[listing->next++];
		const struct owner *owner = hash_find(&listing->proxy->owners, key, sizeof(*key));

		error = owner ? send_owner(listing, owner) : 0;
		if (!error && (listing->sent == limit || api_stream_congested(listing->request)))
			return;
	}
	if (!error)
		api_stream_write(listing->request, LIST_END, strlen(LIST_END));
	api_stream_end(listing->request);
	listing_free(listing);
}

static int key_compare(const void *left, const void *right)
{
	const struct owner_key *a = left, *b = right;

	return strcmp(a->namespace, b->namespace) ?: strcmp(a->name, b->name);
}

/* NULL without memory. */
static struct listing *listing_new(const struct proxy *proxy, struct api_request *request)
{
	const char *namespace = api_query(request, "namespace"), *name = api_query(request, "name");
	struct listing *listing = calloc(1, sizeof(*listing));

	if (!listing)
		return NULL;
	*listing = (struct listing){ .proxy = proxy, .request = request };
	hash_for_each(const struct owner, owner, &proxy->owners) {
		if ((!owner->claims && !owner->problem) ||
		    (namespace && strcmp(namespace, owner->key.namespace)) ||
		    (name && strcmp(name, owner->key.name)))
			continue;
		if (!array_push(listing->keys, listing->count, owner->key)) {
			listing_free(listing);
			return NULL;
		}
		intern_ref(owner->key.namespace);
		intern_ref(owner->key.name);
	}
	array_sort(listing->keys, listing->count, key_compare);
	return listing;
}

void listing_handle(struct api_request *request, void *context)
{
	const struct proxy *proxy = context;
	struct listing *listing;

	if (!proxy->synced) {
		api_reply_error(request, API_UNAVAILABLE,
				"the agent is still reading Services and EndpointSlices");
		return;
	}
	listing = listing_new(proxy, request);
	if (!listing) {
		api_reply_error(request, API_INTERNAL, "out of memory");
		return;
	}
	api_stream_start(request, "application/json", listing_free, listing);
	api_stream_on_drained(request, send_slice);
	api_stream_write(request, LIST_START, strlen(LIST_START));
	send_slice(listing);
}
