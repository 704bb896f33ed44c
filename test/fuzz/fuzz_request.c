/* The heads of requests to the agent's socket and ports. */
#include <event2/buffer.h>
#include "lib/http/message.h"
#include "test/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct evbuffer *input = evbuffer_new();
	AUTO(free) char *text = NULL;
	struct http_head head;
	size_t head_size;

	evbuffer_add(input, data, size);
	head_size = http_head_size(input);
	evbuffer_free(input);
	assert(head_size <= size);
	text = fuzz_text(data, head_size);
	if (head_size && http_head_parse(text, &head) == 0)
		assert(head.method && head.path);
	return 0;
}
