/* Files that outlive the agent, and the body of an ADD: endpoints, freed addresses, the conflist.
 */
#include "agent/conflist/merge.h"
#include "agent/endpoint/record.h"
#include "agent/ipam/freed.h"
#include "lib/linux/failure_record.h"
#include "test/fuzz/fuzz.h"

static void read_endpoint(const cJSON *json)
{
	AUTO(endpoint_clear) struct endpoint endpoint = {};
	AUTO(endpoint_clear) struct endpoint again = {};
	AUTO(cJSON_Delete) cJSON *written = NULL;
	struct parse_error error;

	if (endpoint_from_json(&endpoint, json, &error))
		return;
	written = endpoint_to_json(&endpoint);
	if (endpoint_from_json(&again, written, &error))
		abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	AUTO(cJSON_Delete) cJSON *json = fuzz_json(data, size);
	AUTO(pool_free) struct pool *pool = NULL;
	struct failure_record failure;

	if (json)
		read_endpoint(json);
	cJSON_Delete(conflist_merge(json, "/run/weft/weftd.sock"));
	if (pool_new(&pool) == 0)
		freed_load(pool, fuzz_file(data, size));
	if (failure_record_read(fuzz_file(data, size), &failure) == 0 &&
	    failure.retry > RETRY_NEVER)
		abort();
	return 0;
}
