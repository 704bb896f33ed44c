/* Reading IMDS's replies and the list of pod networks. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/azure/imds.h"
#include "lib/azure/pod_network.h"

#include <cmocka.h>

#define ADDR(text) "{'privateIpAddress':'" text "'}"
#define NIC(mac, v4, v6)                                                                      \
	"{'macAddress':'" mac "','ipv6':{'ipAddress':[" v6 "]},'ipv4':{'ipAddress':[" v4 "]," \
	"'subnet':[{'address':'10.1.0.0','prefix':'24'}]}}"
#define REPLY(nics) "{'interface':[" nics "]}"
#define MAC "6045BD0000A1"

struct text_case {
	const char *behaviour;
	const char *input; /* JSON, with ' for " */
	const char *expected;
};

static const struct text_case replies[] = {
	{ "both families are read, in order",
	  REPLY(NIC(MAC, ADDR("10.1.0.10") "," ADDR("10.1.0.9"), ADDR("fd00::4"))),
	  "60:45:bd:00:00:a1 10.1.0.0/24 10.1.0.9 10.1.0.10 fd00::4;" },
	{ "NICs come in order of MAC", REPLY(NIC(MAC, "", "") "," NIC("6045bd000001", "", "")),
	  "60:45:bd:00:00:01 10.1.0.0/24;60:45:bd:00:00:a1 10.1.0.0/24;" },
	{ "an address counts once", REPLY(NIC(MAC, ADDR("10.1.0.9") "," ADDR("10.1.0.9"), "")),
	  "60:45:bd:00:00:a1 10.1.0.0/24 10.1.0.9;" },
	{ "Azure's own addresses are left out",
	  REPLY(NIC(MAC, ADDR("10.1.0.3") "," ADDR("10.1.0.4") "," ADDR("10.1.0.255"), "")),
	  "60:45:bd:00:00:a1 10.1.0.0/24 10.1.0.4;" },
	{ "so is what no NIC could have",
	  REPLY(NIC(MAC, ADDR("") "," ADDR("10.2.0.9") ",7", ADDR("fe80::1") "," ADDR("::"))),
	  "60:45:bd:00:00:a1 10.1.0.0/24;" },
	{ "a NIC needs a MAC", REPLY(NIC("6045BD0000-1", "", "")), "it lists no NIC" },
	{ "and a subnet", REPLY("{'macAddress':'" MAC "'}"), "it lists no NIC" },
	{ "an error object is no reply", "{'error':'Bad request'}", "it lists no NIC" },
};

#define NETWORK(name, subnet, rest) "{'name':'" name "','subnet':'" subnet "'" rest "}"
#define SELECTING(labels) ",'nodeSelector':{" labels "}"

/* The node has the labels pool=apps and zone=1. */
static const struct text_case lists[] = {
	{ "no list selects nothing", "null", "none" },
	{ "no selector selects every node", "[" NETWORK("a", "10.2.0.0/24", "") "]", "a" },
	{ "the first match wins",
	  "[" NETWORK("a", "10.2.0.0/24", SELECTING("'pool':'db'")) "," NETWORK(
		  "b", "10.3.0.0/24", SELECTING("'pool':'apps'")) "," NETWORK("c", "10.3.0.0/24",
									      "") "]",
	  "b" },
	{ "every label must match",
	  "[" NETWORK("a", "10.2.0.0/24", SELECTING("'pool':'apps','gpu':''")) "]", "none" },
	{ "a map is not a list", "{}", "expected a list, not " },
	{ "a misspelt field is named", "[" NETWORK("a", "10.2.0.0/24", ",'subnetId':''") "]",
	  "entry 1: unknown field \"subnetId\": did you mean subnetID?" },
	{ "a label is a string", "[" NETWORK("a", "10.2.0.0/24", SELECTING("'zone':1")) "]",
	  "entry 1: the label zone in nodeSelector is a number, not a string" },
	{ "a subnet is IPv4", "[" NETWORK("a", "fd00::/64", "") "]", "entry 1: subnet is " },
	{ "an IPv6 subnet is a /64",
	  "[" NETWORK("a", "10.2.0.0/24", ",'subnetIPv6':'fd00::/56'") "]",
	  "entry 1: subnetIPv6 is " },
	{ "a network has a name", "[" NETWORK("", "10.2.0.0/24", "") "]",
	  "entry 1: it has no name" },
	{ "of its own", "[" NETWORK("a", "10.2.0.0/24", "") "," NETWORK("a", "10.3.0.0/24", "") "]",
	  "entry 2: the name a is used twice" },
	{ "subnets do not overlap",
	  "[" NETWORK("a", "10.2.0.0/16", "") "," NETWORK("b", "10.2.1.0/24", "") "]",
	  "entry 2: 10.2.1.0/24 overlaps the subnet of a" },
};

static cJSON *json_of(const char *input)
{
	AUTO(free) char *text = strdup(input);
	cJSON *json = NULL;

	for (char *quote = text; (quote = strchr(quote, '\''));)
		*quote = '"';
	assert_int_equal(json_parse(&json, text, strlen(text), NULL), 0);
	return json;
}

static void describe(const struct imds_network *network, char *text, size_t size)
{
	FILE *out = fmemopen(text, size, "w");

	for (const struct imds_nic *nic = network->nics; nic < network->nics + network->count;
	     nic++) {
		fprintf(out, "%s %s", mac_text(nic->mac), prefix_text(&nic->subnet));
		for (size_t i = 0; i < nic->addr_count; i++)
			fprintf(out, " %s", addr_text(&nic->addrs[i]));
		fputc(';', out);
	}
	fclose(out);
}

static void a_reply_yields_only_usable_addresses(void **state)
{
	for (const struct text_case *test = replies; test < replies + ARRAY_SIZE(replies); test++) {
		AUTO(imds_free) struct imds_network *network = NULL;
		AUTO(cJSON_Delete) cJSON *json = json_of(test->input);
		struct parse_error found;

		if (!imds_parse(&network, json, &found))
			describe(network, found.message, sizeof(found.message));
		if (strcmp(found.message, test->expected) != 0)
			fail_msg("%s: %s", test->behaviour, found.message);
	}
}

static void a_reply_with_too_many_addresses_is_refused(void **state)
{
	AUTO(cJSON_Delete) cJSON *json = json_of(REPLY(NIC(MAC, "", "")));
	const cJSON *nic = cJSON_GetArrayItem(json_get(json, "interface"), 0);
	struct imds_network *network = NULL;

	for (int i = 0; i <= IMDS_ADDRS_MAX; i++)
		cJSON_AddItemToArray((cJSON *)json_get(nic, "ipv4.ipAddress"),
				     json_of(ADDR("10.1.0.9")));
	assert_int_equal(imds_parse(&network, json, NULL), -E2BIG);
	assert_null(network);
}

static const char *label_of(const void *node, const char *key)
{
	return json_string(node, key, NULL);
}

static void a_node_gets_the_first_network_that_selects_it(void **state)
{
	AUTO(cJSON_Delete) cJSON *node = json_of("{'pool':'apps','zone':'1'}");

	for (const struct text_case *test = lists; test < lists + ARRAY_SIZE(lists); test++) {
		AUTO(cJSON_Delete) cJSON *json = json_of(test->input);
		const struct pod_network *network;
		struct pod_networks networks;
		struct parse_error error;
		const char *found = error.message;

		if (!pod_networks_parse(&networks, json, &error)) {
			network = pod_networks_match(&networks, label_of, node);
			found = network ? network->name : "none";
		}
		if (strncmp(found, test->expected, strlen(test->expected)) != 0)
			fail_msg("%s: %s", test->behaviour, found);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_reply_yields_only_usable_addresses),
		cmocka_unit_test(a_reply_with_too_many_addresses_is_refused),
		cmocka_unit_test(a_node_gets_the_first_network_that_selects_it),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
