/* The agent's socket, with clients that are slow, rude or gone. */
#include <errno.h>
#include <event2/event.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "agent/core/api.h"

#include <cmocka.h>

#define DEADLINE_MS 20000

static struct {
	char dir[32];
	struct sockaddr_un address;
	struct event_base *base;
	struct api *api;
	struct api_request *held;
	int gone, drained;
} server;

static int add_parameter(const char *name, const char *value, void *object)
{
	cJSON_AddStringToObject(object, name, value);
	return 0;
}

static void echo(struct api_request *request, void *context)
{
	cJSON *reply =
		api_body(request) ? cJSON_Duplicate(api_body(request), true) : cJSON_CreateObject();

	api_query_each(request, add_parameter, reply);
	api_reply(request, API_OK, reply);
}

static void on_gone(void *context)
{
	server.gone++;
}

static void on_drained(void *context)
{
	server.drained++;
}

static void hold(struct api_request *request, void *context)
{
	server.held = request;
	if (api_query(request, "stream"))
		api_stream_start(request, API_JSON_LINES, on_gone, NULL);
	else
		api_defer(request, on_gone, NULL);
}

static int start(void **state)
{
	memset(&server, 0, sizeof(server));
	snprintf(server.dir, sizeof(server.dir), "/tmp/weft-api-XXXXXX");
	server.address.sun_family = AF_UNIX;
	snprintf(server.address.sun_path, sizeof(server.address.sun_path), "%s/socket",
		 mkdtemp(server.dir));
	server.base = event_base_new();
	return api_open(&server.api, server.base, server.address.sun_path) ||
	       api_route(server.api, API_POST, "/echo", echo, NULL) ||
	       api_route(server.api, API_GET, "/hold", hold, NULL);
}

static int stop(void **state)
{
	api_close(server.api);
	event_base_loop(server.base, EVLOOP_NONBLOCK);
	event_base_free(server.base);
	return rmdir(server.dir);
}

#define RUN_UNTIL(condition)                                               \
	for (uint64_t end = monotonic_ms() + DEADLINE_MS; !(condition);) { \
		assert_true(monotonic_ms() < end);                         \
		event_base_loop(server.base, EVLOOP_NONBLOCK);             \
	}

static int call(const char *text)
{
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);

	assert_int_equal(connect(fd, (struct sockaddr *)&server.address, sizeof(server.address)),
			 0);
	assert_int_equal(write(fd, text, strlen(text)), strlen(text));
	return fd;
}

static bool read_some(int fd, FILE *out)
{
	char chunk[1 << 16];
	ssize_t size = recv(fd, chunk, sizeof(chunk), MSG_DONTWAIT);

	if (size > 0)
		fwrite(chunk, 1, (size_t)size, out);
	return size == 0 || (size < 0 && errno != EAGAIN);
}

/* Reads to the end, and closes. */
static char *answer(int fd)
{
	char *text = NULL;
	size_t size;
	FILE *out = open_memstream(&text, &size);

	RUN_UNTIL(read_some(fd, out));
	fclose(out);
	close(fd);
	return text;
}

static void assert_answer(int fd, const char *code, const char *body)
{
	AUTO(free) char *text = answer(fd);

	if (strncmp(text + strlen("HTTP/1.1 "), code, 3) != 0 || !strstr(text, body))
		fail_msg("expected %s with %s, not: %s", code, body, text);
}

static void each_request_gets_the_answer_that_fits(void **state)
{
	static const char *const cases[][3] = {
		{ "POST /echo?a=1%262&b&a=x+y HTTP/1.1\r\n\r\n", "200",
		  "{\"a\":\"1&2\",\"b\":\"\",\"a\":\"x y\"}" },
		{ "POST /echo HTTP/1.0\ncontent-length:  7 \n\n{\"a\":1}", "200", "{\"a\":1}" },
		{ "POST /echo HTTP/1.1\r\nContent-Length: 2\r\n\r\n{]", "400", "not JSON" },
		{ "POST /echo HTTP/1.1\r\nContent-Length: -1\r\n\r\n", "400", "error" },
		{ "POST /echo HTTP/1.1\r\nContent-Length: 4194305\r\n\r\n", "413", "exceeds" },
		{ "POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n", "411", "length" },
		{ "POST /echo?a=%00 HTTP/1.1\r\n\r\n", "400", "query" },
		{ "GET /echo HTTP/1.1\r\n\r\n", "405", "/echo does not take GET" },
		{ "GET /\"x HTTP/1.1\r\n\r\n", "404", "has no /\\\"x" },
		{ "hello\n\n", "400", "HTTP/1.1" },
		{ "\n\n", "400", "HTTP/1.1" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		assert_answer(call(cases[i][0]), cases[i][1], cases[i][2]);
}

static void endless_headers_are_refused(void **state)
{
	AUTO(free) char *text = calloc(1, API_HEADERS_MAX + 2);

	assert_answer(call(memset(text, 'a', API_HEADERS_MAX + 1)), "431", "exceed");
}

static void a_request_may_come_a_byte_at_a_time(void **state)
{
	int fd = call("");

	for (const char *at = "POST /echo HTTP/1.1\r\nContent-Length: 3\r\n\r\n[1]"; *at; at++) {
		assert_int_equal(write(fd, at, 1), 1);
		event_base_loop(server.base, EVLOOP_NONBLOCK);
	}
	assert_answer(fd, "200", "[1]");
}

static void only_the_owner_can_open_the_socket(void **state)
{
	struct stat file;

	assert_int_equal(stat(server.address.sun_path, &file), 0);
	assert_int_equal(file.st_mode & 0777, 0600);
}

static void a_deferred_request_is_answered_later_or_reported_gone(void **state)
{
	int fd = call("GET /hold HTTP/1.1\r\n\r\n");

	RUN_UNTIL(server.held);
	api_reply_error(take(server.held), API_UNAVAILABLE, "not %s", "yet");
	assert_answer(fd, "503", "{\"error\":\"not yet\"}");
	assert_int_equal(server.gone, 0);

	fd = call("GET /hold HTTP/1.1\r\n\r\n");
	RUN_UNTIL(server.held);
	close(fd);
	RUN_UNTIL(server.gone == 1);
}

static void a_slow_reader_congests_its_stream_and_loses_nothing_accepted(void **state)
{
	int fd = call("GET /hold?stream HTTP/1.1\r\n\r\n");
	AUTO(free) char *text = NULL;
	char chunk[4096];
	size_t accepted = 0;

	RUN_UNTIL(server.held);
	memset(chunk, 'x', sizeof(chunk));
	while (api_stream_write(server.held, chunk, sizeof(chunk)) == 0) {
		accepted += sizeof(chunk);
		assert_true(accepted < 16 * API_STREAM_BUFFER_MAX);
		event_base_loop(server.base, EVLOOP_NONBLOCK);
	}
	api_stream_end(server.held);

	text = answer(fd);
	assert_int_equal(strlen(strstr(text, "\r\n\r\n") + 4), accepted);
	assert_int_equal(server.gone, 0);
}

static void a_stream_ends_even_with_nothing_left_to_send(void **state)
{
	int fd = call("GET /hold?stream HTTP/1.1\r\n\r\n");

	RUN_UNTIL(server.held);
	api_stream_on_drained(server.held, on_drained);
	assert_int_equal(api_stream_write(server.held, "[]\n", 3), 0);
	RUN_UNTIL(server.drained);
	api_stream_end(server.held);
	assert_answer(fd, "200", "\r\n\r\n[]\n");
}

static void closing_tells_open_requests_and_delivers_ended_ones(void **state)
{
	int waiting = call("GET /hold HTTP/1.1\r\n\r\n");
	int answered;

	RUN_UNTIL(take(server.held));
	answered = call("GET /hold HTTP/1.1\r\n\r\n");
	RUN_UNTIL(server.held);
	api_reply(server.held, API_OK, cJSON_CreateTrue());
	api_close(take(server.api));
	assert_int_equal(server.gone, 1);
	assert_answer(answered, "200", "true");
	close(waiting);
}

#define API_TEST(test) cmocka_unit_test_setup_teardown(test, start, stop)

int main(void)
{
	const struct CMUnitTest tests[] = {
		API_TEST(each_request_gets_the_answer_that_fits),
		API_TEST(endless_headers_are_refused),
		API_TEST(a_request_may_come_a_byte_at_a_time),
		API_TEST(only_the_owner_can_open_the_socket),
		API_TEST(a_deferred_request_is_answered_later_or_reported_gone),
		API_TEST(a_slow_reader_congests_its_stream_and_loses_nothing_accepted),
		API_TEST(a_stream_ends_even_with_nothing_left_to_send),
		API_TEST(closing_tells_open_requests_and_delivers_ended_ones),
	};

	signal(SIGPIPE, SIG_IGN);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
