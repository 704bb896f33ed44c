/* A request to the relay, as a path and a query. The same text also passes the filter of fields. */
#include <string.h>

#include "api-relay/cache.h"
#include "api-relay/request.h"
#include "lib/base/intern.h"
#include "lib/base/json_fields.h"
#include "lib/kube/objects/fields.h"
#include "test/fuzz/fuzz.h"

static void parse_request(const char *data, size_t size)
{
	AUTO(free) char *text = strndup(data, size);
	char *query = text;
	const char *path = strsep(&query, "?");
	struct request request;

	if (request_parse(&request, path, query, "kube-system", NULL) == 0)
		assert(request.verb != REQUEST_WATCH || request.version);
}

static void filter_object(const char *data, size_t size)
{
	AUTO(cJSON_Delete) cJSON *json = NULL;
	AUTO(free) char *text = malloc(size + 1);
	struct cache cache = { .kind = KUBE_POD };

	if (json_fields_filter(kube_fields(KUBE_POD), memcpy(text, data, size), &size) == 0 &&
	    json_parse(&json, text, size, NULL) == 0)
		cache_take(&cache, REFLECTOR_PUT, json);
	cache_clear(&cache);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	parse_request((const char *)data, size);
	filter_object((const char *)data, size);
	assert(intern_count() == 0);
	return 0;
}
