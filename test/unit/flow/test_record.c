/* Records: DNS messages, JSON in both directions, filters, and the memory that holds them. */
#include <errno.h>
#include <netinet/in.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/flow/record/dns.h"
#include "lib/flow/filter/filter.h"
#include "lib/flow/history/history.h"
#include "lib/flow/history/timeline.h"
#include "lib/base/addr.h"
#include "tools/cli/cluster/channels.h"

#include <cmocka.h>

static const uint8_t answer[] = "\x12\x34\x81\x80\0\1\0\2\0\0\0\0"
				"\3www\7example\0\0\1\0\1"
				"\xc0\x0c\0\5\0\1\0\0\0\x3c\0\6\3cdn\xc0\x10"
				"\xc0\x29\0\1\0\1\0\0\0\x09\0\4\xc0\0\2\7";

static void test_an_answer_is_read_as_far_as_it_is_whole(void **state)
{
	for (size_t size = 0; size < sizeof(answer); size++) {
		AUTO(free) uint8_t *cut = memcpy(malloc(size + 1), answer, size);
		struct dns_message message;

		assert_int_equal(dns_parse(&message, cut, size), size < 29 ? -EINVAL : 0);
		if (size < 29)
			continue;
		assert_string_equal(message.text->name, "www.example.");
		assert_int_equal(message.text->item_count, size < 47 ? 0 : size < 63 ? 2 : 4);
		assert_int_equal(message.addr_count, size == 63);
		if (size == 63) {
			assert_string_equal(message.text->items[1], "cdn.example.");
			assert_string_equal(addr_text(&message.addrs[0]), "192.0.2.7");
			assert_int_equal(message.ttl, 9);
		}
		flow_name_unref(message.text);
	}
}

static void test_damaged_messages_give_plain_text_or_nothing(void **state)
{
	static const uint8_t loop[] = "\0\0\0\0\0\1\0\0\0\0\0\0\xc0\x0c\0\1\0\1";
	struct dns_message message;
	unsigned int seed = 1, readable = 0;

	assert_int_equal(dns_parse(&message, loop, sizeof(loop) - 1), -EINVAL);
	for (int round = 0; round < 20000; round++) {
		uint8_t damaged[sizeof(answer) - 1];

		memcpy(damaged, answer, sizeof(damaged));
		for (int i = 0; i < 3; i++)
			damaged[rand_r(&seed) % sizeof(damaged)] = rand_r(&seed);
		if (dns_parse(&message, damaged, sizeof(damaged)))
			continue;
		readable++;
		for (const char *at = message.text->name; *at; at++)
			assert_in_range(*at, '!', '~');
		flow_name_unref(message.text);
	}
	assert_true(readable > 5000);
}

/* Records as an agent writes them, with ' for ". */
static const char *const samples[] = {
	"{'time':'2026-01-31T09:00:00.000000001Z','uuid':'00000000-0000-8000-8000-000000000000',"
	"'event':'END','verdict':'FORWARDED',"
	"'IP':{'source':'10.0.0.1','source_xlated':'10.9.0.1','destination':'10.0.1.2','ipVersion':'IPv4'},"
	"'l4':{'TCP':{'source_port':4000,'destination_port':8080,'flags':{'FIN':true}}},"
	"'translation':{'source':'10.9.0.1','source_port':5000,'original_destination':'10.96.0.5','original_destination_port':80},"
	"'source':{'namespace':'default','labels':['k8s:app=cart','k8s:tier=a','k8s:io.kubernetes.pod.namespace=default'],"
	"'pod_name':'cart-1','workloads':[{'name':'cart','kind':'Deployment'}]},"
	"'destination':{'namespace':'shop','labels':['k8s:flag','k8s:io.kubernetes.pod.namespace=shop'],'pod_name':'web'},"
	"'destination_service':{'name':'front','namespace':'shop'},"
	"'egress_allowed_by':[{'name':'out','namespace':'default','kind':'NetworkPolicy','rule':0}],"
	"'Type':'L3_L4','node_name':'aks-1','event_type':{'type':4,'sub_type':4},"
	"'trace_observation_point':'TO_OVERLAY','traffic_direction':'EGRESS','is_reply':false,"
	"'connection':{'start_time':'2026-01-31T08:00:00.000000000Z','duration_us':5,'packets':1,"
	"'bytes':9007199254740992,'reply_packets':3,'reply_bytes':4,'handshake_rtt_us':7,'end':'FIN'},"
	"'Summary':'TCP Flags: FIN'}",

	"{'time':'2026-01-31T09:00:00.000000000Z','uuid':'00000000-0000-8000-8000-000000000000',"
	"'event':'DROP','verdict':'DROPPED','IP':{'source':'fd00::1','destination':'fd00::2','ipVersion':'IPv6'},"
	"'l4':{'ICMPv6':{'type':128,'code':0}},"
	"'source':{'identity':6,'labels':['reserved:remote-node'],'node_name':'aks-2'},"
	"'destination':{'identity':2,'labels':['reserved:world']},'destination_names':['a.example.com'],"
	"'ingress_denied_by':[{'name':'wall','kind':'ClusterNetworkPolicy'}],"
	"'Type':'L3_L4','node_name':'aks-1','event_type':{'type':1,'sub_type':181},'drop_reason':181,"
	"'drop_reason_desc':'POLICY_DENY','traffic_direction':'INGRESS','is_reply':false,"
	"'Summary':'ICMPv6 type 128 code 0'}",

	"{'time':'2026-01-31T09:00:00.000000000Z','uuid':'00000000-0000-8000-8000-000000000000',"
	"'event':'DNS','verdict':'FORWARDED','IP':{'source':'10.0.2.2','destination':'10.0.0.9','ipVersion':'IPv4'},"
	"'l4':{'UDP':{'source_port':53,'destination_port':4000}},"
	"'source':{'identity':1,'labels':['reserved:host'],'node_name':'aks-1'},"
	"'destination':{'namespace':'shop','labels':['k8s:io.kubernetes.pod.namespace=shop'],'pod_name':'cart-2'},"
	"'source_service':{'name':'dns','namespace':'kube-system'},"
	"'Type':'L7','node_name':'aks-1','event_type':{'type':129},'trace_observation_point':'TO_ENDPOINT',"
	"'traffic_direction':'EGRESS','is_reply':true,"
	"'l7':{'type':'RESPONSE','dns':{'query':'b.example.com.','qtypes':['A'],'ttl':5,"
	"'rrtypes':['CNAME','A'],'cnames':['c.'],'ips':['192.0.2.1']}},"
	"'Summary':'DNS Answer b.example.com. A c. 192.0.2.1'}",
};

static char *read_sample(size_t index, struct flow *flow)
{
	char *text = strdup(samples[index]);
	AUTO(cJSON_Delete) cJSON *json = NULL;

	for (char *at = text; (at = strchr(at, '\''));)
		*at = '"';
	json = cJSON_Parse(text);
	assert_int_equal(flow_from_json(flow, json), 0);
	return text;
}

static void test_json_survives_a_round_trip(void **state)
{
	for (size_t i = 0; i < ARRAY_SIZE(samples); i++) {
		struct flow flow;
		AUTO(free) char *text = read_sample(i, &flow);
		AUTO(cJSON_Delete)
		cJSON *line = flow_to_json(&flow, &(struct flow_origin){ .node = "aks-1" }, 0);
		AUTO(free) char *written = cJSON_PrintUnformatted(json_get(line, "flow"));

		assert_string_equal(written, text);
		flow_release(&flow);
	}
}

static void test_filters(void **state)
{
	static const struct {
		const char *terms; /* NAME=VALUE, between ampersands */
		const char *matches;
	} cases[] = {
		{ "pod=cart", "0" },
		{ "pod=cart&all-namespaces=", "02" },
		{ "pod=cart&namespace=shop", "02" },
		{ "to-pod=cart&to-namespace=shop", "2" },
		{ "pod=shop/", "02" },
		{ "from-pod=shop/web", "" },
		{ "to-pod=shop/we&to-pod=shop/cart-2", "02" },
		{ "to-pod=shop/web&verdict=dropped", "" },
		{ "from-namespace=kube-system", "2" },
		{ "namespace=sho", "" },
		{ "not-namespace=shop", "1" },
		{ "not-protocol=dns&not-verdict=DROPPED", "0" },
		{ "label=k8s:app=cart, tier in (b, a)", "0" },
		{ "from-label=app=car", "" },
		{ "from-label=tier notin (a)", "12" },
		{ "from-label=app!=cart,!reserved:host", "1" },
		{ "to-label=flag", "0" },
		{ "label=reserved:world", "1" },
		{ "workload=deployment/cart", "0" },
		{ "workload=StatefulSet/cart", "" },
		{ "to-service=shop/front", "0" },
		{ "from-service=/dns", "2" },
		{ "to-service=/dns", "" },
		{ "to-ip=10.96.0.5", "0" },
		{ "from-ip=10.0.0.0/16", "02" },
		{ "ip=::/0", "1" },
		{ "to-port=80&port=8080&from-port=5000", "0" },
		{ "from-port=53", "2" },
		{ "fqdn=*.Example.com.", "12" },
		{ "to-fqdn=*.example.com", "1" },
		{ "fqdn=example.com", "" },
		{ "from-identity=host&from-identity=remote-node", "12" },
		{ "drop-reason-desc=POLICY_DENY", "1" },
		{ "drop-reason-desc=POLICY_DENIED", "" },
		{ "type=trace&type=l7", "02" },
		{ "type=policy-verdict", "1" },
		{ "protocol=icmp", "1" },
		{ "protocol=icmpv4", "" },
		{ "protocol=udp", "2" },
		{ "tcp-flags=fin", "0" },
		{ "tcp-flags=FIN,ACK", "" },
		{ "traffic-direction=ingress", "1" },
		{ "policy=wall&policy=default/out", "01" },
		{ "node-name=aks-*&snat-ip=10.9.0.0/24", "0" },
		{ "node-name=aks", "" },
		{ "ipv6=", "1" },
		{ "ip-version=v4", "02" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		AUTO(filter_free) struct filter *filter = filter_new();
		AUTO(free) char *terms = strdup(cases[i].terms);
		char matches[ARRAY_SIZE(samples) + 1] = "";

		for (char *rest = terms; rest;) {
			char *value = strsep(&rest, "&"), *name = strsep(&value, "=");

			assert_int_equal(filter_add(filter, name, value, NULL), 0);
		}
		for (size_t n = 0; n < ARRAY_SIZE(samples); n++) {
			struct flow flow;

			free(read_sample(n, &flow));
			if (filter_matches(filter, &flow, "aks-1"))
				matches[strlen(matches)] = '0' + n;
			flow_release(&flow);
		}
		if (strcmp(matches, cases[i].matches) != 0)
			fail_msg("%s matches \"%s\"", cases[i].terms, matches);
	}
}

static void test_filters_have_limits(void **state)
{
	AUTO(filter_free) struct filter *filter = filter_new();

	assert_int_equal(filter_add(filter, "from-verdict", "AUDIT", NULL), -EINVAL);
	assert_int_equal(filter_add(filter, "label", "a in (b", NULL), -EINVAL);
	for (int i = 0; i < FILTER_TERMS_MAX; i++)
		assert_int_equal(filter_add(filter, "port", "1", NULL), 0);
	assert_int_equal(filter_add(filter, "port", "1", NULL), -E2BIG);
}

static void test_times(void **state)
{
	uint64_t utc, zoned, day;

	assert_int_equal(flow_time_parse("2026-01-31T09:00:00.25Z", &utc), 0);
	assert_int_equal(flow_time_parse("2026-01-31T10:30:00.250000000999+01:30", &zoned), 0);
	assert_int_equal(flow_time_parse("2026-01-31", &day), 0);
	assert_int_equal(utc, 1769850000250000000);
	assert_int_equal(zoned, utc);
	assert_int_equal(day, 1769817600 * NS_PER_S);
	assert_int_equal(flow_time_parse("2026-01-31T09:00:00", &utc), -EINVAL);
	assert_int_equal(flow_time_parse("9999-01-01", &utc), -EINVAL);
}

static void test_history_counts_names_against_its_budget(void **state)
{
	const size_t budget = 64 << 10;
	char text[900] = "";
	AUTO(flow_name_unref) struct flow_name *shared = flow_name_new(&(struct name_spec){});
	struct history history;

	memset(text, 'x', sizeof(text) - 1);
	assert_int_equal(history_init(&history, budget), 0);
	for (uint64_t n = 0; n < 3000; n++) {
		struct flow flow = { .time_ns = n, .names = { flow_name_ref(shared) } };
		size_t used = history.capacity * sizeof(flow) + shared->size;

		if (n / 1000 == 1)
			flow.names[FLOW_MESSAGE] =
				flow_name_new(&(struct name_spec){ .name = text });
		history_add(&history, &flow);
		for (uint64_t held = history.first; held <= n; held++) {
			const struct flow *kept = history_get(&history, held);

			assert_int_equal(kept->time_ns, held);
			used += kept->names[FLOW_MESSAGE] ? kept->names[FLOW_MESSAGE]->size : 0;
		}
		assert_true(used <= budget);
	}
	assert_int_equal(history.next - history.first, history.capacity);
	assert_null(history_get(&history, history.first - 1));
	assert_null(history_get(&history, history.next));
	history_destroy(&history);
	assert_int_equal(shared->references, 1);
}

static void test_a_timeline_answers_for_the_past_and_keeps_what_is_used(void **state)
{
	AUTO(free) struct timeline *timeline = calloc(1, sizeof(*timeline));
	AUTO(flow_name_unref) struct flow_name *old = flow_name_new(&(struct name_spec){});
	AUTO(flow_name_unref) struct flow_name *new = flow_name_new(&(struct name_spec){});
	const struct timeline_key key = { .addr = addr_from_v4(1) };

	timeline_begin(timeline, &key, old, 10);
	timeline_begin(timeline, &key, new, 15);
	timeline_end(timeline, &key, 20);
	assert_null(timeline_find(timeline, &key, 20));
	timeline_begin(timeline, &key, new, 0);
	for (uint32_t i = 2; i < 50000; i++) {
		timeline_begin(timeline, &(struct timeline_key){ .addr = addr_from_v4(i) }, new, 0);
		assert_null(timeline_find(timeline, &key, 9));
		assert_ptr_equal(timeline_find(timeline, &key, 19), old);
		assert_ptr_equal(timeline_find(timeline, &key, 20), new);
	}
	assert_int_equal(new->references, TIMELINE_SETS * TIMELINE_SET_SIZE);
	timeline_clear(timeline);
}

static int collect(enum channel channel, const void *data, size_t size, void *context)
{
	char(*texts)[256] = context;

	memcpy(texts[channel] + strlen(texts[channel]), data, size);
	return 0;
}

static void test_channels_are_split_however_the_bytes_arrive(void **state)
{
	static const uint8_t stream[] = "\x82\1\1"		     /* empty, as servers begin */
					"\x02\3\1ab\x89\2zz\x80\2cd" /* a ping between fragments */
					"\x82\x7e\0\3\2ef"
					"\x82\x7f\0\0\0\0\0\0\0\3\3{}"
					"\x88\2\3\xe8\x82\2\1x";

	for (size_t cut = 0; cut < sizeof(stream); cut++) {
		struct channels channels = {};
		char texts[4][256] = {};

		assert_int_equal(channels_parse(&channels, stream, cut, collect, texts), 0);
		assert_int_equal(channels_parse(&channels, stream + cut, sizeof(stream) - 1 - cut,
						collect, texts),
				 0);
		assert_string_equal(texts[CHANNEL_STDOUT], "abcd");
		assert_string_equal(texts[CHANNEL_STDERR], "ef");
		assert_string_equal(texts[CHANNEL_STATUS], "{}");
		assert_true(channels.closed);
	}
	assert_int_equal(
		channels_parse(&(struct channels){}, (const uint8_t *)"HTTP", 4, collect, NULL),
		-EPROTO);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_an_answer_is_read_as_far_as_it_is_whole),
		cmocka_unit_test(test_damaged_messages_give_plain_text_or_nothing),
		cmocka_unit_test(test_json_survives_a_round_trip),
		cmocka_unit_test(test_filters),
		cmocka_unit_test(test_filters_have_limits),
		cmocka_unit_test(test_times),
		cmocka_unit_test(test_history_counts_names_against_its_budget),
		cmocka_unit_test(test_a_timeline_answers_for_the_past_and_keeps_what_is_used),
		cmocka_unit_test(test_channels_are_split_however_the_bytes_arrive),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
