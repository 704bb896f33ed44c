/* Addresses, numbers, durations and names. What is read must print as text that reads the same. */
#include "agent/ipam/claim.h"
#include "lib/base/addr.h"
#include "lib/base/mac.h"
#include "lib/base/text.h"
#include "lib/base/timestamp.h"
#include "lib/kube/objects/bandwidth.h"
#include "lib/linux/wireguard.h"
#include "test/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	AUTO(free) char *text = fuzz_text(data, size);
	struct ip_prefix prefix, again;
	struct wireguard_key key;
	uint8_t mac[MAC_SIZE];
	enum family family;
	uint64_t duration, rate;
	char escaped[64];
	int64_t number;
	uint32_t index;
	uint8_t proto;

	if (prefix_parse_or_addr(text, &prefix) == 0 &&
	    (prefix_parse(prefix_text(&prefix), &again) || !prefix_equal(&prefix, &again)))
		abort();
	if (mac_parse(text, mac) == 0)
		assert(strcasecmp(mac_text(mac), text) == 0);
	if (claim_parse_name(text, &family, &index) == 0)
		assert(strcmp(claim_name(escaped, family, index), text) == 0);
	if (text_parse_int(text, INT64_MIN, INT64_MAX, &number) == 0)
		assert(number == strtoll(text, NULL, 10));
	if (text_parse_duration(text, &duration) == 0)
		text_format_duration(escaped, duration);
	if (kube_bandwidth_parse(text, &rate) == 0)
		assert(rate >= KUBE_BANDWIDTH_MIN && rate <= KUBE_BANDWIDTH_MAX);
	if (timestamp_parse(text, &number, &index) == 0)
		assert(index < 1000000000);
	if (wireguard_key_parse(text, &key) == 0)
		assert(strcmp(wireguard_key_text(&key), text) == 0);
	proto_parse(text, &proto);
	fuzz_check_printable(text_escape(escaped, sizeof(escaped), text));
	free(text_url_encode(text));
	return 0;
}
