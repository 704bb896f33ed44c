/* The client of the agent's socket, against a server that sends fixed bytes. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include "lib/http/unix_client.h"

#include <cmocka.h>

/* A byte at a time, so that every boundary is met. With no text it holds the connection open. */
static void serve(int listener, const char *text)
{
	int fd = accept(listener, NULL, NULL);
	char request[1024];

	for (; text && *text; text++)
		send(fd, text, 1, MSG_NOSIGNAL);
	if (text)
		shutdown(fd, SHUT_WR);
	while (recv(fd, request, sizeof(request), 0) > 0)
		continue;
	_exit(0);
}

static int call_server(const char *text, struct http_reply **reply)
{
	AUTO(close) int listener = socket(AF_UNIX, SOCK_STREAM, 0);
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	const struct http_request request = {
		.socket_path = address.sun_path,
		.target = "/v1/x",
		.timeout_ms = text ? 60000 : 50,
	};
	char dir[] = "/tmp/weft-http-XXXXXX";
	pid_t server;
	int err;

	assert_non_null(mkdtemp(dir));
	snprintf(address.sun_path, sizeof(address.sun_path), "%s/socket", dir);
	assert_int_equal(http_call(&request, reply), -ENOENT);
	assert_int_equal(bind(listener, (struct sockaddr *)&address, sizeof(address)), 0);
	assert_int_equal(http_call(&request, reply), -ECONNREFUSED);
	assert_int_equal(listen(listener, 1), 0);

	server = fork();
	if (server == 0)
		serve(listener, text);
	err = http_call(&request, reply);
	waitpid(server, NULL, 0);
	unlink(address.sun_path);
	rmdir(dir);
	return err;
}

static void each_framing_yields_the_body(void **state)
{
	static const char *const replies[] = {
		"HTTP/1.1 503 Busy\r\ncontent-length: 5\r\n\r\nhello, and more",
		"HTTP/1.0 503 Busy\r\n\r\nhello",
	};

	for (size_t i = 0; i < ARRAY_SIZE(replies); i++) {
		AUTO(free) struct http_reply *reply = NULL;

		assert_int_equal(call_server(replies[i], &reply), 0);
		assert_int_equal(reply->status, 503);
		assert_string_equal(reply->body, "hello");
	}
}

static void each_fault_has_its_error(void **state)
{
	static const struct {
		const char *reply;
		int error;
	} cases[] = {
		{ NULL, -ETIMEDOUT },
		{ "", -ECONNRESET },
		{ "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nshort", -ECONNRESET },
		{ "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n", -EPROTO },
		{ "SSH-2.0-OpenSSH\r\n", -EPROTO },
		{ "HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n", -EPROTO },
		{ "HTTP/1.1 200 OK\r\nContent-Length: 999999999999\r\n\r\n", -EMSGSIZE },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct http_reply *reply = NULL;

		assert_int_equal(call_server(cases[i].reply, &reply), cases[i].error);
		assert_null(reply);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(each_framing_yields_the_body),
		cmocka_unit_test(each_fault_has_its_error),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
