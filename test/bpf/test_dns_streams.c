/* DNS over TCP, and the filter on the names that a pod may ask for. */
#include <linux/pkt_cls.h>
#include <netinet/in.h>
#include <string.h>

#include "test/bpf/names.h"

#define API "api.example.com"
#define SECRET "secret.evil.net"
#define FIRST 1001 /* both ends' first byte */

static int port = 6000;

static void connect_to_resolver(void)
{
	port++;
	assert_int_equal(send_bytes(FROM_A, "", 0, NULL, "tcp a:%d > svc:53 S", port), 0);
	assert_int_equal(send_bytes(FROM_N2, "", 0, NULL, "tcp c:53 > a:%d S A", port), 0);
	assert_int_equal(send_bytes(FROM_A, "", 0, NULL, "tcp a:%d > svc:53 A", port), 0);
}

/* Both send the part of a stream from `start` to `end`. */
static enum drop resolver_sends(const struct message *stream, size_t start, size_t end)
{
	return send_bytes(FROM_N2, stream->bytes + start, end - start, NULL,
			  "tcp c:53 > a:%d A seq=%zu", port, FIRST + start);
}

static enum drop pod_sends(const struct message *stream, size_t start, size_t end)
{
	return send_bytes(FROM_A, stream->bytes + start, end - start, NULL,
			  "tcp a:%d > svc:53 A seq=%zu", port, FIRST + start);
}

static void add_answer(struct message *stream, const char *name, const char *host)
{
	struct message answer = answer_for(name);
	struct ip_addr addr = host_named(host);

	message_add_alias(&answer, "edge.cdn.net", 30);
	message_add_address(&answer, &addr, 30);
	stream_add(stream, &answer);
}

static void add_query(struct message *stream, const char *name)
{
	struct message query = query_for(name);

	stream_add(stream, &query);
}

static void answers_may_be_cut_at_any_byte(void)
{
	struct message stream = {};

	names_allow(API);
	add_answer(&stream, "other.example.com", "y");
	add_answer(&stream, API, "x");
	for (size_t cut = 1; cut < stream.size; cut++) {
		rig_empty_map("weft_grants");
		connect_to_resolver();
		assert_int_equal(resolver_sends(&stream, 0, cut), DROP_NONE);
		assert_false(reaches("x"));
		assert_int_equal(resolver_sends(&stream, cut, stream.size), DROP_NONE);
		assert_true(reaches("x"));
		assert_false(reaches("y"));
	}
}

static void a_records_data_is_never_taken_for_a_message(void)
{
	struct message forged = {}, answer = answer_for("evil.net"), stream = {};
	size_t cut;

	names_allow(API);
	add_answer(&forged, API, "x");
	message_add(&answer, 16, 30, forged.bytes, forged.size);
	stream_add(&stream, &answer);
	cut = stream.size - forged.size;
	connect_to_resolver();
	assert_int_equal(resolver_sends(&stream, cut, stream.size), DROP_DNS_UNREADABLE);
	assert_int_equal(resolver_sends(&stream, 0, cut), DROP_NONE);
	assert_int_equal(resolver_sends(&stream, cut, stream.size), DROP_NONE);
	assert_int_equal(resolver_sends(&stream, cut, stream.size), DROP_NONE);
	assert_false(reaches("x"));

	/* A retransmission may bring new bytes along. */
	add_answer(&stream, API, "y");
	assert_int_equal(resolver_sends(&stream, cut, stream.size), DROP_NONE);
	assert_true(reaches("y"));
	assert_false(reaches("x"));
}

/* One backend's sequence numbers say nothing of where another's messages start. */
static void a_stream_is_not_taken_for_that_of_another_backend(void)
{
	struct message stream = {};

	names_allow(API);
	add_answer(&stream, API, "x");
	connect_to_resolver();
	rig_empty_map("weft_conns");
	rig_service("svc", 53, IPPROTO_TCP, "d:53", (struct frontend_value){});
	assert_int_equal(send_bytes(FROM_A, "", 0, NULL, "tcp a:%d > svc:53 S", port), 0);
	assert_int_equal(
		send_bytes(FROM_N2, stream.bytes, stream.size, NULL, "tcp d:53 > a:%d A", port), 0);
	assert_false(reaches("x"));
}

static void a_stream_does_not_outlast_a_reset_or_a_fragment(void)
{
	const char *const endings[] = { "R", "A first cut=24" };
	struct message stream = {};

	names_allow(API);
	add_answer(&stream, API, "x");
	for (size_t i = 0; i < ARRAY_SIZE(endings); i++) {
		connect_to_resolver();
		assert_int_equal(send_bytes(FROM_A, stream.bytes, 16 * i, NULL,
					    "tcp a:%d > svc:53 %s", port, endings[i]),
				 DROP_NONE);
		resolver_sends(&stream, 0, stream.size);
		assert_false(reaches("x"));
	}
}

/*
 * With SYN cookies, a resolver honours both of two handshakes. The pod completes the first, before
 * or after the answer to the second, which starts `shift` bytes later.
 */
static void complete_an_earlier_handshake(size_t shift, bool at_once)
{
	port++;
	send_bytes(FROM_A, "", 0, NULL, "tcp a:%d > svc:53 S", port);
	send_bytes(FROM_N2, "", 0, NULL, "tcp c:53 > a:%d S A", port);
	send_bytes(FROM_A, "", 0, NULL, "tcp a:%d > svc:53 R", port);
	send_bytes(FROM_A, "", 0, NULL, "tcp a:%d > svc:53 S seq=%zu", port, 1000 + shift);
	if (at_once)
		send_bytes(FROM_A, "", 0, NULL, "tcp a:%d > svc:53 A", port);
	send_bytes(FROM_N2, "", 0, NULL, "tcp c:53 > a:%d S A seq=%zu ack=%zu", port, 1000 + shift,
		   FIRST + shift);
	if (!at_once)
		send_bytes(FROM_A, "", 0, NULL, "tcp a:%d > svc:53 A", port);
}

static void a_second_handshake_does_not_move_the_start_of_answers(void)
{
	struct message forged = {}, answer = answer_for("evil.net"), stream = {};

	names_allow(API);
	add_answer(&forged, API, "x");
	message_add(&answer, 16, 30, forged.bytes, forged.size);
	stream_add(&stream, &answer);
	for (int at_once = 0; at_once < 2; at_once++) {
		complete_an_earlier_handshake(stream.size - forged.size, at_once);
		resolver_sends(&stream, 0, stream.size);
		assert_false(reaches("x"));
	}
}

static void a_second_handshake_does_not_move_the_start_of_queries(void)
{
	struct message stream = {};

	names_allow(API);
	names_filter(API);
	add_query(&stream, API);
	for (int at_once = 0; at_once < 2; at_once++) {
		complete_an_earlier_handshake(9, at_once);
		assert_int_equal(send_bytes(FROM_A, stream.bytes, stream.size, NULL,
					    "tcp a:%d > svc:53 A seq=1010 ack=1010", port),
				 DROP_DNS_UNREADABLE);
	}
}

/* The pod has not yet seen the first answer when it asks again. */
static void a_query_may_cross_an_answer(void)
{
	struct message queries = {}, answers = {};
	size_t asked, answered;

	names_allow(API);
	names_filter(API);
	add_query(&queries, API);
	add_answer(&answers, API, "x");
	asked = queries.size;
	answered = answers.size;
	add_query(&queries, API);
	add_answer(&answers, API, "y");
	connect_to_resolver();
	assert_int_equal(pod_sends(&queries, 0, asked), DROP_NONE);
	assert_int_equal(resolver_sends(&answers, 0, answered), DROP_NONE);
	assert_int_equal(pod_sends(&queries, asked, queries.size), DROP_NONE);
	assert_int_equal(resolver_sends(&answers, answered, answers.size), DROP_NONE);
	assert_true(reaches("x") && reaches("y"));
}

static void a_pod_without_rules_by_name_loses_nothing_that_is_unreadable(void)
{
	struct message junk = { 40, { 0xff, 0xff, 0xff, 0xff } };

	names_allow("");
	for (int lost = 0; lost < 2; lost++) {
		connect_to_resolver();
		if (lost)
			rig_empty_map("weft_streams");
		assert_int_equal(pod_sends(&junk, 20, 40), DROP_NONE);
		assert_int_equal(resolver_sends(&junk, 20, 40), DROP_NONE);
		assert_int_equal(resolver_sends(&junk, 0, 30), DROP_NONE);
		assert_int_equal(send_bytes(FROM_A, junk.bytes, junk.size, NULL,
					    "tcp a:%d > svc:53 U A ack=5", port),
				 DROP_NONE);
	}
	assert_int_equal(send_bytes(FROM_A, junk.bytes, junk.size, NULL, "udp a:5 > svc:53"), 0);
	assert_int_equal(send_bytes(FROM_N2, junk.bytes, junk.size, NULL, "udp c:53 > a:5"), 0);
}

static void a_client_whose_stream_was_lost_is_told_to_connect_again(void)
{
	struct message stream = {};
	struct frame reply;

	names_allow(API);
	add_query(&stream, API);
	connect_to_resolver();
	assert_int_equal(pod_sends(&stream, 0, 2), DROP_NONE);
	rig_empty_map("weft_streams");
	assert_int_equal(send_bytes(FROM_A, stream.bytes + 2, stream.size - 2, &reply,
				    "tcp a:%d > svc:53 A seq=1003", port),
			 DROP_DNS_UNREADABLE);
	assert_int_equal(reply.bytes[reply.l4_off + 13], TCP_RST);
}

static void a_stream_ends_with_its_connection(void)
{
	names_allow(API);
	connect_to_resolver();
	assert_int_equal(rig_table_entries(TABLE_STREAMS), 1);
	send_bytes(FROM_N2, "", 0, NULL, "tcp c:53 > a:%d F A", port);
	assert_int_equal(rig_table_entries(TABLE_STREAMS), 0);
	for (int i = 0; i < 200; i++)
		connect_to_resolver();
	assert_in_range(rig_table_entries(TABLE_STREAMS), 100, STREAM_BUCKETS * GRANT_WAYS);
}

static void assert_frame_is(const struct frame *actual, const char *description,
			    const struct message *payload)
{
	struct frame expected;

	frame_build_with(&expected, description, payload->bytes, payload->size);
	assert_int_equal(actual->size, expected.size);
	assert_memory_equal(actual->bytes + ETHERNET_SIZE, expected.bytes + ETHERNET_SIZE,
			    expected.size - ETHERNET_SIZE);
}

static struct message nxdomain_for(const char *name)
{
	struct message answer = answer_for(name);

	answer.bytes[3] |= 3;
	return answer;
}

static void a_refused_query_is_answered_with_nxdomain(void)
{
	struct message query = query_for(SECRET), answer = nxdomain_for(SECRET);
	struct frame reply;

	names_allow(API);
	names_filter("*.example.com");
	assert_int_equal(send_bytes(FROM_A, query.bytes, query.size, &reply, "udp a:5000 > svc:53"),
			 DROP_DNS_QUERY_DENIED);
	assert_frame_is(&reply, "udp svc:53 > a:5000", &answer);
	assert_int_equal(send_bytes(FROM_A, query.bytes, query.size, NULL, "udp a:5000 > c:5353"),
			 DROP_DNS_QUERY_DENIED);
	look_up("API.example.com", "x");
	assert_true(reaches("x"));
}

static void refused_queries_over_tcp_are_answered_too(void)
{
	struct message queries = {}, answers = {}, answer = nxdomain_for(SECRET);
	struct frame reply;

	names_allow(API);
	names_filter(API);
	for (int i = 0; i < 2; i++) {
		add_query(&queries, SECRET);
		stream_add(&answers, &answer);
	}
	port = 6999;
	connect_to_resolver();
	assert_int_equal(send_bytes(FROM_A, queries.bytes, queries.size, &reply,
				    "tcp a:7000 > svc:53 A ack=1001"),
			 DROP_DNS_QUERY_DENIED);
	assert_int_equal(queries.size, 70);
	assert_frame_is(&reply, "tcp svc:53 > a:7000 F P A seq=1001 ack=1071", &answers);
}

static void no_datagram_gets_past_the_filter_unread(void)
{
	struct message query = query_for(API), changed;
	struct frame frame;

	names_allow(API);
	names_filter(API);
	assert_int_equal(
		send_bytes(FROM_A, query.bytes, query.size, NULL, "udp a:5 > c:53 first cut=24"),
		DROP_DNS_UNREADABLE);
	assert_int_equal(
		send_bytes(FROM_A, query.bytes, query.size, NULL, "udp a:5 > c:53 later cut=24"),
		DROP_DNS_UNREADABLE);
	/* A response, an update, two questions, and a pointer in place of the name. */
	for (int i = 0; i < 4; i++) {
		changed = query;
		changed.bytes[(int[]){ 2, 2, 5, 12 }[i]] = (int[]){ 0x80, 5 << 3, 2, 0xc0 }[i];
		assert_int_equal(
			send_bytes(FROM_A, changed.bytes, changed.size, NULL, "udp a:5 > c:53"),
			DROP_DNS_UNREADABLE);
	}
	frame_build_with(&frame, "udp a:5 > c:53", query.bytes, query.size);
	assert_int_equal(step_send_frame(FROM_A, &frame, query.size), TC_ACT_SHOT);
}

static void no_cut_of_a_stream_gets_a_name_past_the_filter(void)
{
	struct message stream = {};
	size_t allowed;

	names_allow(API);
	names_filter(API);
	add_query(&stream, API);
	allowed = stream.size;
	add_query(&stream, SECRET);
	for (size_t cut = 1; cut < stream.size; cut++) {
		connect_to_resolver();
		assert_int_equal(pod_sends(&stream, 0, cut), DROP_NONE);
		assert_int_equal(pod_sends(&stream, cut, stream.size), DROP_DNS_QUERY_DENIED);
		assert_int_equal(pod_sends(&stream, cut, stream.size), DROP_DNS_UNREADABLE);
	}
	connect_to_resolver();
	for (size_t at = 0; at < allowed; at++)
		assert_int_equal(pod_sends(&stream, at, at + 1), DROP_NONE);
}

static void only_an_exact_retransmission_passes_the_filter(void)
{
	struct message stream = {}, other = {};

	names_allow(API);
	names_filter(API);
	add_query(&stream, API);
	add_query(&other, "api.evil123.net");
	assert_int_equal(stream.size, other.size);
	connect_to_resolver();
	assert_int_equal(pod_sends(&stream, 2, stream.size), DROP_DNS_UNREADABLE);
	assert_int_equal(pod_sends(&stream, 0, stream.size), DROP_NONE);
	assert_int_equal(pod_sends(&stream, 0, stream.size), DROP_NONE);
	assert_int_equal(pod_sends(&other, 0, other.size), DROP_DNS_UNREADABLE);

	/* A second SYN must not move the boundaries of messages. */
	connect_to_resolver();
	send_bytes(FROM_A, "", 0, NULL, "tcp a:%d > svc:53 S seq=2000", port);
	assert_int_equal(send_bytes(FROM_A, stream.bytes, stream.size, NULL,
				    "tcp a:%d > svc:53 A seq=2001", port),
			 DROP_DNS_UNREADABLE);
	assert_int_equal(
		send_bytes(FROM_A, stream.bytes, stream.size, NULL, "tcp a:%d > svc:53 U A", port),
		DROP_DNS_UNREADABLE);
	assert_int_equal(send_bytes(FROM_A, other.bytes, other.size, NULL, "tcp a:9 > svc:53 S"),
			 DROP_DNS_UNREADABLE);
}

static void a_filter_applies_to_a_connection_that_is_already_open(void)
{
	struct message stream = {};
	size_t first;

	names_allow(API);
	add_query(&stream, API);
	first = stream.size;
	add_query(&stream, SECRET);
	connect_to_resolver();
	assert_int_equal(pod_sends(&stream, 0, first), DROP_NONE);
	names_filter(API);
	assert_int_equal(pod_sends(&stream, first, stream.size), DROP_DNS_UNREADABLE);
}

static const struct scenario scenarios[] = {
	SCENARIO(answers_may_be_cut_at_any_byte),
	SCENARIO(a_records_data_is_never_taken_for_a_message),
	SCENARIO(a_stream_is_not_taken_for_that_of_another_backend),
	SCENARIO(a_stream_does_not_outlast_a_reset_or_a_fragment),
	SCENARIO(a_second_handshake_does_not_move_the_start_of_answers),
	SCENARIO(a_second_handshake_does_not_move_the_start_of_queries),
	SCENARIO(a_query_may_cross_an_answer),
	SCENARIO(a_pod_without_rules_by_name_loses_nothing_that_is_unreadable),
	SCENARIO(a_client_whose_stream_was_lost_is_told_to_connect_again),
	SCENARIO(a_stream_ends_with_its_connection),
	SCENARIO(a_refused_query_is_answered_with_nxdomain),
	SCENARIO(refused_queries_over_tcp_are_answered_too),
	SCENARIO(no_datagram_gets_past_the_filter_unread),
	SCENARIO(no_cut_of_a_stream_gets_a_name_past_the_filter),
	SCENARIO(only_an_exact_retransmission_passes_the_filter),
	SCENARIO(a_filter_applies_to_a_connection_that_is_already_open),
};

int main(void)
{
	return scripts_main("dns streams", NULL, 0, scenarios, ARRAY_SIZE(scenarios));
}
