/* The value of vnet.podNetworks. */
#include "lib/azure/pod_network.h"
#include "test/fuzz/fuzz.h"

static const char *label_of(const void *node, const char *key)
{
	return key;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	AUTO(cJSON_Delete) cJSON *json = fuzz_json(data, size);
	struct pod_networks networks;
	struct parse_error error;

	if (pod_networks_parse(&networks, json, &error) == 0)
		pod_networks_match(&networks, label_of, NULL);
	return 0;
}
