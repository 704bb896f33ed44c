/* What the endpoint and conflist modules store: records, link names and the conflist. */
#include <errno.h>
#include <netinet/in.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "agent/conflist/merge.h"
#include "agent/endpoint/record.h"
#include "lib/base/file.h"
#include "plugin/call.h"

#include <cmocka.h>

#define LINK "weft0123456789a"
#define REQUIRED "'hostInterface': '" LINK "', 'ifindex': 7, 'mac': '02:00:00:00:00:0a'"

/* A record as the first release wrote it. Every later one must read it. */
static const char first_format[] =
	"{'namespace': 'shop', 'name': 'web', 'uid': 'u1', 'containerID': 'c1', "
	"'interface': 'eth0', 'network': 'weft', 'addresses': ['10.0.0.5', 'fd00::5'], "
	"'portMappings': [{'hostPort': 80, 'containerPort': 8080, 'protocol': 'UDP', "
	"'hostIP': '0.0.0.0'}], " REQUIRED ", 'created': 1700000000, 'version': 1, "
	"'disconnected': true}";

static const char *with_double_quotes(const char *text)
{
	static char copy[1024];

	snprintf(copy, sizeof(copy), "%s", text);
	for (char *quote = copy; (quote = strchr(quote, '\''));)
		*quote = '"';
	return copy;
}

static cJSON *parse(const char *text)
{
	cJSON *json = cJSON_Parse(with_double_quotes(text));

	assert_non_null(json);
	return json;
}

static void assert_json(const cJSON *actual, const char *expected)
{
	AUTO(cJSON_Delete) cJSON *wanted = parse(expected);

	if (!cJSON_Compare(actual, wanted, true))
		fail_msg("%s\nis not\n%s", cJSON_PrintUnformatted(actual), expected);
}

static void a_record_of_the_first_format_is_read_and_written_alike(void **state)
{
	AUTO(endpoint_clear) struct endpoint endpoint = {};
	AUTO(cJSON_Delete) cJSON *written = NULL;
	AUTO(free) char *text = NULL;
	const char *content = with_double_quotes(first_format);
	char dir[] = "/tmp/weft-records-XXXXXX";
	bool disconnected = false;
	char path[64];

	assert_non_null(mkdtemp(dir));
	snprintf(path, sizeof(path), "%s/" LINK ".json", dir);
	assert_int_equal(file_write_atomic(path, content, strlen(content), 0600), 0);
	assert_int_equal(record_load(dir, LINK, &endpoint, &disconnected, NULL), 0);
	assert_string_equal(endpoint.pod_name, "web");
	assert_string_equal(addr_text(&endpoint.addrs.addr[FAMILY_V6]), "fd00::5");
	assert_int_equal(endpoint.ports[0].proto, IPPROTO_UDP);
	assert_true(disconnected);

	record_delete(dir, LINK);
	assert_int_equal(record_load(dir, LINK, &endpoint, &disconnected, NULL), -ENOENT);
	assert_int_equal(record_save(dir, &endpoint, true), 0);
	assert_int_equal(file_read(path, 4096, &text, NULL), 0);
	written = cJSON_Parse(text);
	assert_json(written, first_format);

	strstr(text, "\"version\":1")[strlen("\"version\":")] = '2';
	assert_int_equal(file_write_atomic(path, text, strlen(text), 0600), 0);
	assert_int_equal(record_load(dir, LINK, &endpoint, &disconnected, NULL), -EPROTONOSUPPORT);
	record_delete(dir, LINK);
	assert_int_equal(rmdir(dir), 0);
}

static void port_mappings_are_read_as_containerd_writes_them(void **state)
{
	AUTO(endpoint_clear) struct endpoint endpoint = {};
	AUTO(cJSON_Delete)
	cJSON *json =
		parse("{" REQUIRED ", 'portMappings': [{'HostPort': 0, 'ContainerPort': 9}, "
		      "{'HostPort': 80, 'ContainerPort': 81, 'Protocol': 'sctp', 'HostIP': ''}]}");

	assert_int_equal(endpoint_from_json(&endpoint, json, NULL), 0);
	assert_int_equal(endpoint.port_count, 1);
	assert_int_equal(endpoint.ports[0].host_port, 80);
	assert_int_equal(endpoint.ports[0].container_port, 81);
	assert_int_equal(endpoint.ports[0].proto, IPPROTO_SCTP);
	assert_true(addr_is_unset(&endpoint.ports[0].host_addr));
}

static void bad_requests_name_their_fault(void **state)
{
	static const char *const cases[][2] = {
		{ "[]", "hostInterface" },
		{ "{'hostInterface': '../../etc/x.y.z'}", "hostInterface" },
		{ "{'hostInterface': '" LINK "', 'ifindex': 1e99}", "ifindex" },
		{ "{'hostInterface': '" LINK "', 'ifindex': 2, 'mac': '02:00:00:00:00'}", "mac" },
		{ "{" REQUIRED ", 'addresses': [4]}", "addresses" },
		{ "{" REQUIRED ", 'portMappings': {}}", "must be a list" },
		{ "{" REQUIRED ", 'portMappings': [[1]]}", "hostPort" },
		{ "{" REQUIRED ", 'portMappings': [{'hostPort': 65536, 'containerPort': 1}]}",
		  "hostPort" },
		{ "{" REQUIRED ", 'portMappings': [{'hostPort': 1, 'containerPort': 1.5}]}",
		  "containerPort" },
		{ "{" REQUIRED ", 'portMappings': [{'hostPort': 1, 'containerPort': 1, "
		  "'protocol': 'icmp'}]}",
		  "icmp" },
		{ "{" REQUIRED ", 'portMappings': [{'hostPort': 1, 'containerPort': 1, "
		  "'hostIP': 'here'}]}",
		  "here" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		AUTO(cJSON_Delete) cJSON *json = parse(cases[i][0]);
		struct endpoint endpoint = {};
		struct parse_error error;

		assert_int_equal(endpoint_from_json(&endpoint, json, &error), -EINVAL);
		assert_non_null(strstr(error.message, cases[i][1]));
	}
}

static void a_sandbox_keeps_its_link_name_in_every_release(void **state)
{
	char name[IF_NAMESIZE], other[IF_NAMESIZE];

	host_interface_name(name, "c1", "eth0");
	assert_string_equal(name, "weft9i8r3tudpmm");
	host_interface_name(other, "c1e", "th0");
	assert_string_not_equal(name, other);
}

#define WEFT_ENTRY "{'type': 'weft-cni', 'socket': '/s', 'capabilities': {'portMappings': true}}"
#define HEAD "'cniVersion': '1.0.0', 'name': 'weft'"

static void the_conflist_keeps_what_others_put_in_it(void **state)
{
	static const char *const cases[][2] = {
		{ "null", "{" HEAD ", 'plugins': [" WEFT_ENTRY "]}" },
		{ "{'name': 3, 'plugins': 'x'}", "{" HEAD ", 'plugins': [" WEFT_ENTRY "]}" },
		{ "{" HEAD ", 'plugins': [{'type': 'istio-cni', 'x': [1]}]}",
		  "{" HEAD ", 'plugins': [" WEFT_ENTRY ", {'type': 'istio-cni', 'x': [1]}]}" },
		{ "{'plugins': [{'type': 'bandwidth', 'capabilities': {'bandwidth': true}}]}",
		  "{" HEAD ", 'plugins': [" WEFT_ENTRY
		  ", {'type': 'bandwidth', 'capabilities': {}}]}" },
		{ "{'cniVersion': '1.1.0', 'name': 'n', 'disableCheck': true, 'plugins': [{'type': 'a'}, "
		  "{'type': 'weft-cni', 'socket': '/old', 'capabilities': {'mac': true}}]}",
		  "{'cniVersion': '1.1.0', 'name': 'n', 'disableCheck': true, 'plugins': [{'type': 'a'}, "
		  "{'type': 'weft-cni', 'socket': '/s', "
		  "'capabilities': {'mac': true, 'portMappings': true}}]}" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		AUTO(cJSON_Delete) cJSON *current = parse(cases[i][0]);
		AUTO(cJSON_Delete) cJSON *merged = conflist_merge(current, "/s");
		AUTO(cJSON_Delete) cJSON *again = conflist_merge(merged, "/s");

		assert_json(merged, cases[i][1]);
		assert_json(again, cases[i][1]);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_record_of_the_first_format_is_read_and_written_alike),
		cmocka_unit_test(port_mappings_are_read_as_containerd_writes_them),
		cmocka_unit_test(bad_requests_name_their_fault),
		cmocka_unit_test(a_sandbox_keeps_its_link_name_in_every_release),
		cmocka_unit_test(the_conflist_keeps_what_others_put_in_it),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
