#include "lib/azure/imds.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

#include "lib/base/text.h"

/* Azure keeps these many addresses at the start of a subnet, and the last one. */
#define RESERVED_ADDRESSES 4

static int compare_addrs(const void *a, const void *b)
{
	return addr_compare(a, b);
}

static int compare_nics(const void *a, const void *b)
{
	return memcmp(((const struct imds_nic *)a)->mac, ((const struct imds_nic *)b)->mac,
		      MAC_SIZE);
}

/* Twelve digits, with no separators. */
static bool read_mac(const char *text, uint8_t out[MAC_SIZE])
{
	if (strlen(text) != 2 * (size_t)MAC_SIZE)
		return false;
	for (size_t i = 0; i < MAC_SIZE; i++) {
		const char pair[] = { text[2 * i], text[2 * i + 1], '\0' };

		if (!isxdigit((unsigned char)pair[0]) || !isxdigit((unsigned char)pair[1]))
			return false;
		out[i] = (uint8_t)strtoul(pair, NULL, 16);
	}
	return true;
}

static bool read_subnet(const cJSON *json, struct ip_prefix *out)
{
	struct ip_addr addr;
	int64_t length;

	if (addr_parse(json_string(json, "address", ""), &addr) || !addr_is_v4(&addr) ||
	    text_parse_int(json_string(json, "prefix", ""), 1, 29, &length))
		return false;
	*out = prefix_make(&addr, (unsigned int)length);
	return true;
}

static bool can_have(const struct imds_nic *nic, const struct ip_addr *addr)
{
	const uint8_t *bytes = addr_bytes(addr);
	uint64_t offset;

	/* Global (2000::/3) or unique local (fc00::/7). */
	if (!addr_is_v4(addr))
		return (bytes[0] & 0xe0) == 0x20 || (bytes[0] & 0xfe) == 0xfc;
	return !prefix_offset_of(&nic->subnet, addr, &offset) && offset >= RESERVED_ADDRESSES &&
	       offset + 1 < prefix_size(&nic->subnet);
}

static int read_addrs(struct imds_nic *nic, const cJSON *json, struct parse_error *error)
{
	const cJSON *lists[] = { json_get(json, "ipv4.ipAddress"),
				 json_get(json, "ipv6.ipAddress") };
	size_t listed = (size_t)cJSON_GetArraySize(lists[0]) + (size_t)cJSON_GetArraySize(lists[1]);
	size_t count = 0;
	const cJSON *item;

	if (listed > IMDS_ADDRS_MAX)
		return parse_fail(error, -E2BIG, 0, "a NIC has more than %d addresses",
				  IMDS_ADDRS_MAX);
	nic->addrs = calloc(listed + 1, sizeof(*nic->addrs));
	if (!nic->addrs)
		return parse_fail(error, -ENOMEM, 0, "out of memory");

	for (size_t i = 0; i < ARRAY_SIZE(lists); i++) {
		cJSON_ArrayForEach(item, lists[i]) {
			struct ip_addr addr;

			if (!addr_parse(json_string(item, "privateIpAddress", ""), &addr) &&
			    can_have(nic, &addr))
				nic->addrs[count++] = addr;
		}
	}
	qsort(nic->addrs, count, sizeof(*nic->addrs), compare_addrs);
	for (size_t i = 0; i < count; i++) {
		if (!i || !addr_equal(&nic->addrs[i], &nic->addrs[nic->addr_count - 1]))
			nic->addrs[nic->addr_count++] = nic->addrs[i];
	}
	return 0;
}

int imds_parse(struct imds_network **out, const cJSON *json, struct parse_error *error)
{
	AUTO(imds_free) struct imds_network *network = calloc(1, sizeof(*network));
	const cJSON *list = json_get(json, "interface"), *item;

	if (!network)
		return parse_fail(error, -ENOMEM, 0, "out of memory");
	if (cJSON_GetArraySize(list) > IMDS_NICS_MAX)
		return parse_fail(error, -E2BIG, 0, "it lists more than %d NICs", IMDS_NICS_MAX);

	cJSON_ArrayForEach(item, list) {
		struct imds_nic nic = {};
		int err;

		if (!read_mac(json_string(item, "macAddress", ""), nic.mac) ||
		    !read_subnet(cJSON_GetArrayItem(json_get(item, "ipv4.subnet"), 0),
				 &nic.subnet) ||
		    imds_nic_by_mac(network, nic.mac))
			continue;
		err = read_addrs(&nic, item, error);
		if (err)
			return err;
		network->nics[network->count++] = nic;
	}
	if (!network->count)
		return parse_fail(error, -EINVAL, 0, "it lists no NIC");
	qsort(network->nics, network->count, sizeof(*network->nics), compare_nics);
	*out = take(network);
	return 0;
}

void imds_free(struct imds_network *network)
{
	for (size_t i = 0; network && i < network->count; i++)
		free(network->nics[i].addrs);
	free(network);
}

const struct imds_nic *imds_nic_by_mac(const struct imds_network *network, const uint8_t *mac)
{
	for (size_t i = 0; network && i < network->count; i++) {
		if (memcmp(network->nics[i].mac, mac, MAC_SIZE) == 0)
			return &network->nics[i];
	}
	return NULL;
}

bool imds_nic_has(const struct imds_nic *nic, const struct ip_addr *addr)
{
	return nic && bsearch(addr, nic->addrs, nic->addr_count, sizeof(*addr), compare_addrs);
}
