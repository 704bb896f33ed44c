/* The blocking client of the agent's socket. */
#include "lib/http/unix_client.h"

#include <ctype.h>
#include <errno.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#define BUFFER_SIZE 16384 /* also the longest line */
#define HEADERS_MAX 100
#define NO_DEADLINE UINT64_MAX
#define UNTIL_CLOSED SIZE_MAX

struct call {
	const struct http_request *request;
	int fd;
	uint64_t deadline_ms;
	int status;
	bool chunked;
	size_t length;
	struct http_reply *reply;
	size_t capacity;
	size_t start; /* the unread part of the buffer */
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
	const char *body = request->body ? request->body : "";
	AUTO(free) char *text = NULL;
	int size;

	if (strpbrk(request->target, " \r\n"))
		return -EINVAL;
	size = asprintf(&text,
			"%s %s HTTP/1.1\r\nHost: weftd\r\nConnection: close\r\n%s"
			"Content-Length: %zu\r\n\r\n%s",
			request->method ? request->method : "GET", request->target,
			request->body ? "Content-Type: application/json\r\n" : "", strlen(body),
			body);
	if (size < 0) {
		text = NULL;
		return -ENOMEM;
	}
	for (ssize_t done = 0; done < size;) {
		ssize_t sent = send(call->fd, text + done, (size_t)(size - done),
				    MSG_NOSIGNAL | MSG_DONTWAIT);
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

static int parse_size(const char *text, int base, size_t *out)
{
	unsigned long long size;
	char *end;

	if (!isxdigit((unsigned char)text[0]))
		return -EPROTO;
	size = strtoull(text, &end, base);
	if (end == text || size >= UNTIL_CLOSED || (*end && !strchr("; \t", *end)))
		return -EPROTO;
	*out = size;
	return 0;
}

static const char *header_value(const char *line, const char *name)
{
	size_t length = strlen(name);

	if (strncasecmp(line, name, length) != 0 || line[length] != ':')
		return NULL;
	return line + length + 1 + strspn(line + length + 1, " \t");
}

static int read_head(struct call *call)
{
	static const char example[] = "HTTP/1.1 200";
	size_t status;
	char *line;
	int err = read_line(call, &line);

	if (err)
		return err;
	if (strlen(line) < strlen(example) || strncmp(line, example, strlen("HTTP/1.")) != 0 ||
	    parse_size(line + strlen("HTTP/1.1 "), 10, &status) || status < 200 || status > 599)
		return -EPROTO;
	call->status = (int)status;
	call->length = status == 204 || status == 304 ? 0 : UNTIL_CLOSED;

	for (int count = 0; count <= HEADERS_MAX; count++) {
		const char *value;

		err = read_line(call, &line);
		if (err || !line[0])
			return err;
		value = header_value(line, "Content-Length");
		if (value && parse_size(value, 10, &call->length))
			return -EPROTO;
		value = header_value(line, "Transfer-Encoding");
		if (value && strcasestr(value, "chunked"))
			call->chunked = true;
	}
	return -EPROTO;
}

static bool is_streamed(const struct call *call)
{
	return call->request->receive && call->status / 100 == 2;
}

static int append(struct call *call, const char *data, size_t size)
{
	size_t held = call->reply ? call->reply->size : 0;

	if (held + size >= call->capacity) {
		size_t capacity = (held + size) * 3 / 2 + 1;
		struct http_reply *reply = realloc(call->reply, sizeof(*reply) + capacity);

		if (!reply)
			return -ENOMEM;
		call->reply = reply;
		call->capacity = capacity;
	}
	memcpy(call->reply->body + held, data, size);
	call->reply->status = call->status;
	call->reply->size = held + size;
	call->reply->body[held + size] = '\0';
	return 0;
}

static int read_body(struct call *call, size_t length)
{
	const struct http_request *request = call->request;

	if (!is_streamed(call) && length != UNTIL_CLOSED && length > HTTP_BODY_MAX)
		return -EMSGSIZE;
	while (length) {
		int err = call->start == call->end ? fill(call) : 0;
		size_t size = call->end - call->start < length ? call->end - call->start : length;
		const char *data = call->buffer + call->start;

		if (err == -ENODATA)
			return length == UNTIL_CLOSED ? 0 : -ECONNRESET;
		if (err)
			return err;
		if (is_streamed(call))
			err = request->receive(data, size, request->context);
		else if (call->reply->size + size > HTTP_BODY_MAX)
			err = -EMSGSIZE;
		else
			err = append(call, data, size);
		if (err)
			return err;
		call->start += size;
		if (length != UNTIL_CLOSED)
			length -= size;
	}
	return 0;
}

static int read_chunks(struct call *call)
{
	for (;;) {
		size_t size = 0;
		char *line;
		int err = read_line(call, &line);

		if (!err)
			err = parse_size(line, 16, &size);
		if (err || !size)
			return err;
		err = read_body(call, size);
		if (!err)
			err = read_line(call, &line);
		if (err || line[0])
			return err ? err : -EPROTO;
	}
}

static int exchange(struct call *call)
{
	int err = connect_to(call->fd, call->request);

	if (!err)
		err = send_request(call);
	if (!err)
		err = read_head(call);
	if (!err)
		err = append(call, "", 0);
	if (err)
		return err;
	if (is_streamed(call))
		call->deadline_ms = NO_DEADLINE;
	return call->chunked ? read_chunks(call) : read_body(call, call->length);
}

int http_call(const struct http_request *request, struct http_reply **out)
{
	AUTO(close) int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	struct call call = { .request = request, .fd = fd };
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
