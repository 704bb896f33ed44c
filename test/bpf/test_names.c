/* What answers over UDP teach the dataplane, and what that allows. */
#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

#include "lib/policy/names/pattern.h"
#include "test/bpf/names.h"

#define API "api.example.com"

#define assert_counted(what, statement)                                    \
	do {                                                               \
		uint64_t before_ = names_counted(NAME_##what);             \
		statement;                                                 \
		assert_int_equal(names_counted(NAME_##what), before_ + 1); \
	} while (0)

/* The nth of many addresses outside the cluster. */
static const char *numbered(unsigned int n)
{
	static char text[64];

	snprintf(text, sizeof(text), frame_family == FAMILY_V4 ? "10.225.%u.%u" : "fd00:225::%u:%u",
		 1 + n / 250, n % 250);
	return text;
}

static struct message answer_with(const char *name, const char *host, uint32_t ttl)
{
	struct message answer = answer_for(name);
	struct ip_addr addr = host_named(host);

	message_add_address(&answer, &addr, ttl);
	return answer;
}

static void only_the_address_of_an_allowed_name_is_reached(void)
{
	names_allow(API);
	assert_false(reaches("x"));
	look_up("other.example.com", "y");
	look_up("aPi.ExAmPlE.COM", "x");
	assert_true(reaches("x"));
	assert_false(reaches("y"));
	step_run(&(struct step)DROP(FROM_A, "tcp a:1 > x:80 S", POLICY_DENIED));
}

static void one_pods_lookup_allows_no_other_pod(void)
{
	names_allow(API);
	rig_endpoint("b", LINK_B, RULE_SET_NONE, NAMES_SET, ENDPOINT_NAME_RULES);
	look_up(API, "x");
	step_run(&(struct step)DROP(FROM_B, "tcp b:1 > x:443 S", POLICY_DENIED));
}

static void an_answer_must_match_a_query(void)
{
	struct message answer = answer_with(API, "x", 30), query = query_for("other.example.com");

	names_allow(API);
	assert_counted(UNSOLICITED, look_up_with("other.example.com", &answer));
	answer.bytes[1]++;
	assert_counted(UNSOLICITED, look_up_with(API, &answer));
	answer.bytes[1]--;
	send_bytes(FROM_A, query.bytes, query.size, NULL, "udp a:5001 > svc:53");
	assert_counted(UNSOLICITED,
		       send_bytes(FROM_N2, answer.bytes, answer.size, NULL, "udp c:53 > a:5001"));
	/* Neither the pod's own "answer" nor one that opens a flow is a reply. */
	send_bytes(FROM_A, answer.bytes, answer.size, NULL, "udp a:5000 > svc:53");
	send_bytes(FROM_N2, answer.bytes, answer.size, NULL, "udp c:53 > a:5002");
	assert_false(reaches("x"));
}

static void ask_directly(const char *query_packet, const char *answer_packet)
{
	struct message query = query_for(API), answer = answer_with(API, "x", 30);

	assert_int_equal(send_bytes(FROM_A, query.bytes, query.size, NULL, "%s", query_packet), 0);
	assert_int_equal(send_bytes(FROM_N2, answer.bytes, answer.size, NULL, "%s", answer_packet),
			 0);
}

static void a_server_of_the_pods_choosing_teaches_nothing(void)
{
	struct ip_addr listed = host_named("svc2");

	names_allow(API);
	assert_counted(UNTRUSTED, ask_directly("udp a:5000 > d:53", "udp d:53 > a:5000"));

	/* A Service has taken the address of a trusted resolver, as externalIPs can. */
	table_put(rig, TABLE_RESOLVERS, &listed, &(uint32_t){ RESOLVER_ADDRESS });
	rig_service("svc2", 53, IPPROTO_UDP, "d:53", (struct frontend_value){});
	assert_counted(UNTRUSTED, ask_directly("udp a:5001 > svc2:53", "udp d:53 > a:5001"));
	assert_false(reaches("x"));
}

static void a_namespaces_resolver_opens_no_cluster_wide_rule(void)
{
	names_allow("!" API);
	names_filter(API);
	assert_counted(LEARNED, ask_directly("udp a:5000 > d:53", "udp d:53 > a:5000"));
	assert_false(reaches("x"));
	names_allow(API);
	assert_true(reaches("x"));
	names_allow("!" API);
	look_up(API, "x");
	assert_true(reaches("x"));
}

static void a_malformed_answer_grants_nothing(void)
{
	struct message whole = answer_with(API, "x", 30), answer;
	struct ip_addr addr = host_named("y");

	names_allow("*");
	message_add_address(&whole, &addr, 30);
	for (answer = whole; answer.size--;)
		assert_counted(MALFORMED, look_up_with(API, &answer));
	answer = whole;
	message_add(&answer, 1, 30, "12345", 5);
	assert_counted(MALFORMED, look_up_with(API, &answer));
	answer = whole;
	answer.bytes[3] |= 2;
	look_up_with(API, &answer);
	assert_false(reaches("x"));
}

static void a_dot_inside_a_label_is_no_separator(void)
{
	struct message query = query_for("apiXexample.com");
	struct message answer = answer_with("apiXexample.com", "x", 30);

	names_allow(API);
	look_up(API, "y");
	query.bytes[16] = answer.bytes[16] = '.';
	send_bytes(FROM_A, query.bytes, query.size, NULL, "udp a:5000 > svc:53");
	assert_counted(MALFORMED,
		       send_bytes(FROM_N2, answer.bytes, answer.size, NULL, "udp c:53 > a:5000"));
	assert_false(reaches("x"));
}

static void a_truncated_answer_grants_its_whole_records(void)
{
	struct message answer = answer_with(API, "x", 30);
	struct ip_addr addr = host_named("y");

	names_allow(API);
	message_add_address(&answer, &addr, 30);
	answer.bytes[2] |= 2;
	answer.size--;
	look_up_with(API, &answer);
	assert_true(reaches("x"));
	assert_false(reaches("y"));
}

static void every_address_of_a_fragmented_answer_counts(void)
{
	struct message query = query_for(API), answer = answer_for(API);

	names_allow(API);
	for (unsigned int n = 0; n < 60; n++) {
		struct ip_addr addr = host_named(numbered(n));

		message_add_address(&answer, &addr, 30);
	}
	table_put(rig, TABLE_RESOLVERS, (struct ip_addr[]){ host_named("b") }, &(uint32_t){ 0 });
	send_bytes(FROM_A, query.bytes, query.size, NULL, "udp a:5000 > b:53");
	send_bytes(FROM_B, answer.bytes, answer.size, NULL, "udp b:53 > a:5000 first cut=600");
	assert_true(reaches(numbered(0)));
	assert_false(reaches(numbered(59)));
	send_bytes(FROM_B, answer.bytes, answer.size, NULL, "udp b:53 > a:5000 later cut=600");
	for (unsigned int n = 0; n < 60; n++)
		assert_true(reaches(numbered(n)));
	assert_int_equal(rig_table_entries(TABLE_STREAMS), 0);
}

static void fragments_count_in_any_order(void)
{
	static const char *const parts[] = { "first cut=304", "later cut=304 end=600",
					     "later cut=600 end=800", "later cut=800" };
	static const char *const orders[] = { "0213", "0321", "3210", "2031", "1302", "02213" };
	struct message query = query_for(API), answer = answer_for(API);

	for (unsigned int n = 0; n < 60; n++)
		message_add_address(&answer, (struct ip_addr[]){ host_named(numbered(n)) }, 30);
	for (size_t i = 0; i < ARRAY_SIZE(orders); i++) {
		rig_reset();
		names_allow(API);
		table_put(rig, TABLE_RESOLVERS, (struct ip_addr[]){ host_named("b") },
			  &(uint32_t){ 0 });
		send_bytes(FROM_A, query.bytes, query.size, NULL, "udp a:5000 > b:53");
		for (const char *part = orders[i]; *part; part++) {
			struct frame sent, passed;
			char packet[64];

			snprintf(packet, sizeof(packet), "udp b:53 > a:5000 %s",
				 parts[*part - '0']);
			frame_build_with(&sent, packet, answer.bytes, answer.size);
			assert_int_equal(send_bytes(FROM_B, answer.bytes, answer.size, &passed,
						    "%s", packet),
					 DROP_NONE);
			assert_int_equal(passed.size, sent.size);
		}
		for (unsigned int n = 0; n < 60; n++)
			if (!reaches(numbered(n)))
				fail_msg("address %u was missed in the order %s", n, orders[i]);
		assert_int_equal(rig_table_entries(TABLE_STREAMS), 0);
	}
}

static void send_with_id(enum entrance from, struct message *message, uint16_t id,
			 const char *packet)
{
	memcpy(message->bytes, &id, sizeof(id));
	send_bytes(from, message->bytes, message->size, NULL, "%s", packet);
}

static void a_busy_pods_answers_match_exactly_its_queries(void)
{
	struct message query = query_for(API), answer = answer_with(API, "x", 30);
	uint64_t unsolicited = names_counted(NAME_UNSOLICITED),
		 learned = names_counted(NAME_LEARNED);
	const uint16_t outstanding = 1500, wrong = 200;

	names_allow(API);
	for (uint16_t id = 0; id < outstanding; id++) {
		send_with_id(FROM_A, &query, id, "udp a:5000 > svc:53");
		if (id == QUERY_WAYS - 1)
			assert_int_equal(rig_table_entries(TABLE_QUERIES), 1);
	}
	for (uint16_t id = outstanding; id < outstanding + wrong; id++)
		send_with_id(FROM_N2, &answer, id, "udp c:53 > a:5000");
	assert_int_equal(names_counted(NAME_UNSOLICITED), unsolicited + wrong);
	assert_false(reaches("x"));
	for (uint16_t id = 0; id < outstanding; id++)
		send_with_id(FROM_N2, &answer, id, "udp c:53 > a:5000");
	assert_int_equal(names_counted(NAME_LEARNED), learned + outstanding);
}

static bool alias_reaches(const char *question, const char *target, const char *host)
{
	struct message answer = answer_for(question);
	struct ip_addr addr = host_named(host);

	message_add_alias(&answer, target, 30);
	message_add_address(&answer, &addr, 30);
	look_up_with(question, &answer);
	return reaches(host);
}

static void an_alias_counts_for_the_question_except_from_autopath(void)
{
	names_allow(API);
	assert_true(alias_reaches(API, "edge.cdn.net", numbered(1)));
	assert_false(alias_reaches("evil.net", API, numbered(2)));
	assert_true(alias_reaches(API ".shop.svc.Cluster.local", "API.example.com", numbered(3)));
	assert_true(alias_reaches(API ".cluster.local", API, numbered(4)));
	assert_false(alias_reaches(API ".shop.svc.cluster.evil1", API, numbered(5)));
	assert_false(alias_reaches(API ".shop.svc.cluster.local", "api.example.net", numbered(6)));
	assert_false(alias_reaches(API ".shop.svc.cluster.local", "apiXexample.com", numbered(7)));
}

static void a_record_lasts_for_its_ttl_and_the_grace(void)
{
	struct message zero = answer_with(API, "x", 0), chain = answer_for(API);
	struct ip_addr addr = host_named("y");

	names_allow(API);
	look_up_with(API, &zero);
	message_add_alias(&chain, "edge.cdn.net", 20);
	message_add_address(&chain, &addr, 5000);
	look_up_with(API, &chain);
	zero = answer_with(API, numbered(1), 5000);
	look_up_with(API, &zero);
	names_age(90);
	assert_true(reaches("x"));
	names_age(90);
	assert_true(reaches("x")); /* renewed by use */
	assert_false(reaches("y"));
	names_age(110);
	assert_false(reaches("x"));
	assert_true(reaches(numbered(1)));
}

static enum drop connection_goes_on(void)
{
	datapath_advance(rig);
	return send_bytes(FROM_A, "", 0, NULL, "tcp a:7 > x:443 A");
}

static void a_connection_outlives_its_record_but_not_its_pattern(void)
{
	names_allow("*.example.com");
	look_up(API, "x");
	assert_int_equal(send_bytes(FROM_A, "", 0, NULL, "tcp a:7 > x:443 S"), DROP_NONE);
	rig_empty_map("weft_grants");
	assert_false(reaches("x"));
	assert_int_equal(connection_goes_on(), DROP_NONE);
	names_allow("a.net *.example.com *i.example.com");
	assert_int_equal(connection_goes_on(), DROP_NONE);
	names_allow("a.net");
	assert_int_equal(connection_goes_on(), DROP_POLICY_DENIED);
}

static void a_policy_may_come_after_the_lookup(void)
{
	names_allow("");
	rig_endpoint("a", LINK_A, RULE_SET_NONE, RULE_SET_NONE, 0);
	look_up(API, "x");
	look_up("other.example.com", "y");
	assert_int_equal(send_bytes(FROM_A, "", 0, NULL, "tcp a:7 > x:443 S"), DROP_NONE);
	names_allow(API);
	assert_int_equal(connection_goes_on(), DROP_NONE);
	assert_true(reaches("x"));
	assert_false(reaches("y"));
}

static void a_flood_of_other_names_pushes_out_no_allowed_one(void)
{
	char name[64];

	names_allow(API);
	look_up(API, "x");
	for (unsigned int n = 0; n < 1500; n++) {
		snprintf(name, sizeof(name), "n%u.example.org", n);
		look_up(name, n % 2 ? "x" : numbered(n));
	}
	assert_true(reaches("x"));
	assert_in_range(rig_table_entries(TABLE_NAMES), 400, NAME_BUCKETS * GRANT_WAYS);
}

static void beyond_its_quota_a_pod_keeps_its_newest_names(void)
{
	uint64_t evicted = names_counted(NAME_EVICTED);
	char name[64];

	names_allow("*.example.com");
	for (unsigned int n = 0; n < 900; n++) {
		snprintf(name, sizeof(name), "n%u.example.com", n);
		look_up(name, numbered(n));
		assert_true(reaches(numbered(n - n % 16)));
	}
	assert_true(names_counted(NAME_EVICTED) > evicted);
	assert_in_range(rig_table_entries(TABLE_NAMES), 400, NAME_BUCKETS * GRANT_WAYS);
}

static void draw_text(char *out, const char *alphabet, unsigned int *seed)
{
	for (int labels = 1 + rand_r(seed) % 3; labels--; *out++ = labels ? '.' : '\0')
		for (int size = 1 + rand_r(seed) % 3; size--;)
			*out++ = alphabet[rand_r(seed) % strlen(alphabet)];
}

static void the_automaton_agrees_with_the_plain_matcher(void)
{
	unsigned int seed = 1 + frame_family, matched = 0, host = 0;

	for (int round = 0; round < 25; round++) {
		struct kube_name_pattern patterns[4];
		char texts[4][16], words[80] = "", name[16];

		for (int i = 0; i < 4; i++) {
			draw_text(texts[i], "aab-**", &seed);
			patterns[i] = (struct kube_name_pattern){ texts[i], KUBE_NAMES_CILIUM };
			snprintf(words + strlen(words), sizeof(words) - strlen(words), "%s ",
				 texts[i]);
		}
		rig_reset();
		names_allow(words);
		for (int i = 0; i < 20; i++) {
			bool expected;

			draw_text(name, "aaab-", &seed);
			expected = name_patterns_match(patterns, 4, name);
			look_up(name, numbered(++host));
			if (reaches(numbered(host)) != expected)
				fail_msg("%s and %s: expected %d", words, name, expected);
			matched += expected;
		}
	}
	assert_in_range(matched, 50, 450);
}

static void the_longest_name_and_ten_thousand_patterns(void)
{
	static char words[1 << 18];
	char name[NAME_TEXT_MAX + 1] = "";
	size_t size = 0;

	memset(name, 'a', NAME_TEXT_MAX);
	name[63] = name[127] = name[191] = '.';
	for (int i = 0; i < 10000; i++)
		size += sprintf(words + size, i % 2 ? "h%d.ex.com " : "*.z%d.ex.com ", i);
	memcpy(words + size, name, sizeof(name));
	names_allow(words);
	look_up(name, "x");
	look_up("h9999.ex.com", "y");
	look_up("a.z5000.ex.com", numbered(1));
	look_up("z5000.ex.com", numbered(2));
	assert_true(reaches("x") && reaches("y") && reaches(numbered(1)));
	assert_false(reaches(numbered(2)));
}

static const struct scenario scenarios[] = {
	SCENARIO(only_the_address_of_an_allowed_name_is_reached),
	SCENARIO(one_pods_lookup_allows_no_other_pod),
	SCENARIO(an_answer_must_match_a_query),
	SCENARIO(a_server_of_the_pods_choosing_teaches_nothing),
	SCENARIO(a_namespaces_resolver_opens_no_cluster_wide_rule),
	SCENARIO(a_malformed_answer_grants_nothing),
	SCENARIO(a_dot_inside_a_label_is_no_separator),
	SCENARIO(a_truncated_answer_grants_its_whole_records),
	SCENARIO(every_address_of_a_fragmented_answer_counts),
	SCENARIO(fragments_count_in_any_order),
	SCENARIO(a_busy_pods_answers_match_exactly_its_queries),
	SCENARIO(an_alias_counts_for_the_question_except_from_autopath),
	SCENARIO(a_record_lasts_for_its_ttl_and_the_grace),
	SCENARIO(a_connection_outlives_its_record_but_not_its_pattern),
	SCENARIO(a_policy_may_come_after_the_lookup),
	SCENARIO(a_flood_of_other_names_pushes_out_no_allowed_one),
	SCENARIO(beyond_its_quota_a_pod_keeps_its_newest_names),
	SCENARIO(the_automaton_agrees_with_the_plain_matcher),
	SCENARIO(the_longest_name_and_ten_thousand_patterns),
};

int main(void)
{
	return scripts_main("names", NULL, 0, scenarios, ARRAY_SIZE(scenarios));
}
