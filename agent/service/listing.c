#include "agent/service/listing.h"

#include <errno.h>
#include <event2/buffer.h>
#include <netinet/in.h>
#include <string.h>

#include "agent/service/proxy.h"
#include "lib/base/addr.h"
#include "lib/base/json.h"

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

	for (const struct claim *claim = owner->claims; claim; claim = claim->next)
		count++;
	claims = calloc(count + 1, sizeof(*claims));
	if (!claims || !array)
		return -ENOMEM;

	count = 0;
	for (const struct claim *claim = owner->claims; claim; claim = claim->next) {
		if (claim->kind < KIND_PROBE)
			claims[count++] = claim;
	}
	qsort(claims, count, sizeof(*claims), claim_compare);
	for (size_t i = 0; i < count; i++)
		cJSON_AddItemToArray(array, frontend_json(proxy, claims[i]));
	return 0;
}

/* One owner at a time: a tree of 10,000 Services would double the agent's memory. */
static int write_owner(struct evbuffer *out, const struct proxy *proxy, const struct owner *owner)
{
	AUTO(cJSON_Delete) cJSON *json = cJSON_CreateObject();
	AUTO(free) char *text = NULL;

	cJSON_AddStringToObject(json, "kind", owner->key.endpoint ? "Pod" : "Service");
	cJSON_AddStringToObject(json, "namespace", owner->key.namespace);
	cJSON_AddStringToObject(json, "name", owner->key.name);
	if (owner->problem)
		cJSON_AddStringToObject(json, "problem", owner->problem);
	if (owner->health_port) {
		cJSON_AddNumberToObject(json, "healthCheckNodePort", owner->health_port);
		cJSON_AddNumberToObject(json, "localEndpoints", owner->local_endpoints);
	}
	if (add_frontends(json, proxy, owner))
		return -ENOMEM;

	text = cJSON_PrintUnformatted(json);
	return !text || evbuffer_add(out, text, strlen(text)) ? -ENOMEM : 0;
}

static int owner_compare(const void *left, const void *right)
{
	const struct owner_key *a = &(*(const struct owner *const *)left)->key;
	const struct owner_key *b = &(*(const struct owner *const *)right)->key;

	return strcmp(a->namespace, b->namespace) ?: strcmp(a->name, b->name);
}

static int write_owners(struct evbuffer *out, const struct proxy *proxy, const char *namespace,
			const char *name)
{
	AUTO(free)
	const struct owner **owners = calloc(proxy->owners.count + 1, sizeof(*owners));
	size_t count = 0;

	if (!owners || evbuffer_add_printf(out, "{\"services\":[") < 0)
		return -ENOMEM;
	hash_for_each(const struct owner, owner, &proxy->owners) {
		if ((owner->claims || owner->problem) &&
		    (!namespace || !strcmp(namespace, owner->key.namespace)) &&
		    (!name || !strcmp(name, owner->key.name)))
			owners[count++] = owner;
	}
	qsort(owners, count, sizeof(*owners), owner_compare);

	for (size_t i = 0; i < count; i++) {
		if ((i && evbuffer_add(out, ",", 1)) || write_owner(out, proxy, owners[i]))
			return -ENOMEM;
	}
	return evbuffer_add_printf(out, "]}\n") < 0 ? -ENOMEM : 0;
}

void listing_handle(struct api_request *request, void *context)
{
	const struct proxy *proxy = context;
	const unsigned char *body = NULL;
	struct evbuffer *out;

	if (!proxy->synced) {
		api_reply_error(request, API_UNAVAILABLE,
				"the agent is still reading Services and EndpointSlices");
		return;
	}

	out = evbuffer_new();
	if (out &&
	    !write_owners(out, proxy, api_query(request, "namespace"), api_query(request, "name")))
		body = evbuffer_pullup(out, -1);
	if (body)
		api_reply_bytes(request, API_OK, "application/json", body,
				evbuffer_get_length(out));
	else
		api_reply_error(request, API_INTERNAL, "out of memory");
	if (out)
		evbuffer_free(out);
}
