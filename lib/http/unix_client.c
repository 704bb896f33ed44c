#include "lib/http/unix_client.h"

#include <errno.h>
#include <poll.h>
#include <stdbool.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "lib/base/array.h"
#include "lib/base/text.h"

#define BUFFER_SIZE 16384 /* also the longest line */
#define HEADERS_MAX 100
#define NO_DEADLINE UINT64_MAX
#define UNTIL_CLOSED INT64_MAX

struct call {
	const struct http_request *request;
	int fd;
	uint64_t deadline_ms;
	int64_t length;		  /* of what remains of the body */
	struct http_reply *reply; /* an array of bytes, which grows with the body */
	size_t start;		  /* the unread part of the buffer */
	size_t end;
	char buffer[BUFFER_SIZE];
};

static int wait_for(const struct call *call, short events)
{
	struct pollfd waited = { .fd = call->fd, .events = events };
	uint64_t now_ms = monotonic_ms();
	int ready;

	if (now_ms >= call->deadline_ms)
		return -ETIMEDOUT;
	ready = poll(&waited, 1,
		     call->deadline_ms == NO_DEADLINE ? -1 : (int)(call->deadline_ms - now_ms));
	if (ready < 0)
		return -errno;
	return ready ? 0 : -ETIMEDOUT;
}

static int connect_to(int fd, const struct http_request *request)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	size_t length = strlen(request->socket_path);
	/* Bounds the wait for room in a full backlog, which poll() cannot wait for. */
	const struct timeval timeout = { .tv_sec = request->timeout_ms / 1000,
					 .tv_usec = request->timeout_ms % 1000 * 1000L + 1 };

	if (length >= sizeof(address.sun_path))
		return -ENAMETOOLONG;
	memcpy(address.sun_path, request->socket_path, length);
	if (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) ||
	    connect(fd, (const struct sockaddr *)&address, sizeof(address)))
		return errno == EAGAIN ? -ETIMEDOUT : -errno;
	return 0;
}

static int send_request(const struct call *call)
{
	const struct http_request *request = call->request;
	const char *body = request->body ?: "";
	AUTO(free) char *text = NULL;

	if (strpbrk(request->target, " \r\n"))
		return -EINVAL;
	text = text_printf("%s %s HTTP/1.1\r\nHost: weftd\r\nConnection: close\r\n%s"
			   "Content-Length: %zu\r\n\r\n%s",
			   request->method ?: "GET", request->target,
			   request->body ? "Content-Type: application/json\r\n" : "", strlen(body),
			   body);
	if (!text)
		return -ENOMEM;
	for (size_t done = 0, size = strlen(text); done < size;) {
		ssize_t sent =
			send(call->fd, text + done, size - done, MSG_NOSIGNAL | MSG_DONTWAIT);
		int err = 0;

		if (sent >= 0)
			done += sent;
		else if (errno == EPIPE)
			return 0; /* the server may have said why before it hung up */
		else
			err = errno == EAGAIN ? wait_for(call, POLLOUT) : -errno;
		if (err)
			return err;
	}
	return 0;
}

/* Adds at least one byte to the buffer. -ENODATA if the server has closed. */
static int fill(struct call *call)
{
	ssize_t size;
	int err;

	memmove(call->buffer, call->buffer + call->start, call->end - call->start);
	call->end -= call->start;
	call->start = 0;
	if (call->end == BUFFER_SIZE)
		return -EPROTO;
	err = wait_for(call, POLLIN);
	if (err)
		return err;
	size = recv(call->fd, call->buffer + call->end, BUFFER_SIZE - call->end, 0);
	if (size <= 0)
		return size ? -errno : -ENODATA;
	call->end += (size_t)size;
	return 0;
}

/* The line is valid until the next read. */
static int read_line(struct call *call, char **line)
{
	char *end;

	while (!(end = memchr(call->buffer + call->start, '\n', call->end - call->start))) {
		int err = fill(call);

		if (err)
			return err == -ENODATA ? -ECONNRESET : err;
	}
	*line = call->buffer + call->start;
	call->start = (size_t)(end + 1 - call->buffer);
	if (end > *line && end[-1] == '\r')
		end--;
	*end = '\0';
	return 0;
}

static int parse_header(struct call *call, char *line)
{
	const char *name = strsep(&line, ":");

	if (strcasecmp(name, "Transfer-Encoding") == 0)
		return -EPROTO;
	if (!line || strcasecmp(name, "Content-Length") != 0)
		return 0;
	line += strspn(line, " \t");
	return text_parse_int(line, 0, UNTIL_CLOSED - 1, &call->length) ? -EPROTO : 0;
}

static int read_head(struct call *call)
{
	int64_t status;
	char *line;
	int err = read_line(call, &line);

	if (err)
		return err;
	if (strncmp(strsep(&line, " "), "HTTP/1.", strlen("HTTP/1.")) != 0 || !line ||
	    text_parse_int(strsep(&line, " "), 200, 599, &status))
		return -EPROTO;
	if (!array_reserve(&call->reply, 0, sizeof(*call->reply) + 1, 1))
		return -ENOMEM;
	*call->reply = (struct http_reply){ .status = (int)status };
	call->reply->body[0] = '\0';

	for (int count = 0; count <= HEADERS_MAX; count++) {
		err = read_line(call, &line);
		if (err || !line[0])
			return err;
		err = parse_header(call, line);
		if (err)
			return err;
	}
	return -EPROTO;
}

static int append(struct call *call, const char *data, size_t size)
{
	size_t held = call->reply->size;

	if (held + size > HTTP_BODY_MAX)
		return -EMSGSIZE;
	if (!array_reserve(&call->reply, sizeof(*call->reply) + held + 1, size, 1))
		return -ENOMEM;
	memcpy(call->reply->body + held, data, size);
	call->reply->size = held + size;
	call->reply->body[held + size] = '\0';
	return 0;
}

static int read_body(struct call *call)
{
	const struct http_request *request = call->request;
	bool streamed = request->receive && call->reply->status / 100 == 2;

	if (streamed)
		call->deadline_ms = NO_DEADLINE;
	else if (call->length != UNTIL_CLOSED && call->length > HTTP_BODY_MAX)
		return -EMSGSIZE;
	while (call->length) {
		int err = call->start == call->end ? fill(call) : 0;
		size_t size = MIN(call->end - call->start, (uint64_t)call->length);
		const char *data = call->buffer + call->start;

		if (err == -ENODATA)
			return call->length == UNTIL_CLOSED ? 0 : -ECONNRESET;
		if (err)
			return err;
		err = streamed ? request->receive(data, size, request->context)
			       : append(call, data, size);
		if (err)
			return err;
		call->start += size;
		if (call->length != UNTIL_CLOSED)
			call->length -= (int64_t)size;
	}
	return 0;
}

static int exchange(struct call *call)
{
	int err = connect_to(call->fd, call->request);

	if (!err)
		err = send_request(call);
	if (!err)
		err = read_head(call);
	return err ? err : read_body(call);
}

int http_call(const struct http_request *request, struct http_reply **out)
{
	AUTO(close) int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	struct call call = { .request = request, .fd = fd, .length = UNTIL_CLOSED };
	int result;

	if (fd < 0)
		return -errno;
	call.deadline_ms = monotonic_ms() + request->timeout_ms;
	result = exchange(&call);
	if (result)
		free(call.reply);
	else
		*out = call.reply;
	return result;
}
