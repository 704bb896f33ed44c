/* Reading HTTP and TLS from the pieces of a connection. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "lib/base/text.h"
#include "test/unit/flow/conversation.h"

#include <cmocka.h>

#define GET "GET /a HTTP/1.1\r\nHost: web\r\n\r\n"
#define POST "POST /a HTTP/1.1\r\nHost: web\r\n"
#define OK "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
#define GOT "200 GET http://web/a\n"

struct bytes {
	const void *data;
	size_t size;
};

/* The sides speak in turn, the client first, in pieces of one size. Then the connection closes. */
static const struct transcript *read_turns(const struct bytes *turns, size_t count, size_t step)
{
	static struct transcript heard;
	struct payload_reader reader = { .listener = &transcriber, .context = &heard };
	uint64_t sent[2] = {};

	heard.requests[0] = heard.rest[0] = '\0';
	for (size_t turn = 0; turn < count; turn++) {
		for (size_t at = 0, side = turn % 2; at < turns[turn].size; at += step) {
			size_t size = MIN(step, turns[turn].size - at);
			AUTO(free) uint8_t *copy = malloc(size);

			memcpy(copy, (const char *)turns[turn].data + at, size);
			payload_read(&reader,
				     &(struct payload_piece){ side, sent[side], sent[!side], 0,
							      copy, size });
			sent[side] += size;
		}
	}
	payload_close(&reader, sent[0], sent[1]);
	assert_int_equal(payload_memory(&reader), 0);
	return &heard;
}

static struct bytes text(const char *string)
{
	return (struct bytes){ string, string ? strlen(string) : 0 };
}

static const size_t steps[] = { 1, 7, 100000 };

static void messages_end_where_the_standard_says(void **state)
{
	static const struct {
		const char *expected, *turns[4];
	} cases[] = {
		/* clang-format off */
		{ GOT GOT, { GET "\r\n" GET, OK OK } },
		{ GOT, { "GET /a HTTP/1.1\nhOST:web \n\n", "HTTP/1.1 200\nContent-Length:0\n\n" } },
		{ GOT, { GET, "HTTP/1.1 103 Hints\r\nLink: x\r\n\r\n" OK } },
		{ GOT, { GET GET, "HTTP/1.0 200 OK\r\n\r\n" OK } },
		{ GOT, { GET GET, "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip\r\n\r\n" OK } },
		{ GOT GOT, { GET GET, "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, Chunked\r\n\r\n0\r\n\r\n" OK } },
		{ GOT GOT, { GET GET, "HTTP/1.1 200 OK\r\nContent-Length-Of-Old: 5\r\nContent-Length: 0\r\n\r\n" OK } },
		{ "413 POST http://web/a\n", { POST "Content-Length: 99\r\n\r\n" GET, "HTTP/1.1 413 No\r\n\r\n" } },
		{ GOT GOT, { "GET /a HTTP/1.1\r\nHost: web\r\nUpgrade: h2c\r\n\r\n", OK, GET, OK } },
		{ "101 GET http://web/a\nupgrade\n", { GET, "HTTP/1.1 101 Go\r\n\r\n", GET, OK } },
		{ "200 CONNECT http://db:1\nupgrade\n", { "CONNECT db:1 HTTP/1.1\r\n\r\n", OK, GET, OK } },
		{ "upgrade\n", { "CONNECT db:1 HTTP/1.1\r\n\r\n" GET, OK OK } },
		{ "http2\n", { "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" GET } },
		{ "other_protocol\n", { "GET key\r\n" GET } },
		{ "other_protocol\n", { "PING" } },
		{ "other_protocol\n", { "*1\r\n" GET } },
		{ "other_protocol\n", { "", "220 mail\r\n", GET, OK } },
		{ GOT "malformed\n", { GET, OK OK } },
		{ GOT "malformed\n", { GET, OK, "what\r\n" GET, OK } },
		{ "malformed\n", { GET, "HTTP/1.1 2000 OK\r\n\r\n" } },
		{ "malformed\n", { POST "Content-Length: 1\r\nContent-Length: 2\r\n\r\n" } },
		{ "malformed\n", { POST "Host: db\r\n\r\n", OK } },
		{ "malformed\n", { POST " secret\r\n\r\n", OK } },
		{ "malformed\n", { POST "Content-Length: +1\r\n\r\n" } },
		{ "malformed\n", { POST "Content-Length: 18446744073709551616\r\n\r\n" GET } },
		{ "malformed\n", { POST "Content-Length : 30\r\n\r\n" GET } },
		{ "malformed\n", { POST "A: b\r\n Content-Length: 30\r\n\r\n" GET } },
		{ "malformed\n", { POST "Transfer-Encoding: gzip\r\n\r\n" GET } },
		{ "malformed\n", { POST "Transfer-Encoding: chunked\r\nContent-Length: 0\r\n\r\n" GET } },
		{ "malformed\n", { POST "Transfer-Encoding: chunked\r\n\r\n1\r\nab\r\n0\r\n\r\n" } },
		{ "malformed\n", { POST "Transfer-Encoding: chunked\r\n\r\n" GET } },
		/* clang-format on */
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		const char *const *said = cases[i].turns;
		struct bytes turns[] = { text(said[0]), text(said[1]), text(said[2]),
					 text(said[3]) };

		for (size_t s = 0; s < ARRAY_SIZE(steps); s++)
			assert_string_equal(read_turns(turns, 4, steps[s])->rest,
					    cases[i].expected);
	}
}

static void assert_url(const char *target, const char *host, const char *expected)
{
	AUTO(free) char *request = text_printf("GET %s HTTP/1.1\r\nHost: %s\r\n\r\n", target, host);
	AUTO(free) char *line = text_printf("GET %s\n", expected);
	struct bytes turn = text(request);

	for (size_t s = 0; s < ARRAY_SIZE(steps); s++)
		assert_string_equal(read_turns(&turn, 1, steps[s])->requests, line);
}

static void a_url_keeps_only_its_host_and_path(void **state)
{
	AUTO(free) char *long_path = text_printf("/%03000d?secret", 0);
	AUTO(free) char *cut_path = text_printf("http://web/%0199d...", 0);
	AUTO(free) char *long_user = text_printf("http://me:%03000d@web/a?secret", 0);

	assert_url("/a/b?secret", "Web:8080", "http://web:8080/a/b");
	assert_url("/a#secret", "[fd00::1]:80", "http://[fd00::1]:80/a");
	assert_url("/a;jsessionid=secret/b", "web", "http://web/a");
	assert_url("/\x1b[2J\xff\"", "web", "http://web/%1B[2J%FF\"");
	assert_url("/a", "me:secret@web", "http:///a");
	assert_url("/a", "web/?secret", "http:///a");
	assert_url("*", "web", "http://web");
	assert_url("secret", "web", "http://web");
	assert_url("http://me:se@cret@db:81/a?secret", "web", "http://db:81/a");
	assert_url("https://db?secret", "web", "http://db");
	assert_url("http://me:12/secret@db/a", "web", "http://");
	assert_url("http://me:12?secret@db/a", "web", "http://");
	assert_url("http://me:12#secret@db/a", "web", "http://");
	assert_url("http://db:81/a?to=me@web", "web", "http://db:81/a");
	assert_url("/a%3fsig=secret", "web", "http://web/a...");
	assert_url("/a%3Bjsessionid=secret", "web", "http://web/a...");
	assert_url("/a%23secret", "web", "http://web/a...");
	assert_url("/a%20b//c/@d%3", "web", "http://web/a%20b//c/@d%3");
	assert_url("//me:secret@db/a", "web", "http://web//...");
	assert_url("/fetch/http://me:secret@db/a", "web", "http://web/fetch/http://...");
	assert_url("/a HTTP/1.1\rCookie: secret\rVia:", "web", "http://web/a...");
	assert_url("/a\rCookie:secret", "web", "http://web/a...");
	assert_url(long_path, "web", cut_path);
	assert_url(long_user, "web", "http://");
}

#define RANDOM "0123456789abcdef0123456789abcdef"
#define BYTES(literal)                       \
	{                                    \
		literal, sizeof(literal) - 1 \
	}

static void tls_gives_its_name_and_version(void **state)
{
	/* The ClientHello is in two records, and its name comes after a padding extension. */
	static const char named[] = "\x16\3\1\0\3\1\0\0"
				    "\x16\3\1\0\x3e\x3d\3\3" RANDOM "\0\0\2\x13\1\1\0\0\x12"
				    "\0\x15\0\2\0\0\0\0\0\x08\0\6\0\0\3Web";
	static const char bare[] = "\x16\3\1\0\x2d\1\0\0\x29\3\3" RANDOM "\0\0\2\x13\1\1\0";
	static const struct {
		const char *expected;
		struct bytes turns[2];
	} cases[] = {
		{ "TLSv1.3 web\n",
		  { BYTES(named), BYTES("\x16\3\3\0\x32\2\0\0\x2e\3\3" RANDOM
					"\0\x13\1\0\0\6\0\x2b\0\2\3\4" OK) } },
		{ "TLSv1.2 \n",
		  { BYTES(bare), BYTES("\x16\3\3\0\x2a\2\0\0\x26\3\3" RANDOM "\0\x13\1\0") } },
		{ "other web\n",
		  { BYTES(named), BYTES("\x16\3\3\0\x2a\2\0\0\x26\7\7" RANDOM "\0\x13\1\0") } },
		{ " web\n", { BYTES(named), BYTES("\x15\3\3\0\2\2\x28") } },
		{ " web\n", { BYTES(named) } },
		{ "malformed\n", { BYTES("\x16\3\1\0\6\1\0\0\2\3\3") } },
		{ "limit\n", { BYTES("\x16\3\1\0\6\1\1\0\0\3\3") } },
		{ "other_protocol\n", { BYTES("\x16\0\0\0\0") } },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		for (size_t s = 0; s < ARRAY_SIZE(steps); s++)
			assert_string_equal(read_turns(cases[i].turns, 2, steps[s])->rest,
					    cases[i].expected);
}

static void send_piece(const struct payload_piece *piece, void *reader)
{
	payload_read(reader, piece);
}

static void send_most(const struct payload_piece *piece, void *reader)
{
	if (random() % 40)
		payload_read(reader, piece);
}

static void play(const struct conversation *conversation, struct transcript *heard,
		 void (*send)(const struct payload_piece *, void *))
{
	struct payload_reader reader = { .listener = &transcriber, .context = heard };

	conversation_play(conversation, 20 << random() % 10, true, send, &reader);
	payload_close(&reader, conversation->sides[0].size, conversation->sides[1].size);
}

/* What is heard after a loss is the start of the truth, and then the gap. */
static void splits_and_disorder_change_nothing_and_losses_invent_nothing(void **state)
{
	unsigned int gaps = 0;

	for (unsigned int seed = 1; seed <= 400; seed++) {
		struct transcript whole = {}, lossy = {};
		struct conversation conversation;
		char *gap;

		srandom(seed);
		conversation_make(&conversation);
		play(&conversation, &whole, send_piece);
		assert_string_equal(whole.requests, conversation.expected.requests);
		assert_string_equal(whole.rest, conversation.expected.rest);

		play(&conversation, &lossy, send_most);
		/* One lost byte can pass for a FIN, so that what follows it makes no sense. */
		gap = strstr(lossy.rest, "gap\n") ?: strstr(lossy.rest, "malformed\n");
		gaps += gap != NULL;
		assert_memory_equal(lossy.requests, whole.requests, strlen(lossy.requests));
		assert_memory_equal(lossy.rest, whole.rest,
				    gap ? (size_t)(gap - lossy.rest) : strlen(whole.rest) + 1);
		conversation_destroy(&conversation);
	}
	assert_in_range(gaps, 50, 350);
}

static void a_connection_holds_a_bounded_amount(void **state)
{
	struct transcript heard = {};
	struct payload_reader deep = { .listener = &transcriber, .context = &heard }, holed = deep;
	struct payload_piece piece = { .data = (const uint8_t *)GET, .size = strlen(GET) };

	for (; piece.offset < 1000 * piece.size; piece.offset += piece.size) {
		payload_read(&deep, &piece);
		if (piece.offset)
			payload_read(&holed, &piece);
		assert_in_range(payload_memory(&deep) + payload_memory(&holed), 0, 200 << 10);
	}
	assert_string_equal(heard.rest, "limit\ngap\n");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(messages_end_where_the_standard_says),
		cmocka_unit_test(a_url_keeps_only_its_host_and_path),
		cmocka_unit_test(tls_gives_its_name_and_version),
		cmocka_unit_test(splits_and_disorder_change_nothing_and_losses_invent_nothing),
		cmocka_unit_test(a_connection_holds_a_bounded_amount),
	};

	return cmocka_run_group_tests_name("payload", tests, NULL, NULL);
}
