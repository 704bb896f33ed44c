/* The tap's programs: segments go in, and a reader must make the same of what comes out. */
#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <net/ethernet.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "agent/datapath/tap.h"
#include "test/unit/flow/conversation.h"

#include <cmocka.h>

#define SEGMENT_MAX 3000 /* a test's packet must fit in a page */

static struct tap *tap;

static struct connection {
	uint16_t port;
	uint32_t first_seq[2];
	struct payload_reader reader;
	struct transcript heard;
	size_t copied;
} the;

static void on_event(const struct tap_event *event, size_t size, void *context)
{
	const struct payload_piece piece = {
		event->side, event->offset, event->acked, 0, (const uint8_t *)(event + 1), size
	};

	assert_int_equal(event->pod_side, TAP_SERVER);
	assert_int_equal(event->key.tuple.dport, htons(the.port));
	the.copied += size;
	if (size)
		payload_read(&the.reader, &piece);
	else
		payload_close(&the.reader, event->offset, event->acked);
}

/* The pod is the server. A short frame is padded, as a NIC would. */
static void send_segment(const struct payload_piece *piece, uint8_t flags)
{
	const bool side = piece->from_server;
	const uint16_t ports[] = { htons(the.port), htons(80) };
	struct __attribute__((packed)) {
		struct ether_header eth;
		struct iphdr ip;
		struct tcphdr tcp;
		uint8_t data[SEGMENT_MAX];
	} out, frame = {
		.eth.ether_type = htons(ETHERTYPE_IP),
		.ip = { .version = 4,
			.ihl = 5,
			.protocol = IPPROTO_TCP,
			.saddr = side,
			.daddr = !side,
			.tot_len = htons(sizeof(frame.ip) + sizeof(frame.tcp) + piece->size) },
		.tcp = { .th_sport = ports[side],
			 .th_dport = ports[!side],
			 .th_off = 5,
			 .th_flags = flags,
			 .th_seq = htonl(the.first_seq[side] + piece->offset),
			 .th_ack = htonl(the.first_seq[!side] + piece->acked) },
	};
	size_t size = sizeof(frame.eth) + ntohs(frame.ip.tot_len);
	LIBBPF_OPTS(bpf_test_run_opts, run, .data_in = &frame, .data_out = &out,
		    .data_size_in = size < ETH_ZLEN ? ETH_ZLEN : size,
		    .data_size_out = sizeof(out));
	const struct bpf_program *program = bpf_object__find_program_by_name(
		tap_object(tap), side ? "weft_tap_out" : "weft_tap_in");

	if (piece->size)
		memcpy(frame.data, piece->data, piece->size);
	assert_int_equal(bpf_prog_test_run_opts(bpf_program__fd(program), &run), 0);
	assert_int_equal((int)run.retval, -1);
	assert_memory_equal(&out, &frame, size);
	tap_read(tap, TAP_RING_SIZE);
}

static void send_data(const struct payload_piece *piece, void *context)
{
	send_segment(piece, TH_ACK);
}

/* Sequence numbers wrap early in each stream. */
static void prepare(void)
{
	the = (struct connection){ .port = the.port + 1,
				   .first_seq = { -(random() % 5000), -(random() % 5000) },
				   .reader = { .listener = &transcriber, .context = &the.heard } };
}

static void begin(void)
{
	prepare();
	send_segment(&(struct payload_piece){ .from_server = true, .offset = -1 }, TH_SYN | TH_ACK);
}

static void say(bool side, uint64_t offset, const char *text)
{
	send_data(&(struct payload_piece){ .from_server = side,
					   .offset = offset,
					   .data = (const uint8_t *)text,
					   .size = strlen(text) },
		  NULL);
}

static void end(void)
{
	send_segment(&(struct payload_piece){}, TH_RST);
	assert_int_equal(the.reader.protocol, PAYLOAD_DONE);
}

static void leaving_out_bodies_changes_nothing(void **state)
{
	size_t sent = 0, copied = 0;

	for (unsigned int seed = 1; seed <= 400; seed++) {
		struct conversation conversation;

		srandom(seed);
		conversation_make(&conversation);
		begin();
		conversation_play(&conversation, seed % 8 ? SEGMENT_MAX : 700, seed % 2, send_data,
				  NULL);
		end();
		if (strcmp(the.heard.rest, conversation.expected.rest) != 0)
			fail_msg("seed %u gave\n%sand not\n%s", seed, the.heard.rest,
				 conversation.expected.rest);
		assert_string_equal(the.heard.requests, conversation.expected.requests);
		sent += conversation.sides[0].size + conversation.sides[1].size;
		copied += the.copied;
		conversation_destroy(&conversation);
	}
	assert_in_range(copied, 1, sent * 9 / 10);
}

static void a_body_is_not_copied_and_may_exceed_the_sequence_numbers(void **state)
{
	static const char head[] = "HTTP/1.1 200 OK\r\nContent-Length: 5000000000\r\n\r\n";
	char body[1000] = "";
	size_t before;

	memset(body, 'x', sizeof(body) - 1);
	begin();
	say(false, 0, "GET /a HTTP/1.1\r\n\r\nGET /b HTTP/1.1\r\n\r\n");
	say(true, 0, head);
	before = the.copied;
	for (uint64_t at = 0; at < 5000000000; at += 1000000000)
		say(true, strlen(head) + at, body);
	assert_int_equal(the.copied, before);
	say(true, strlen(head) + 5000000000, "HTTP/1.1 204 None\r\n\r\n");
	end();
	assert_string_equal(the.heard.rest, "200 GET http:///a\n204 GET http:///b\n");
}

static void a_connection_without_its_start_is_counted_once_and_not_copied(void **state)
{
	prepare();
	say(false, 0, "GET /a HTTP/1.1\r\n\r\n");
	say(true, 0, "HTTP/1.1 204 None\r\n\r\n");
	assert_int_equal(the.copied, 0);
	assert_int_equal(tap_counters(tap)->midstream, 1);
}

static int open_tap(void **state)
{
	return tap_open(&tap, on_event, NULL);
}

static int close_tap(void **state)
{
	tap_close(tap);
	return 0;
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(leaving_out_bodies_changes_nothing),
		cmocka_unit_test(a_body_is_not_copied_and_may_exceed_the_sequence_numbers),
		cmocka_unit_test(a_connection_without_its_start_is_counted_once_and_not_copied),
	};

	return cmocka_run_group_tests_name("tap", tests, open_tap, close_tap);
}
