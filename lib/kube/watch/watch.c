/*
 * List, then watch from the list's version. A watch that ends or falls silent is resumed where it
 * was; only a version that the server has forgotten, or a garbled stream, costs another list.
 */
#include "lib/kube/watch/watch.h"

#include <errno.h>
#include <string.h>
#include <sys/param.h>

#include "lib/base/backoff.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"
#include "lib/kube/watch/query.h"

#define PAGE_SIZE_MAX 500
/* A list that took less than this would have fitted into one reply. */
#define QUICK_LIST_MS 20000
#define BACKOFF_MIN_MS 200
#define BACKOFF_MAX_MS 15000
#define RETRY_AFTER_MAX_S 120
#define ABSENT_POLL_MS 10000
/* A watch that lasted this long, or brought an event, shows that the server is well. */
#define HEALTHY_WATCH_MS 1000
#define SPREAD_PODS_PER_S 2500
#define SPREAD_MAX_MS 60000
#define REPEAT_LOG_MS 60000
#define BURST_GAP_MS 10
#define BURST_BATCH_MS 100

static bool take_flag(bool *flag)
{
	bool was_set = *flag;

	*flag = false;
	return was_set;
}

static const char *resource(const struct watch *watch)
{
	return kube_kinds[watch->reflector.kind].resource;
}

static void back_off(struct watch *watch, unsigned int retry_after_s)
{
	unsigned int delay_ms = backoff_double(&watch->backoff_ms, BACKOFF_MIN_MS,
					       watch->options.backoff_max_ms ?: BACKOFF_MAX_MS);

	timer_arm(watch->timer,
		  MIN(retry_after_s, RETRY_AFTER_MAX_S) * 1000 + backoff_jitter(delay_ms));
}

static void failed(struct watch *watch, const struct parse_error *why, unsigned int retry_after_s)
{
	uint64_t now = monotonic_ms();

	if (!*watch->failure.message || now - watch->logged_ms >= REPEAT_LOG_MS) {
		log_warn("cannot %s %s at %s: %s; trying again", watch->listing ? "list" : "watch",
			 resource(watch), kube_client_server(watch->options.client), why->message);
		watch->logged_ms = now;
	}
	watch->failure = *why;
	watch->errors++;
	watch->misses = 0;
	free(take(watch->next_page));
	back_off(watch, retry_after_s);
	watch->options.on_failure(watch->options.context);
}

static void note_current(struct watch *watch)
{
	if (*watch->failure.message)
		log_info("reading %s again", resource(watch));
	watch->failure.message[0] = '\0';
	watch->heard_ms = monotonic_ms();
}

static void on_open(void *context)
{
	struct watch *watch = context;

	watch->opened_ms = monotonic_ms();
	if (!watch->listing)
		note_current(watch);
	watch->catching_up &= !watch->via_relay;
}

/*
 * The store's subscribers compile at the end of a batch. A lone event is a batch at once. The rest
 * of a burst shares one, which ends when the stream pauses, or after BURST_BATCH_MS at the latest.
 */
static void flush_unless_in_burst(struct watch *watch)
{
	uint64_t now = monotonic_ms();

	if (!evtimer_pending(watch->burst_over, NULL) ||
	    now - watch->flushed_ms >= BURST_BATCH_MS) {
		watch->flushed_ms = now;
		store_flush(watch->reflector.store);
	}
	timer_arm(watch->burst_over, BURST_GAP_MS);
}

static void on_burst_over(evutil_socket_t fd, short what, void *store)
{
	store_flush(store);
}

static int on_data(void *context, const char *data, size_t size)
{
	struct watch *watch = context;

	watch->feed_error = reflector_feed(&watch->reflector, data, size);
	flush_unless_in_burst(watch);
	if (!watch->listing && !watch->feed_error)
		note_current(watch);
	return watch->feed_error;
}

static void set_absent(struct watch *watch, bool absent)
{
	if (absent != watch->absent)
		log_info("the API server %s %s", absent ? "does not serve" : "now serves",
			 resource(watch));
	watch->absent = absent;
}

static int end_page(struct watch *watch)
{
	char *next_page;
	int err = reflector_end_page(&watch->reflector, &next_page);

	if (err)
		return err;
	free(watch->next_page);
	watch->next_page = next_page;
	if (!next_page) {
		watch->lists++;
		watch->misses = 0;
		watch->listed_ms = monotonic_ms();
		watch->listing = watch->needs_latest = watch->catching_up = false;
		if (watch->listed_ms - watch->list_began_ms < QUICK_LIST_MS) {
			watch->method = LIST_WHOLE;
			watch->page_size = PAGE_SIZE_MAX;
		}
		set_absent(watch, false);
		note_current(watch);
	}
	if (watch->listing || !watch->reflector.paused)
		timer_arm(watch->timer, 0);
	return 0;
}

static void on_version(void *context, const struct fetch_result *result)
{
	AUTO(cJSON_Delete) cJSON *json = NULL;
	struct watch *watch = context;
	struct parse_error why;

	watch->fetch = NULL;
	json_parse(&json, result->body, result->body_size, NULL);
	if (json_get(json, "gitVersion")) {
		timer_arm(watch->timer, 0);
		return;
	}
	kube_describe(result, &why);
	failed(watch, &why, result->retry_after_s);
}

/*
 * A kind is absent when neither of its versions is served, both before and after the server has
 * shown itself to be an API server. A balancer's own 404 must not make policies vanish.
 */
static void not_served(struct watch *watch)
{
	const struct kube_kind_info *info = &kube_kinds[watch->reflector.kind];
	struct kube_request request = { .path = "/version",
					.silence_ms = watch->options.silence_ms,
					.on_done = on_version,
					.context = watch };
	struct parse_error why;

	free(take(watch->next_page));
	watch->other_version = !watch->other_version;
	watch->misses += strcmp(info->api_version, info->other_api_version) == 0;
	watch->detour = true;
	if (++watch->misses % 2) {
		timer_arm(watch->timer, 0);
	} else if (watch->misses == 2) {
		if (kube_start(watch->options.client, &request, &watch->fetch, &why))
			failed(watch, &why, 0);
	} else {
		bool asks_relay = watch->options.relay && !watch->absent;

		set_absent(watch, true);
		note_current(watch);
		reflector_set_empty(&watch->reflector);
		watch->detour = watch->needs_latest = false;
		watch->backoff_ms = 0;
		timer_arm(watch->timer, asks_relay ? 0 : backoff_jitter(ABSENT_POLL_MS));
	}
}

static void on_list_done(void *context, const struct fetch_result *result)
{
	struct watch *watch = context;
	bool complete = !kube_errno(result) || watch->feed_error == REFLECTOR_STREAM_ENDED;
	struct parse_error why;
	char *page;

	watch->fetch = NULL;
	if (complete && end_page(watch) == 0)
		return;
	if (kube_errno(result) == -ENOENT && kube_kinds[watch->reflector.kind].other_api_version) {
		not_served(watch);
		return;
	}
	why = watch->reflector.error;
	if (!complete && !watch->feed_error)
		kube_describe(result, &why);
	page = query_adapt_list(watch, result);
	failed(watch, &why, result->retry_after_s);
	watch->next_page = page;
}

unsigned int watch_spread_ms(size_t pods)
{
	uint64_t most = (uint64_t)pods * 1000 / SPREAD_PODS_PER_S;

	return arc4random_uniform(MIN(most, SPREAD_MAX_MS) + 1);
}

/* When a server restarts, every agent lists again, and each list of pods costs it seconds. */
static unsigned int spread_s(const struct watch *watch)
{
	if (watch->reflector.kind != KUBE_POD)
		return 0;
	return watch_spread_ms(store_count(watch->reflector.store, KUBE_POD)) / 1000;
}

static void on_watch_done(void *context, const struct fetch_result *result)
{
	struct watch *watch = context;
	struct reflector *reflector = &watch->reflector;
	int status = reflector->status ?: result->status;
	struct parse_error why = reflector->error;
	bool healthy = watch->opened_ms && !watch->feed_error &&
		       (reflector->changes != watch->changes_before ||
			monotonic_ms() - watch->opened_ms >= HEALTHY_WATCH_MS);

	watch->fetch = NULL;
	/* The server opens a watch before it finds that it cannot serve it. */
	if (watch->feed_error && reflector->changes == watch->changes_before)
		watch->heard_ms = watch->heard_before_ms;
	if (healthy) {
		/* If the server is in trouble, the next request will say so. */
		log_debug("resuming the watch of %s: %s", resource(watch),
			  result->error ? result->message : "it ended");
		watch->backoff_ms = 0;
		back_off(watch, 0);
	} else if (status == 410 || status == 404) {
		log_info("listing %s again, since the watch cannot be resumed", resource(watch));
		watch->listing = watch->searches_first = true;
		/* Forget the back-off of an outage, unless lists keep expiring at once. */
		if (monotonic_ms() - watch->listed_ms > BACKOFF_MAX_MS)
			watch->backoff_ms = 0;
		back_off(watch, spread_s(watch));
	} else if (!kube_errno(result)) {
		back_off(watch, 0);
	} else {
		if (!watch->feed_error)
			kube_describe(result, &why);
		failed(watch, &why, reflector->retry_after_s ?: result->retry_after_s);
		watch->listing = status == 504 || (watch->feed_error && status != 429);
	}
}

/* ---- Through a relay. Whatever it cannot answer is asked of the API server. ---- */

static void take_detour(struct watch *watch)
{
	watch->detour = true;
	timer_arm(watch->timer, api_relay_spread_ms(watch->options.relay));
}

static void on_relay_refusal(struct watch *watch, const struct fetch_result *result)
{
	if (result->status == 429) {
		back_off(watch, MAX(result->retry_after_s, spread_s(watch)));
	} else if (result->status == 410 && watch->catching_up) {
		watch->listing = true;
		back_off(watch, spread_s(watch));
	} else {
		watch->catching_up = result->status == 410;
		if (result->status != 410 && result->status != 412 && result->status != 504)
			api_relay_note_refusal(watch->options.relay, resource(watch), result);
		take_detour(watch);
	}
}

static void on_relay_done(void *context, const struct fetch_result *result)
{
	struct watch *watch = context;
	struct parse_error why;

	watch->fetch = NULL;
	if (!result->error && result->status != 200 && result->status != 401 &&
	    result->status != 503) {
		on_relay_refusal(watch, result);
		return;
	}
	if (!kube_errno(result) && (!watch->listing || watch->absent)) {
		if (monotonic_ms() - watch->opened_ms >= HEALTHY_WATCH_MS)
			watch->backoff_ms = 0;
		back_off(watch, 0);
		return;
	}
	if (!kube_errno(result) && end_page(watch) == 0)
		return;
	why = watch->reflector.error;
	if (kube_errno(result) && !watch->feed_error)
		kube_describe(result, &why);
	watch->errors++;
	watch->awaits_relay = true;
	api_relay_failed(watch->options.relay, why.message);
}

/* While a kind is absent, the relay holds the request open in place of being polled. */
static int on_absent_data(void *context, const char *data, size_t size)
{
	note_current(context);
	return 0;
}

static void on_relay_change(void *context)
{
	struct watch *watch = context;
	bool can_return = !watch->listing && api_relay_replica(watch->options.relay);

	if (take_flag(&watch->awaits_relay))
		timer_arm(watch->timer, 0);
	else if (api_relay_has_moved(watch->options.relay) && (watch->via_relay || can_return))
		watch_reconnect(watch);
}

/* Returns false if the request must wait for on_relay_change(). */
static bool choose_server(struct watch *watch)
{
	struct api_relay *relay = watch->options.relay;

	watch->via_relay = false;
	if (take_flag(&watch->detour) || !relay || !query_suits_relay(watch))
		return true;
	if (take_flag(&watch->searches_first) && !api_relay_replica(relay))
		api_relay_search(relay);
	watch->via_relay = api_relay_replica(relay);
	watch->awaits_relay = api_relay_is_awaited(relay);
	return !watch->awaits_relay;
}

/* ---- Requests ---- */

static void begin_reply(struct watch *watch)
{
	watch->opened_ms = 0;
	watch->feed_error = 0;
	watch->heard_before_ms = watch->heard_ms;
	watch->changes_before = watch->reflector.changes;
	if (watch->via_relay && watch->listing)
		watch->method = LIST_WHOLE;
	if (watch->listing && !watch->next_page) {
		watch->list_began_ms = monotonic_ms();
		reflector_begin_list(&watch->reflector);
	}
	if (!watch->listing)
		reflector_begin_watch(&watch->reflector);
	else if (watch->method == LIST_STREAMED)
		reflector_begin_streamed_list(&watch->reflector);
	else if (watch->method == LIST_REPLAYED)
		reflector_begin_replayed_list(&watch->reflector, watch->outlasted_version);
	else
		reflector_begin_page(&watch->reflector);
}

static void send_request(struct watch *watch)
{
	AUTO(free) char *path = NULL;
	struct parse_error why = { .message = "out of memory" };
	struct kube_request request = { .silence_ms = watch->options.silence_ms,
					.gzip = true,
					.received = &watch->received_bytes,
					.on_open = on_open,
					.on_data = on_data,
					.on_done = watch->listing ? on_list_done : on_watch_done,
					.context = watch };

	begin_reply(watch);
	request.path = path = query_make(watch);
	if (watch->via_relay) {
		request.other_server = api_relay_replica(watch->options.relay);
		request.silence_ms =
			API_RELAY_SILENT_BEATS * api_relay_beat_ms(watch->reflector.kind);
		request.on_data = watch->absent ? on_absent_data : on_data;
		request.on_done = on_relay_done;
	}
	if (path && kube_start(watch->options.client, &request, &watch->fetch, &why) == 0)
		return;
	watch->detour = watch->via_relay;
	failed(watch, &why, 0);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	struct watch *watch = context;

	if (!watch->listing && reflector_sweep(&watch->reflector))
		timer_arm(watch->timer, 0);
	else if (choose_server(watch))
		send_request(watch);
}

int watch_start(struct watch *watch, enum kube_kind kind, const struct watch_options *options)
{
	watch->options = *options;
	watch->reflector.store = options->store;
	watch->reflector.kind = kind;
	watch->reflector.paused = options->paused;
	watch->reflector.sink = options->sink;
	watch->page_size = PAGE_SIZE_MAX;
	watch->listing = true;
	watch->heard_ms = monotonic_ms();
	watch->timer = evtimer_new(options->base, on_timer, watch);
	watch->burst_over = evtimer_new(options->base, on_burst_over, options->store);
	if (!watch->timer || !watch->burst_over)
		return -ENOMEM;
	watch->relay_listener = (struct listener){ .changed = on_relay_change, .context = watch };
	if (options->relay)
		api_relay_listen(options->relay, &watch->relay_listener);
	/* These are not read ahead: they are small, and a pod may be waiting for its policy. */
	if (!options->paused || !(KUBE_BIT(kind) & NEVER_STALE))
		timer_arm(watch->timer, 0);
	return 0;
}

void watch_resume(struct watch *watch)
{
	if (reflector_resume(&watch->reflector)) {
		fetch_cancel(take(watch->fetch));
		watch->listing = true;
		failed(watch, &watch->reflector.error, 0);
	} else if (!watch->fetch && !watch->awaits_relay && !evtimer_pending(watch->timer, NULL)) {
		timer_arm(watch->timer, 0);
	}
}

/* If no request is under way, a wait is. It is not cut short: the server may have asked for it. */
void watch_reconnect(struct watch *watch)
{
	if (!watch->fetch)
		return;
	fetch_cancel(take(watch->fetch));
	timer_arm(watch->timer, 0);
}

void watch_select_node(struct watch *watch, const char *node)
{
	watch->node = node;
	watch->listing |= !node;
	free(take(watch->next_page));
	watch_reconnect(watch);
}

static bool is_watched(const struct watch *watch, const struct kube_object *object)
{
	if (!watch->timer)
		return false;
	if (object->kind == KUBE_LEASE)
		return strcmp(object->namespace, watch->options.namespace) == 0 &&
		       labels_get(&object->labels, KUBE_LEASE_LABEL);
	return !watch->node || strcmp(kube_as_pod(object)->node, watch->node) == 0;
}

int watch_offer(struct watch *watch, const struct kube_object *object)
{
	return is_watched(watch, object) ? reflector_offer(&watch->reflector, object) : 0;
}

uint64_t watch_open_for_ms(const struct watch *watch)
{
	if (watch->listing || !watch->fetch || !watch->opened_ms)
		return 0;
	return monotonic_ms() - watch->opened_ms;
}

void watch_stop(struct watch *watch)
{
	fetch_cancel(watch->fetch);
	timer_free(watch->timer);
	timer_free(watch->burst_over);
	free(watch->next_page);
	reflector_clear(&watch->reflector);
}
