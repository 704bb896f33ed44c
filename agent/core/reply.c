/* Replies and streams. These only queue bytes: api.c frees a request once they have gone. */
#include <errno.h>
#include <event2/buffer.h>
#include <event2/event.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "agent/core/request.h"

#define JSON_TYPE "application/json"

static struct evbuffer *output_of(const struct api_request *request)
{
	return bufferevent_get_output(request->stream);
}

void api_stream_end(struct api_request *request)
{
	request->state = REQUEST_ENDED;
	bufferevent_disable(request->stream, EV_READ);
	bufferevent_set_timeouts(request->stream, NULL, API_STALL_TIMEOUT);

	/* With nothing left to send, no write would come to free the request. */
	bufferevent_trigger(request->stream, EV_WRITE, BEV_TRIG_DEFER_CALLBACKS);
}

void api_reply_bytes(struct api_request *request, int code, const char *content_type,
		     const void *data, size_t size)
{
	struct evbuffer *out = output_of(request);

	http_reply_begin(out, code, content_type);
	evbuffer_add_printf(out, "Content-Length: %zu\r\n\r\n", size);
	if (size)
		evbuffer_add(out, data, size);
	api_stream_end(request);
}

void api_reply(struct api_request *request, int code, cJSON *body)
{
	static const char no_memory[] = "{\"error\":\"the agent is out of memory\"}";
	AUTO(free) char *text = body ? cJSON_PrintUnformatted(body) : NULL;

	cJSON_Delete(body);
	if (text)
		api_reply_bytes(request, code, JSON_TYPE, text, strlen(text));
	else
		api_reply_bytes(request, API_INTERNAL, JSON_TYPE, no_memory, strlen(no_memory));
}

void api_reply_error(struct api_request *request, int code, const char *format, ...)
{
	cJSON *body = cJSON_CreateObject();
	char message[1024];
	va_list args;

	va_start(args, format);
	vsnprintf(message, sizeof(message), format, args);
	va_end(args);
	cJSON_AddStringToObject(body, "error", message);
	api_reply(request, code, body);
}

void api_defer(struct api_request *request, void (*gone)(void *context), void *context)
{
	request->gone = gone;
	request->context = context;
}

void api_stream_start(struct api_request *request, const char *content_type,
		      void (*gone)(void *context), void *context)
{
	http_reply_begin(output_of(request), API_OK, content_type);
	evbuffer_add(output_of(request), "\r\n", 2);
	api_defer(request, gone, context);
}

bool api_stream_congested(const struct api_request *request)
{
	return evbuffer_get_length(output_of(request)) > API_STREAM_BUFFER_MAX;
}

int api_stream_write(struct api_request *request, const void *data, size_t size)
{
	if (api_stream_congested(request))
		return -ENOBUFS;
	return evbuffer_add(output_of(request), data, size) ? -ENOMEM : 0;
}

int api_stream_json(struct api_request *request, const cJSON *object)
{
	AUTO(free) char *text = NULL;
	size_t length;

	if (api_stream_congested(request))
		return -ENOBUFS;
	text = cJSON_PrintUnformatted(object);
	if (!text)
		return -ENOMEM;

	length = strlen(text);
	text[length] = '\n';
	return api_stream_write(request, text, length + 1);
}

void api_stream_on_drained(struct api_request *request, void (*drained)(void *context))
{
	request->drained = drained;
}
