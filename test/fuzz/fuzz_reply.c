/* The agent's replies, as the plugin and the CLI read them from a socket of this target's own. */
#include <pthread.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include "lib/http/unix_client.h"
#include "test/fuzz/fuzz.h"

static struct sockaddr_un address = { .sun_family = AF_UNIX };
static char folder[] = "/tmp/weft-fuzz-XXXXXX";
static int listener = -1;
static const uint8_t *answer;
static size_t answer_size;

static void clean_up(void)
{
	unlink(address.sun_path);
	rmdir(folder);
}

static void listen_once(void)
{
	if (listener >= 0)
		return;
	listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	snprintf(address.sun_path, sizeof(address.sun_path), "%s/socket", mkdtemp(folder));
	if (bind(listener, &address, sizeof(address)) || listen(listener, 1) || atexit(clean_up))
		abort();
}

static void *serve(void *unused)
{
	AUTO(close) int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
	char request[512];

	send(fd, answer, answer_size, MSG_NOSIGNAL);
	shutdown(fd, SHUT_WR);
	while (read(fd, request, sizeof(request)) > 0)
		continue;
	return NULL;
}

static int receive(const char *data, size_t size, void *context)
{
	assert(memmem(answer, answer_size, data, size));
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct http_request request = { .socket_path = address.sun_path,
					.target = "/",
					.timeout_ms = 5000,
					.receive = size % 2 ? receive : NULL };
	AUTO(free) struct http_reply *reply = NULL;
	pthread_t server;

	listen_once();
	answer = data;
	answer_size = size;
	if (pthread_create(&server, NULL, serve, NULL))
		abort();
	if (http_call(&request, &reply) == 0)
		assert(reply->size <= size && !reply->body[reply->size]);
	pthread_join(server, NULL);
	return 0;
}
