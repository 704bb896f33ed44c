#include "lib/http/message.h"

#include <event2/buffer.h>
#include <string.h>

#include "lib/base/text.h"

size_t http_head_size(struct evbuffer *input)
{
	ev_ssize_t crlf = evbuffer_search(input, "\n\r\n", 3, NULL).pos;
	ev_ssize_t lf = evbuffer_search(input, "\n\n", 2, NULL).pos;

	if (lf >= 0 && (crlf < 0 || lf < crlf))
		return (size_t)lf + 2;
	return crlf >= 0 ? (size_t)crlf + 3 : 0;
}

static int parse_header(char *line, struct http_head *head)
{
	const char *name = strsep(&line, ":");
	int64_t length;

	if (!line)
		return 400;
	if (strcasecmp(name, "Transfer-Encoding") == 0)
		return 411;
	if (strcasecmp(name, "Authorization") == 0)
		head->authorization = line + strspn(line, " \t");
	if (strcasecmp(name, "Host") == 0)
		head->host = line + strspn(line, " \t");
	if (strcasecmp(name, "Origin") == 0)
		head->origin = line + strspn(line, " \t");
	if (strcasecmp(name, "Content-Length") != 0)
		return 0;

	line += strspn(line, " \t");
	if (text_parse_int(strsep(&line, " \t"), 0, INT64_MAX, &length))
		return 400;
	head->content_length = (uint64_t)length;
	return 0;
}

int http_head_parse(char *text, struct http_head *out)
{
	char *line = strsep(&text, "\r\n");
	struct http_head head = { .method = strsep(&line, " ") };
	int code = 0;

	head.query = strsep(&line, " ");
	if (!line || head.query[0] != '/' || strncmp(line, "HTTP/1.", strlen("HTTP/1.")) != 0)
		return 400;
	head.path = strsep(&head.query, "?");

	while (!code && (line = strsep(&text, "\r\n")))
		if (*line)
			code = parse_header(line, &head);
	if (!code)
		*out = head;
	return code;
}

const char *http_reason(int code)
{
	static const struct {
		int code;
		const char *reason;
	} reasons[] = {
		{ 200, "OK" },
		{ 302, "Found" },
		{ 400, "Bad Request" },
		{ 403, "Forbidden" },
		{ 404, "Not Found" },
		{ 405, "Method Not Allowed" },
		{ 409, "Conflict" },
		{ 411, "Length Required" },
		{ 413, "Content Too Large" },
		{ 431, "Request Header Fields Too Large" },
		{ 500, "Internal Server Error" },
		{ 503, "Service Unavailable" },
		{ 507, "Insufficient Storage" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(reasons); i++)
		if (reasons[i].code == code)
			return reasons[i].reason;
	return "Status";
}
