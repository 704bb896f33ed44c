/*
 * libcurl's multi interface on libevent. It speaks HTTP/1.1, so each stream has a connection of
 * its own: a slow reader pushes back on its server alone, and giving up on a silent stream closes
 * the connection that it was on. libcurl's callbacks only fill a queue, which the loop empties.
 */
#include "lib/http/fetch.h"

#include <errno.h>
#include <event2/buffer.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <utlist.h>

#include "lib/base/timer.h"
#include "lib/http/fetch_private.h"

#define PIECE_MAX (64 << 10)
#define INFLATED_PIECE_MAX (32 << 10)
#define QUEUE_MAX (256 << 10)
#define GZIP_WINDOW (16 + MAX_WBITS)

struct socket_watch {
	struct event *event;
	struct socket_watch *prev, *next;
};

static void fetch_free(struct fetch *fetch)
{
	if (fetch->easy) {
		curl_multi_remove_handle(fetch->fetcher->multi, fetch->easy);
		curl_easy_cleanup(fetch->easy);
	}
	curl_slist_free_all(fetch->headers);
	curl_slist_free_all(fetch->connect_to);
	if (fetch->queue)
		evbuffer_free(fetch->queue);
	if (fetch->inflater)
		inflateEnd(fetch->inflater);
	free(fetch->inflater);
	timer_free(fetch->deliver);
	timer_free(fetch->silence);
	DL_DELETE(fetch->fetcher->fetches, fetch);
	free(fetch);
}
DEFINE_AUTO(struct fetch *, fetch_free)

void fetch_cancel(struct fetch *fetch)
{
	if (fetch && fetch->calling)
		fetch->cancelled = true;
	else if (fetch)
		fetch_free(fetch);
}

static bool succeeded(const struct fetch *fetch)
{
	return fetch->status / 100 == 2 || (fetch->request.upgrade && fetch->status == 101);
}

static bool is_streaming(const struct fetch *fetch)
{
	return fetch->request.on_data && succeeded(fetch);
}

/* Ends the transfer, and keeps the first error. libcurl's callbacks must not call this. */
static void finish(struct fetch *fetch, int error, const char *message)
{
	if (!fetch->error) {
		fetch->error = error;
		if (message)
			snprintf(fetch->message, sizeof(fetch->message), "%s", message);
	}
	if (error == -ETIMEDOUT)
		fetch->fetcher->no_reuse_until_ms = monotonic_ms() + IDLE_CONNECTION_S * 1000;
	curl_easy_setopt(fetch->easy, CURLOPT_ERRORBUFFER, NULL);
	curl_multi_remove_handle(fetch->fetcher->multi, fetch->easy);
	fetch->finished = true;
	fetch->paused = false;
	evtimer_del(fetch->silence);
	timer_arm(fetch->deliver, 0);
}

static void restart_silence_timer(struct fetch *fetch)
{
	if (fetch->request.silence_ms)
		timer_arm(fetch->silence, fetch->request.silence_ms);
}

static void on_silence(evutil_socket_t fd, short what, void *context)
{
	struct fetch *fetch = context;
	char message[64];

	if (fetch->paused) {
		restart_silence_timer(fetch);
		return;
	}
	snprintf(message, sizeof(message), "the server sent nothing for %g seconds",
		 fetch->request.silence_ms / 1000.0);
	finish(fetch, -ETIMEDOUT, message);
}

/* libcurl would inflate all that has come in one go, and refuses a body of several gzip members. */
static bool prepare_inflater(struct fetch *fetch)
{
	const char *encoding = is_streaming(fetch) ? fetch_header(fetch, "Content-Encoding") : NULL;

	if (!encoding || strcasecmp(encoding, "gzip") != 0 || fetch->inflater)
		return true;
	fetch->inflater = calloc(1, sizeof(*fetch->inflater));
	return fetch->inflater && inflateInit2(fetch->inflater, GZIP_WINDOW) == Z_OK;
}

static size_t on_header(char *data, size_t one, size_t size, void *context)
{
	struct fetch *fetch = context;
	long status = 0;

	restart_silence_timer(fetch);
	if (size && (*data == '\r' || *data == '\n')) {
		curl_easy_getinfo(fetch->easy, CURLINFO_RESPONSE_CODE, &status);
		fetch->status = status;
		fetch->fetcher->refusals += status == 401;
		timer_arm(fetch->deliver, 0);
		if (!prepare_inflater(fetch))
			return 0;
	}
	return size;
}

static size_t on_body(char *data, size_t one, size_t size, void *context)
{
	struct fetch *fetch = context;
	size_t queued = evbuffer_get_length(fetch->queue);

	restart_silence_timer(fetch);
	if (is_streaming(fetch)) {
		timer_arm(fetch->deliver, 0);
		fetch->paused = queued >= QUEUE_MAX;
		if (fetch->paused)
			return CURL_WRITEFUNC_PAUSE;
	} else if (queued + size > FETCH_MAX_BODY) {
		fetch->error = -EMSGSIZE;
		return 0;
	}
	if (!queued)
		fetch->queued_ms = monotonic_ms();
	if (fetch->request.received)
		*fetch->request.received += size;
	return evbuffer_add(fetch->queue, data, size) ? 0 : size;
}

/* Delivers one piece of output, and leaves in `size` how much input that took. */
static int inflate_piece(struct fetch *fetch, const char *data, size_t *size)
{
	z_stream *stream = fetch->inflater;
	char piece[INFLATED_PIECE_MAX];
	int result;

	stream->next_in = (Bytef *)data;
	stream->avail_in = *size;
	stream->next_out = (Bytef *)piece;
	stream->avail_out = sizeof(piece);
	result = inflate(stream, Z_NO_FLUSH);
	*size -= stream->avail_in;
	fetch->inflater_holds = !stream->avail_out;
	if (result == Z_STREAM_END)
		result = inflateReset(stream);
	if (result != Z_OK && result != Z_BUF_ERROR)
		return -EBADMSG;
	if (stream->avail_out == sizeof(piece))
		return 0;
	return fetch->request.on_data(fetch->request.context, piece,
				      sizeof(piece) - stream->avail_out);
}

static bool has_undelivered(const struct fetch *fetch)
{
	return is_streaming(fetch) && (evbuffer_get_length(fetch->queue) || fetch->inflater_holds);
}

uint64_t fetch_backlog_ms(const struct fetch *fetch)
{
	return fetch && has_undelivered(fetch) ? monotonic_ms() - fetch->queued_ms : 0;
}

static void deliver_piece(struct fetch *fetch)
{
	size_t size = evbuffer_get_contiguous_space(fetch->queue);
	const char *data;
	int err;

	size = MIN(size ?: evbuffer_get_length(fetch->queue), PIECE_MAX);
	data = (const char *)evbuffer_pullup(fetch->queue, size);
	if (size && !data)
		err = -ENOMEM;
	else if (fetch->inflater)
		err = inflate_piece(fetch, data, &size);
	else
		err = fetch->request.on_data(fetch->request.context, data, size);
	evbuffer_drain(fetch->queue, err < 0 ? SIZE_MAX : size);
	if (err < 0) {
		fetch->error = 0;
		fetch->inflater_holds = false;
		finish(fetch, err, strerror(-err));
	} else if (fetch->paused && evbuffer_get_length(fetch->queue) < QUEUE_MAX / 2) {
		fetch->paused = false;
		if (curl_easy_pause(fetch->easy, CURLPAUSE_CONT))
			finish(fetch, -EIO, "the transfer could not be resumed");
	}
	timer_arm(fetch->deliver, 0);
}

static void deliver_result(struct fetch *fetch)
{
	struct fetch_result result = { .error = fetch->error, .status = fetch->status };
	curl_off_t retry_after = 0;

	curl_easy_getinfo(fetch->easy, CURLINFO_RETRY_AFTER, &retry_after);
	result.retry_after_s = retry_after > 0 && retry_after < INT32_MAX ? retry_after : 0;
	result.body_size = evbuffer_get_length(fetch->queue);
	if (evbuffer_add(fetch->queue, "", 1) == 0)
		result.body = (const char *)evbuffer_pullup(fetch->queue, -1);
	if (!result.body)
		result = (struct fetch_result){ .error = -ENOMEM, .body = "" };

	result.message = result.error ? fetch->message : "";
	if (result.error == -EMSGSIZE)
		result.message = "the reply is larger than 16 MiB";
	else if (result.error && !*result.message)
		result.message = strerror(-result.error);
	if (fetch->request.on_done)
		fetch->request.on_done(fetch->request.context, &result);
	fetch->cancelled = true;
}

static void on_deliver(evutil_socket_t fd, short what, void *context)
{
	struct fetch *fetch = context;

	fetch->calling = true;
	if (!fetch->announced && succeeded(fetch) && fetch->request.on_open) {
		fetch->announced = true;
		fetch->request.on_open(fetch->request.context);
		timer_arm(fetch->deliver, 0);
	} else if (has_undelivered(fetch)) {
		deliver_piece(fetch);
	} else if (fetch->finished) {
		deliver_result(fetch);
	}
	fetch->calling = false;
	if (fetch->cancelled)
		fetch_free(fetch);
}

/* ---- libcurl on the loop ---- */

static int errno_of(CURLcode code)
{
	switch (code) {
	case CURLE_OK:
		return 0;
	case CURLE_OPERATION_TIMEDOUT:
		return -ETIMEDOUT;
	case CURLE_COULDNT_CONNECT:
		return -ECONNREFUSED;
	case CURLE_COULDNT_RESOLVE_HOST:
	case CURLE_COULDNT_RESOLVE_PROXY:
		return -EHOSTUNREACH;
	case CURLE_PEER_FAILED_VERIFICATION:
		return -EKEYREJECTED;
	case CURLE_OUT_OF_MEMORY:
		return -ENOMEM;
	default:
		return -EIO;
	}
}

static void run_curl(struct fetcher *fetcher, curl_socket_t fd, int events)
{
	const CURLMsg *message;
	int count;

	curl_multi_socket_action(fetcher->multi, fd, events, &count);
	while ((message = curl_multi_info_read(fetcher->multi, &count))) {
		CURLcode code = message->data.result;
		struct fetch *fetch;

		curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &fetch);
		finish(fetch, errno_of(code), *fetch->message ? NULL : curl_easy_strerror(code));
	}
}

static void on_ready(evutil_socket_t fd, short what, void *context)
{
	run_curl(context, fd,
		 (what & EV_READ ? CURL_CSELECT_IN : 0) | (what & EV_WRITE ? CURL_CSELECT_OUT : 0));
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	run_curl(context, CURL_SOCKET_TIMEOUT, 0);
}

static int set_timer(CURLM *multi, long ms, void *context)
{
	struct fetcher *fetcher = context;

	if (ms < 0)
		evtimer_del(fetcher->timer);
	else
		timer_arm(fetcher->timer, ms);
	return 0;
}

static void forget_socket(struct fetcher *fetcher, struct socket_watch *watch)
{
	if (watch->event)
		event_free(watch->event);
	DL_DELETE(fetcher->sockets, watch);
	free(watch);
}

/* Failing here would end every transfer, so a socket that cannot be watched is left to time out. */
static int set_socket(CURL *easy, curl_socket_t fd, int what, void *context, void *assigned)
{
	short events = (what & CURL_POLL_IN ? EV_READ : 0) | (what & CURL_POLL_OUT ? EV_WRITE : 0);
	struct fetcher *fetcher = context;
	struct socket_watch *watch;

	if (assigned)
		forget_socket(fetcher, assigned);
	watch = what == CURL_POLL_REMOVE ? NULL : calloc(1, sizeof(*watch));
	if (watch) {
		DL_APPEND(fetcher->sockets, watch);
		watch->event = event_new(fetcher->base, fd, events | EV_PERSIST, on_ready, fetcher);
		if (watch->event)
			event_add(watch->event, NULL);
	}
	curl_multi_assign(fetcher->multi, fd, watch);
	return 0;
}

int fetcher_new(struct fetcher **out, struct event_base *base)
{
	AUTO(fetcher_free) struct fetcher *fetcher = calloc(1, sizeof(*fetcher));

	if (!fetcher || curl_global_init(CURL_GLOBAL_DEFAULT))
		return -ENOMEM;
	fetcher->base = base;
	fetcher->timer = evtimer_new(base, on_timer, fetcher);
	fetcher->multi = curl_multi_init();
	if (!fetcher->timer || !fetcher->multi)
		return -ENOMEM;
	curl_multi_setopt(fetcher->multi, CURLMOPT_SOCKETFUNCTION, set_socket);
	curl_multi_setopt(fetcher->multi, CURLMOPT_SOCKETDATA, fetcher);
	curl_multi_setopt(fetcher->multi, CURLMOPT_TIMERFUNCTION, set_timer);
	curl_multi_setopt(fetcher->multi, CURLMOPT_TIMERDATA, fetcher);
	*out = take(fetcher);
	return 0;
}

void fetcher_free(struct fetcher *fetcher)
{
	if (!fetcher)
		return;
	while (fetcher->fetches)
		fetch_free(fetcher->fetches);
	curl_multi_cleanup(fetcher->multi);
	while (fetcher->sockets)
		forget_socket(fetcher, fetcher->sockets);
	timer_free(fetcher->timer);
	free(fetcher->roots);
	free(fetcher);
}

unsigned int fetcher_refusals(const struct fetcher *fetcher)
{
	return fetcher->refusals;
}

/* ---- Starting ---- */

static int set_callbacks(struct fetch *fetch)
{
	if (SET(PRIVATE, fetch) || SET(ERRORBUFFER, fetch->message) ||
	    SET(WRITEFUNCTION, on_body) || SET(WRITEDATA, fetch) ||
	    SET(HEADERFUNCTION, on_header) || SET(HEADERDATA, fetch))
		return -ENOTSUP;
	return 0;
}

int fetch_start(struct fetcher *fetcher, const struct fetch_request *request, struct fetch **out)
{
	AUTO(fetch_free) struct fetch *fetch = calloc(1, sizeof(*fetch));
	int err;

	if (!fetch)
		return -ENOMEM;
	fetch->fetcher = fetcher;
	fetch->request = *request;
	DL_APPEND(fetcher->fetches, fetch);
	fetch->easy = curl_easy_init();
	fetch->queue = evbuffer_new();
	fetch->deliver = evtimer_new(fetcher->base, on_deliver, fetch);
	fetch->silence = evtimer_new(fetcher->base, on_silence, fetch);
	if (!fetch->easy || !fetch->queue || !fetch->deliver || !fetch->silence)
		return -ENOMEM;

	err = set_callbacks(fetch);
	if (!err)
		err = fetch_set_options(fetch, request);
	if (err)
		return err;
	if (curl_multi_add_handle(fetcher->multi, fetch->easy))
		return -ENOMEM;
	restart_silence_timer(fetch);
	if (out)
		*out = fetch;
	fetch = NULL;
	return 0;
}

const char *fetch_header(struct fetch *fetch, const char *name)
{
	struct curl_header *header;

	return curl_easy_header(fetch->easy, name, 0, CURLH_HEADER, -1, &header) ? NULL
										 : header->value;
}
