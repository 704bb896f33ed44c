#include "lib/linux/health_record.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/file.h"

#define RECORD_SIZE_MAX (16 << 20)
#define HTTP_UNAVAILABLE 503
#define TIME_TEXT_SIZE 32

/* An entry that makes no sense is left out. */
static int read_service(struct health_record *record, const cJSON *item)
{
	double port = json_number(item, "port", 0);
	double count = json_number(item, "localEndpoints", -1);
	struct service_health service = { .namespace = json_string(item, "namespace", ""),
					  .name = json_string(item, "name", ""),
					  .listening = json_bool(item, "listening", false),
					  .links = json_get(item, "links") };

	if (port < 1 || port > UINT16_MAX || count < 0 || count > UINT32_MAX)
		return 0;
	service.port = (uint16_t)port;
	service.local_endpoints = (uint32_t)count;
	return array_push(record->services.items, record->services.count, service) ? 0 : -ENOMEM;
}

int health_record_load(struct health_record *record, const char *path)
{
	AUTO(free) char *text = NULL;
	const cJSON *item;
	size_t size;
	int error = file_read(path, RECORD_SIZE_MAX, &text, &size);

	if (error)
		return error;
	if (json_parse(&record->json, text, size, NULL) ||
	    json_number(record->json, "version", 0) != HEALTH_RECORD_VERSION)
		return -EBADMSG;
	record->address = json_string(record->json, "address", "");
	record->node_leaving = json_bool(record->json, "nodeLeaving", false);
	cJSON_ArrayForEach(item, json_get(record->json, "ports")) {
		error = read_service(record, item);
		if (error)
			return error;
	}
	return 0;
}

void health_record_clear(struct health_record *record)
{
	cJSON_Delete(record->json);
	free(record->services.items);
	*record = (struct health_record){};
}

static void reply_json(struct http_listener_reply *reply, bool healthy, const cJSON *body)
{
	AUTO(free) char *text = cJSON_PrintUnformatted(body);

	reply->code = healthy ? HTTP_OK : HTTP_UNAVAILABLE;
	reply->content_type = "application/json";
	evbuffer_add_printf(reply->body, "%s\n", text ?: "{}");
}

static void add_time(cJSON *body, const char *name, time_t when)
{
	char text[TIME_TEXT_SIZE];
	struct tm parts;

	strftime(text, sizeof(text), "%FT%TZ", gmtime_r(&when, &parts));
	cJSON_AddStringToObject(body, name, text);
}

void health_answer_node(const char *path, bool leaving, time_t updated,
			struct http_listener_reply *reply)
{
	bool liveness = !strcmp(path, "/livez");
	AUTO(cJSON_Delete) cJSON *body = NULL;

	if (!liveness && strcmp(path, "/healthz")) {
		reply->code = HTTP_NOTFOUND;
		return;
	}

	body = cJSON_CreateObject();
	add_time(body, "lastUpdated", updated);
	add_time(body, "currentTime", time(NULL));
	cJSON_AddBoolToObject(body, "healthy", true);
	if (!liveness)
		cJSON_AddBoolToObject(body, "nodeEligible", !leaving);
	reply_json(reply, liveness || !leaving, body);
}

void health_answer_service(const char *namespace, const char *name, uint32_t local_endpoints,
			   struct http_listener_reply *reply)
{
	AUTO(cJSON_Delete) cJSON *body = cJSON_CreateObject();
	cJSON *service = cJSON_AddObjectToObject(body, "service");
	char weight[16];

	cJSON_AddStringToObject(service, "namespace", namespace);
	cJSON_AddStringToObject(service, "name", name);
	cJSON_AddNumberToObject(body, "localEndpoints", local_endpoints);
	cJSON_AddBoolToObject(body, "serviceProxyHealthy", true);

	snprintf(weight, sizeof(weight), "%u", local_endpoints);
	evhttp_add_header(reply->headers, "X-Load-Balancing-Endpoint-Weight", weight);
	reply_json(reply, local_endpoints, body);
}
