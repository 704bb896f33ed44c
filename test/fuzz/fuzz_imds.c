/* What IMDS says about the NICs. */
#include "lib/azure/imds.h"
#include "test/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	AUTO(cJSON_Delete) cJSON *json = fuzz_json(data, size);
	AUTO(imds_free) struct imds_network *network = NULL;
	struct parse_error error;

	if (imds_parse(&network, json, &error))
		return 0;
	for (const struct imds_nic *nic = network->nics; nic < network->nics + network->count;
	     nic++) {
		if (imds_nic_by_mac(network, nic->mac) != nic)
			abort();
		for (const struct ip_addr *addr = nic->addrs; addr < nic->addrs + nic->addr_count;
		     addr++) {
			if (!imds_nic_has(nic, addr) ||
			    (addr_is_v4(addr) && !prefix_contains(&nic->subnet, addr)))
				abort();
		}
	}
	return 0;
}
