#include "api-relay/reply.h"

#include <utlist.h>

void exchange_move(struct exchange *exchange, struct exchange **list)
{
	if (exchange->list)
		DL_DELETE(*exchange->list, exchange);
	exchange->list = list;
	if (list)
		DL_APPEND(*list, exchange);
}

void reply_status(struct exchange *exchange, int code, const char *message)
{
	struct evbuffer *out = http_reply_begin(&exchange->connection, code, "application/json");
	AUTO(cJSON_Delete) cJSON *status = cJSON_CreateObject();
	AUTO(free) char *text = NULL;

	cJSON_AddStringToObject(status, "kind", "Status");
	cJSON_AddNumberToObject(status, "code", code);
	cJSON_AddStringToObject(status, "message", message);
	text = cJSON_PrintUnformatted(status);
	evbuffer_add_printf(out, "%s\r\n%s\n", code == 429 ? "Retry-After: 1\r\n" : "", text ?: "");
	exchange_move(exchange, NULL);
	http_reply_end(&exchange->connection);
}

void reply_begin(struct exchange *exchange)
{
	struct evbuffer *out = http_reply_begin(&exchange->connection, 200, "application/json");

	evbuffer_add_printf(out, "Content-Encoding: gzip\r\n\r\n");
	gzip_begin(out);
}

void reply_end(struct exchange *exchange)
{
	gzip_end(&exchange->gzip, reply_output(exchange));
	exchange_move(exchange, NULL);
	http_reply_end(&exchange->connection);
}
