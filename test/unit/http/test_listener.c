/* The TCP ports for probes and scrapes, on loopback. */
#include <errno.h>
#include <netinet/in.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/http/listener.h"

#include <cmocka.h>

#define CLIENTS_MAX 256

static struct event_base *base;

static void echo_path(const char *path, struct http_listener_reply *reply, void *context)
{
	evbuffer_add_printf(reply->body, "path=%s", path);
}

/* Listens on a port that the kernel has just shown to be free. */
static struct sockaddr_in open_listener(struct http_listener **out)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) }, { 0 } };
	int probe = socket(AF_INET, SOCK_STREAM, 0);
	socklen_t size = sizeof(address);
	char text[32];

	assert_int_equal(bind(probe, (struct sockaddr *)&address, size), 0);
	getsockname(probe, (struct sockaddr *)&address, &size);
	close(probe);
	snprintf(text, sizeof(text), "127.0.0.1:%u", ntohs(address.sin_port));
	assert_int_equal(http_listener_open(out, base, text, echo_path, NULL), 0);
	return address;
}

static int connect_to(const struct sockaddr_in *address)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	assert_int_equal(connect(fd, (const struct sockaddr *)address, sizeof(*address)), 0);
	event_base_loop(base, EVLOOP_NONBLOCK);
	return fd;
}

/* Runs the loop until the server has closed the connection. */
static const char *ask(int fd, const char *request)
{
	uint64_t deadline_ms = monotonic_ms() + 10000;
	static char reply[1024];
	size_t used = 0;
	ssize_t got;

	send(fd, request, strlen(request), MSG_NOSIGNAL);
	do {
		assert_true(monotonic_ms() < deadline_ms);
		event_base_loop(base, EVLOOP_NONBLOCK);
		got = recv(fd, reply + used, sizeof(reply) - 1 - used, MSG_DONTWAIT);
		used += got > 0 ? got : 0;
	} while (got > 0 || (got < 0 && errno == EAGAIN));
	close(fd);
	reply[used] = '\0';
	return reply;
}

static void only_small_reads_are_served(void **state)
{
	AUTO(http_listener_close) struct http_listener *listener = NULL;
	struct sockaddr_in address = open_listener(&listener);
	char large[9000] = "";

	assert_non_null(strstr(ask(connect_to(&address), "GET /a?b HTTP/1.1\r\n\r\n"), "path=/a"));
	assert_null(strstr(ask(connect_to(&address), "HEAD /a HTTP/1.1\r\n\r\n"), "path="));
	assert_non_null(strstr(ask(connect_to(&address), "PUT / HTTP/1.1\r\n\r\n"), "Allow: GET"));
	assert_non_null(strstr(ask(connect_to(&address), "nonsense\n\n"), " 400 "));
	assert_non_null(strstr(ask(connect_to(&address), memset(large, 'a', 8999)), " 400 "));
}

static void the_oldest_idle_client_of_any_listener_is_dropped(void **state)
{
	AUTO(http_listener_close) struct http_listener *first = NULL;
	AUTO(http_listener_close) struct http_listener *second = NULL;
	struct sockaddr_in crowded = open_listener(&first), other = open_listener(&second);
	int idle[CLIENTS_MAX];

	for (size_t i = 0; i < CLIENTS_MAX; i++)
		idle[i] = connect_to(&crowded);
	assert_non_null(strstr(ask(connect_to(&other), "GET / HTTP/1.1\r\n\r\n"), " 200 "));
	assert_string_equal(ask(idle[0], ""), "");
	for (size_t i = 1; i < CLIENTS_MAX; i++)
		assert_non_null(strstr(ask(idle[i], "GET / HTTP/1.1\r\n\r\n"), " 200 "));
}

static void malformed_addresses_are_refused(void **state)
{
	static const char *const addresses[] = {
		"",	  "80",	   "127.0.0.1", "127.0.0.1:0", "127.0.0.1:80x", "127.0.0.1:65536",
		"::1:80", "[::1]", "[::1:80",	"[::1]x:80",   "localhost:80",
	};
	struct http_listener *listener = NULL;

	for (size_t i = 0; i < ARRAY_SIZE(addresses); i++)
		assert_int_equal(http_listener_open(&listener, base, addresses[i], echo_path, NULL),
				 -EINVAL);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(only_small_reads_are_served),
		cmocka_unit_test(the_oldest_idle_client_of_any_listener_is_dropped),
		cmocka_unit_test(malformed_addresses_are_refused),
	};
	int failed;

	base = event_base_new();
	failed = cmocka_run_group_tests(tests, NULL, NULL);
	event_base_free(base);
	return failed;
}
