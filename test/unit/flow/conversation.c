#include "test/unit/flow/conversation.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "lib/base/text.h"

#define NOTE(field, ...) \
	text_append(((struct transcript *)context)->field, TRANSCRIPT_SIZE, __VA_ARGS__)

static void on_request(void *context, struct http_exchange *exchange)
{
	NOTE(requests, "%s %s\n", exchange->method, exchange->url);
}

static void on_response(void *context, struct http_exchange *exchange)
{
	NOTE(rest, "%u %s %s\n", exchange->status, exchange->method, exchange->url);
}

static void on_handshake(void *context, const char *server_name, uint16_t version)
{
	NOTE(rest, "%s %s\n", tls_version_name(version), server_name);
}

static void on_unread(void *context, enum unread why)
{
	NOTE(rest, "%s\n", unread_names[why]);
}

const struct payload_listener transcriber = { on_request, on_response, on_handshake, on_unread };

static void write_filler(FILE *out, size_t size)
{
	static const char decoy[] = "POST /decoy HTTP/1.1\r\nContent-Length: 9000\r\n\r\n0\r\n\r\n"
				    "HTTP/1.1 418 Decoy\r\nContent-Length: 9000\r\n\r\n";
	size_t start = random() % strlen(decoy);

	/* A body that starts as a response does can cost the tap its place, which it reports. */
	fputs(size ? "<" : "", out);
	for (size_t i = 1; i < size; i++)
		fputc(decoy[(start + i) % (sizeof(decoy) - 1)], out);
}

/* Ends a head. Without `is_sent`, the body is only announced. */
static void write_body(FILE *out, bool is_sent)
{
	size_t size = random() % (random() % 2 ? 60 : 12000);

	if (random() % 4 == 0)
		fprintf(out, "Cookie: %0*d\r\n", (int)(random() % 2500), 0);
	if (random() % 2) {
		fprintf(out, "%s: %zu\r\n\r\n", random() % 2 ? "Content-Length" : "content-length",
			size);
		write_filler(out, is_sent ? size : 0);
		return;
	}
	fputs("Transfer-Encoding: chunked\r\n\r\n", out);
	for (size_t chunk; is_sent && size; size -= chunk) {
		chunk = 1 + random() % size;
		fprintf(out, "%zx%s\r\n", chunk, random() % 20 ? "" : ";name=value");
		write_filler(out, chunk);
		fputs("\r\n", out);
	}
	if (is_sent)
		fputs(random() % 4 ? "0\r\n\r\n" : "0\r\nContent-Length: 7\r\n\r\n", out);
}

static void write_exchange(FILE *client, FILE *server, void *context)
{
	static const char *const methods[] = { "GET", "HEAD", "POST", "PUT", "DELETE" };
	static const int statuses[] = { 200, 200, 204, 304, 404, 503 };
	size_t method = random() % ARRAY_SIZE(methods);
	int status = statuses[random() % ARRAY_SIZE(statuses)];
	long path = random();

	NOTE(requests, "%s http://web/%ld\n", methods[method], path);
	NOTE(rest, "%d %s http://web/%ld\n", status, methods[method], path);
	fprintf(client, "%s /%ld?%0*d HTTP/1.1\r\nHost: web\r\n", methods[method], path,
		(int)(random() % 3 ? 1 : 960 + random() % 100), 0);
	if (method > 1)
		write_body(client, true);
	else
		fputs("\r\n", client);
	if (random() % 5 == 0)
		fputs("HTTP/1.1 100 Continue\r\n\r\n", server);
	fprintf(server, "HTTP/1.1 %d Words\r\n", status);
	write_body(server, method != 1 && status != 204 && status != 304);
}

void conversation_make(struct conversation *out)
{
	FILE *files[2];

	memset(out, 0, sizeof(*out));
	for (size_t side = 0; side < 2; side++)
		files[side] = open_memstream(&out->sides[side].bytes, &out->sides[side].size);
	out->round_count = 1 + random() % ARRAY_SIZE(out->rounds);
	for (size_t round = 0; round < out->round_count; round++) {
		for (long depth = random() % 2 ? 1 : 1 + random() % 4; depth; depth--)
			write_exchange(files[0], files[1], &out->expected);
		for (size_t side = 0; side < 2; side++)
			out->rounds[round][side] = ftell(files[side]);
	}
	fclose(files[0]);
	fclose(files[1]);
}

void conversation_destroy(struct conversation *conversation)
{
	free(conversation->sides[0].bytes);
	free(conversation->sides[1].bytes);
}

void conversation_play(const struct conversation *conversation, size_t size_max, bool disorder,
		       void (*send)(const struct payload_piece *piece, void *context),
		       void *context)
{
	size_t sent[2] = {};

	for (size_t turn = 0; turn < 2 * conversation->round_count; turn++) {
		size_t side = turn % 2, end = conversation->rounds[turn / 2][side];
		struct payload_piece late = {};

		while (sent[side] < end) {
			size_t again = disorder && random() % 8 == 0 ? random() % size_max : 0;
			size_t start = sent[side] - MIN(again, sent[side]),
			       size = 1 + random() % size_max;
			struct payload_piece piece = {
				.from_server = side,
				.offset = start,
				.acked = sent[!side],
				.data = (const uint8_t *)conversation->sides[side].bytes + start,
				.size = MIN(size, end - start),
			};

			sent[side] = MAX(sent[side], start + piece.size);
			if (disorder && !late.size && random() % 6 == 0)
				late = piece;
			else
				send(&piece, context);
			if (late.size && (sent[side] == end || random() % 4 == 0)) {
				send(&late, context);
				late.size = 0;
			}
		}
	}
}
