/*
 * The HTTP and TLS of a connection. A byte 0xff passes the turn to the other side, and the input's
 * first byte sets the size of pieces. They are read whole, split, and split with pairs swapped.
 */
#include <sys/param.h>

#include "lib/base/hash_index.h"
#include "lib/flow/payload/reader.h"
#include "lib/flow/payload/url.h"
#include "test/fuzz/fuzz.h"

static void note(void *digest, const char *text, unsigned int number)
{
	fuzz_check_printable(text);
	*(uint32_t *)digest = *(uint32_t *)digest * 31 + hash_bytes(text, strlen(text)) + number;
}

static void on_exchange(void *digest, struct http_exchange *exchange)
{
	const char *host = exchange->url + strlen("http://");

	assert(strlen(exchange->url) < URL_SIZE && !strpbrk(host, "?#; "));
	assert(!memchr(host, '@', strcspn(host, "/")));
	note(digest, exchange->method, exchange->minor_version);
	note(digest, exchange->url, exchange->status);
}

static void on_handshake(void *digest, const char *server_name, uint16_t version)
{
	note(digest, server_name, version);
}

static void on_unread(void *digest, enum unread why)
{
	note(digest, unread_names[why], 0);
}

static uint32_t read_all(const uint8_t *data, size_t size, size_t step, bool swaps)
{
	static const struct payload_listener listener = { on_exchange, on_exchange, on_handshake,
							  on_unread };
	uint32_t digest = 0;
	struct payload_reader reader = { .listener = &listener, .context = &digest };
	uint64_t sent[2] = {};

	for (size_t at = 0, side = 0; at < size; side = !side) {
		const uint8_t *end = memchr(data + at, 0xff, size - at) ?: data + size;
		size_t turn = end - data - at;

		for (size_t i = 0; i <= howmany(turn, step); i++) {
			size_t start = (i ^ swaps) * step;

			if (start < turn)
				payload_read(&reader,
					     &(struct payload_piece){
						     side, sent[side] + start, sent[!side], 0,
						     data + at + start, MIN(step, turn - start) });
		}
		sent[side] += turn;
		at += turn + 1;
	}
	payload_close(&reader, sent[0], sent[1]);
	assert(payload_memory(&reader) == 0);
	return digest;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	uint32_t whole;

	if (size < 2)
		return 0;
	whole = read_all(data + 1, size - 1, size, false);
	assert(read_all(data + 1, size - 1, 1 + *data, false) == whole);
	assert(read_all(data + 1, size - 1, 1 + *data, true) == whole);
	return 0;
}
