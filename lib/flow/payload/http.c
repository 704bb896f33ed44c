#include "lib/flow/payload/http.h"

#include <string.h>

#include "lib/base/util.h"
#include "lib/flow/payload/url.h"

/* Of a longer line, the middle is left out. A request line's version is at its end. */
#define LINE_SIZE 1024
#define LINE_TAIL 16

#define VERSION "HTTP/1."
#define VERSION_SIZE sizeof(VERSION) /* with the minor digit */
#define LENGTH_MAX (1ULL << 50)

enum state {
	START_LINE,
	HEADERS,
	CHUNK_SIZE,
	CHUNK_END,
	TRAILERS,
};

enum seen {
	SEEN_HOST = 1 << 0,
	SEEN_LENGTH = 1 << 1,
	SEEN_CODING = 1 << 2,
	SEEN_CHUNKED = 1 << 3, /* as the last coding */
	SEEN_UPGRADE = 1 << 4,
	SEEN_VERSION_0 = 1 << 5,
	SEEN_AUTHORITY = 1 << 6, /* in the target, which overrides Host */
};

struct http_request {
	struct http_request *next;
	uint64_t time_ns;
	struct http_exchange exchange;
};

#define REQUEST_SIZE (sizeof(struct http_request) + URL_SIZE)

/* Part of a line, without its end. */
struct text {
	const char *data;
	size_t size;
};

static bool is_blank(char c)
{
	return c == ' ' || c == '\t';
}

static struct text after(struct text text, size_t size)
{
	return (struct text){ text.data + size, text.size - size };
}

static struct text trim(struct text text)
{
	while (text.size && is_blank(*text.data))
		text = after(text, 1);
	while (text.size && is_blank(text.data[text.size - 1]))
		text.size--;
	return text;
}

/* Whether it starts with this word, which is in lower case, in any case. */
static bool starts_with(struct text text, const char *word)
{
	return text.size >= strlen(word) && (*text.data | ' ') == *word &&
	       strncasecmp(text.data, word, strlen(word)) == 0;
}

/* Returns how many digits it has read, which is 0 for a number that is too large. */
static size_t read_number(struct text text, unsigned int base, uint64_t *out)
{
	size_t i;

	for (i = 0, *out = 0; i < text.size && *out < LENGTH_MAX; i++) {
		unsigned int digit = text.data[i] - '0', letter = (text.data[i] | ' ') - 'a';

		if (digit > 9 && (base == 10 || letter > 5))
			break;
		*out = *out * base + (digit > 9 ? 10 + letter : digit);
	}
	return *out < LENGTH_MAX ? i : 0;
}

static bool read_version(struct http_side *side, const char *text)
{
	char minor = text[VERSION_SIZE - 1];

	side->seen = minor == '0' ? SEEN_VERSION_0 : 0;
	return memcmp(text, VERSION, VERSION_SIZE - 1) == 0 && (minor == '0' || minor == '1');
}

static bool has_method(const struct http_request *request, const char *method)
{
	return strcmp(request->exchange.method, method) == 0;
}

static size_t method_size(struct text line)
{
	size_t size = 0;

	while (size < line.size && size < HTTP_METHOD_MAX &&
	       ((line.data[size] >= 'A' && line.data[size] <= 'Z') || line.data[size] == '-'))
		size++;
	return size;
}

static enum unread read_request_line(struct http_parser *parser, struct http_side *side,
				     struct text line)
{
	static const char preface[] = "PRI * HTTP/2.0";
	size_t size = method_size(line);
	struct http_request *request;
	struct text target;

	if (line.size == strlen(preface) && memcmp(line.data, preface, line.size) == 0)
		return UNREAD_HTTP2;
	if (!size || line.size < size + VERSION_SIZE + 3 || line.data[size] != ' ' ||
	    line.data[line.size - VERSION_SIZE - 1] != ' ' ||
	    !read_version(side, line.data + line.size - VERSION_SIZE))
		return parser->has_begun ? UNREAD_MALFORMED : UNREAD_OTHER_PROTOCOL;
	request = parser->waiting < HTTP_PIPELINE_MAX ? malloc(REQUEST_SIZE) : NULL;
	if (!request)
		return UNREAD_LIMIT;
	parser->reading = request;
	parser->has_begun = true;
	*request = (struct http_request){ .exchange.minor_version = !side->seen };
	memcpy(request->exchange.method, line.data, size);
	for (const char *const *known = http_methods; *known && !has_method(request, *known);
	     known++)
		request->exchange.known_method++;

	/* The tail of a line that lost its middle may be part of a query or of a password. */
	target = (struct text){ line.data + size + 1, line.size - size - VERSION_SIZE - 2 };
	if (line.size >= LINE_SIZE - 1)
		target.size -= LINE_TAIL - VERSION_SIZE;
	if (has_method(request, "CONNECT"))
		side->seen |= SEEN_UPGRADE;
	if (url_from_target(request->exchange.url, target.data, target.size,
			    side->seen & SEEN_UPGRADE))
		side->seen |= SEEN_AUTHORITY;
	return UNREAD_NONE;
}

static enum unread read_status_line(const struct http_parser *parser, struct http_side *side,
				    struct text line)
{
	const size_t end = VERSION_SIZE + strlen(" 200");
	uint64_t status;

	if (!parser->first || line.size < end || !read_version(side, line.data) ||
	    line.data[VERSION_SIZE] != ' ' || (line.size > end && line.data[end] != ' ') ||
	    read_number(after(line, VERSION_SIZE + 1), 10, &status) != 3 || status < 100)
		return UNREAD_MALFORMED;
	side->status = status;
	return UNREAD_NONE;
}

static enum unread read_length(struct http_side *side, struct text value)
{
	uint64_t length;

	if (!value.size || read_number(value, 10, &length) != value.size ||
	    (side->seen & SEEN_LENGTH && length != side->length))
		return UNREAD_MALFORMED;
	side->length = length;
	side->seen |= SEEN_LENGTH;
	return UNREAD_NONE;
}

static enum unread read_coding(struct http_side *side, struct text value)
{
	size_t start = value.size;

	while (start && value.data[start - 1] != ',')
		start--;
	value = trim(after(value, start));
	side->seen = (side->seen & ~SEEN_CHUNKED) | SEEN_CODING;
	if (value.size == strlen("chunked") && starts_with(value, "chunked"))
		side->seen |= SEEN_CHUNKED;
	return UNREAD_NONE;
}

/* Servers disagree on a space before the colon, and on folded lines, so neither is followed. */
static enum unread read_framing(struct http_side *side, struct text line, size_t name_size,
				enum unread (*read_value)(struct http_side *, struct text))
{
	struct text rest = after(line, name_size);

	if (!rest.size || is_blank(*rest.data) || line.size >= LINE_SIZE - 1)
		return UNREAD_MALFORMED;
	return *rest.data == ':' ? read_value(side, trim(after(rest, 1))) : UNREAD_NONE;
}

static enum unread read_header(struct http_request *request, struct http_side *side,
			       struct text line)
{
	if (is_blank(*line.data))
		return UNREAD_MALFORMED;
	if (starts_with(line, "content-length"))
		return read_framing(side, line, strlen("content-length"), read_length);
	if (starts_with(line, "transfer-encoding"))
		return read_framing(side, line, strlen("transfer-encoding"), read_coding);
	if (request && starts_with(line, "upgrade:"))
		side->seen |= SEEN_UPGRADE;
	if (!request || side->seen & SEEN_AUTHORITY || !starts_with(line, "host:"))
		return UNREAD_NONE;

	/* Some servers take the first of two, and some the last. */
	if (side->seen & SEEN_HOST)
		return UNREAD_MALFORMED;
	side->seen |= SEEN_HOST;
	line = trim(after(line, strlen("host:")));
	url_add_host(request->exchange.url, line.data, line.size);
	return UNREAD_NONE;
}

static enum unread begin_body(struct http_side *side, struct payload_input *input)
{
	if (side->seen & SEEN_CODING && side->seen & (SEEN_LENGTH | SEEN_VERSION_0))
		return UNREAD_MALFORMED;
	if (side->seen & SEEN_CHUNKED)
		side->state = CHUNK_SIZE;
	else if (side->seen & SEEN_LENGTH)
		input->skipped = side->length;
	else if (input->from_server)
		input->skipped = SKIP_ALL;
	else if (side->seen & SEEN_CODING)
		return UNREAD_MALFORMED;
	return UNREAD_NONE;
}

static enum unread end_request(struct http_parser *parser, struct http_side *side,
			       struct payload_input *input)
{
	struct http_request *request = take(parser->reading);

	*(parser->first ? &parser->last->next : &parser->first) = request;
	parser->last = request;
	parser->waiting++;
	parser->may_upgrade = side->seen & SEEN_UPGRADE;
	request->time_ns = input->time_ns;
	input->listener->request(input->context, &request->exchange);
	return begin_body(side, input);
}

static enum unread end_response(struct http_parser *parser, struct http_side *side,
				struct payload_input *input)
{
	AUTO(free) struct http_request *request = NULL;

	if (side->status < 200 && side->status != 101)
		return UNREAD_NONE;
	request = parser->first;
	parser->first = request->next;
	parser->may_upgrade &= --parser->waiting != 0;
	request->exchange.status = side->status;
	if (input->time_ns > request->time_ns)
		request->exchange.latency_ns = input->time_ns - request->time_ns;
	input->listener->response(input->context, &request->exchange);

	if (side->status == 101 || (side->status < 300 && has_method(request, "CONNECT")))
		return UNREAD_UPGRADE;
	if (side->status == 204 || side->status == 304 || has_method(request, "HEAD"))
		return UNREAD_NONE;
	return begin_body(side, input);
}

static enum unread read_chunk_size(struct http_side *side, struct payload_input *input,
				   struct text line)
{
	size_t digits = read_number(line, 16, &input->skipped);
	struct text rest = trim(after(line, digits));

	side->state = input->skipped ? CHUNK_END : TRAILERS;
	if (!digits || digits >= LINE_SIZE - LINE_TAIL || (rest.size && *rest.data != ';'))
		return UNREAD_MALFORMED;
	return UNREAD_NONE;
}

static enum unread read_line(struct http_parser *parser, struct http_side *side,
			     struct payload_input *input, struct text line)
{
	line.size -= line.size && line.data[line.size - 1] == '\r';
	switch (side->state) {
	case START_LINE:
		if (!line.size)
			return UNREAD_NONE;
		side->state = HEADERS;
		if (input->from_server)
			return read_status_line(parser, side, line);

		/* A client that does not wait for the answer may already be in the new protocol. */
		return parser->may_upgrade ? UNREAD_UPGRADE : read_request_line(parser, side, line);
	case HEADERS:
		if (line.size)
			return read_header(input->from_server ? NULL : parser->reading, side, line);
		side->state = START_LINE;
		return (input->from_server ? end_response : end_request)(parser, side, input);
	case CHUNK_SIZE:
		return read_chunk_size(side, input, line);
	case CHUNK_END:
		side->state = CHUNK_SIZE;
		return line.size ? UNREAD_MALFORMED : UNREAD_NONE;
	default:
		side->state = line.size ? TRAILERS : START_LINE;
		return UNREAD_NONE;
	}
}

/* Adds to the unfinished line. However it is split, the same bytes are kept. */
static bool keep(struct http_side *side, struct text text)
{
	size_t room = LINE_SIZE - side->line_size, size = text.size < room ? text.size : room;
	char *tail;

	if (!side->line && !(side->line = malloc(LINE_SIZE)))
		return false;
	memcpy(side->line + side->line_size, text.data, size);
	side->line_size += size;
	text = after(text, size);
	size = text.size < LINE_TAIL ? text.size : LINE_TAIL;
	tail = side->line + LINE_SIZE - LINE_TAIL;
	memmove(tail, tail + size, LINE_TAIL - size);
	memcpy(tail + LINE_TAIL - size, text.data + text.size - size, size);
	return true;
}

enum unread http_parse(struct http_parser *parser, struct payload_input *input)
{
	struct http_side *side = &parser->sides[input->from_server];
	struct text rest = { (const char *)input->data, input->size };
	enum unread why = UNREAD_NONE;

	while (!why && rest.size > input->skipped) {
		struct text line = after(rest, input->skipped);
		const char *end = memchr(line.data, '\n', line.size);

		input->skipped = 0;
		if (!end)
			return keep(side, line) ? UNREAD_NONE : UNREAD_LIMIT;
		rest = after(line, end + 1 - line.data);
		line.size = end - line.data;
		if (!side->line && line.size <= LINE_SIZE) {
			why = read_line(parser, side, input, line);
			continue;
		}
		if (!keep(side, line))
			return UNREAD_LIMIT;
		why = read_line(parser, side, input, (struct text){ side->line, side->line_size });
		free(take(side->line));
		side->line_size = 0;
	}
	input->skipped -= rest.size;
	return why;
}

size_t http_memory(const struct http_parser *parser)
{
	return (parser->waiting + !!parser->reading) * REQUEST_SIZE +
	       (!!parser->sides[0].line + !!parser->sides[1].line) * LINE_SIZE;
}

void http_destroy(struct http_parser *parser)
{
	for (struct http_request *next; parser->first; parser->first = next) {
		next = parser->first->next;
		free(parser->first);
	}
	free(parser->reading);
	free(parser->sides[0].line);
	free(parser->sides[1].line);
}
