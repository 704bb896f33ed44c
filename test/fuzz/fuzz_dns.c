/* DNS messages from pods and their servers. */
#include "lib/flow/record/dns.h"
#include "test/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct dns_message message;

	if (dns_parse(&message, data, size))
		return 0;
	assert(message.addr_count <= DNS_ANSWERS_MAX);
	fuzz_check_printable(message.text->name);
	for (size_t i = 0; i < message.text->item_count; i++)
		fuzz_check_printable(message.text->items[i]);
	flow_name_unref(message.text);
	return 0;
}
