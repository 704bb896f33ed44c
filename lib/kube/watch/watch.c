/*
 * List, then watch from the list's version. A watch that ends or falls silent is resumed where it
 * was; only a version that the server has forgotten, or a garbled stream, costs another list.
 */
#include "lib/kube/watch/watch.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "lib/base/backoff.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "lib/base/timer.h"

#define PAGE_LIMIT "500"
#define BACKOFF_MIN_MS 200
#define BACKOFF_MAX_MS 15000
#define RETRY_AFTER_MAX_S 120
#define ABSENT_POLL_MS 10000
#define WATCH_SECONDS 600
/* A watch that lasted this long, or brought an event, shows that the server is well. */
#define HEALTHY_WATCH_MS 1000
#define SPREAD_PODS_PER_S 2500
#define SPREAD_MAX_MS 60000
#define REPEAT_LOG_MS 60000
#define BURST_GAP_MS 10
#define BURST_BATCH_MS 100

static char *path_of(const struct kube_kind_info *info, const char *api_version,
		     const char *namespace, const char *name)
{
	AUTO(free) char *in = text_url_encode(info->namespaced && namespace ? namespace : "");
	AUTO(free) char *item = text_url_encode(name ?: "");

	if (!in || !item)
		return NULL;
	return text_printf("/api%s/%s%s%s/%s%s%s", strchr(api_version, '/') ? "s" : "", api_version,
			   *in ? "/namespaces/" : "", in, info->resource, *item ? "/" : "", item);
}

char *kube_path(enum kube_kind kind, const char *namespace, const char *name)
{
	return path_of(&kube_kinds[kind], kube_kinds[kind].api_version, namespace, name);
}

static const char *resource(const struct watch *watch)
{
	return kube_kinds[watch->reflector.kind].resource;
}

static void back_off(struct watch *watch, unsigned int retry_after_s)
{
	unsigned int delay_ms = backoff_double(&watch->backoff_ms, BACKOFF_MIN_MS, BACKOFF_MAX_MS);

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

static void page_done(struct watch *watch)
{
	free(take(watch->next_page));
	if (reflector_end_page(&watch->reflector, &watch->next_page)) {
		failed(watch, &watch->reflector.error, 0);
		return;
	}
	if (!watch->next_page) {
		watch->lists++;
		watch->misses = 0;
		watch->listed_ms = monotonic_ms();
		watch->listing = watch->needs_latest = false;
		set_absent(watch, false);
		note_current(watch);
	}
	if (watch->listing || !watch->reflector.paused)
		timer_arm(watch->timer, 0);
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
	struct kube_request request = { .path = "/version",
					.silence_ms = watch->options.silence_ms,
					.on_done = on_version,
					.context = watch };
	struct parse_error why;

	free(take(watch->next_page));
	watch->other_version = !watch->other_version;
	if (++watch->misses % 2) {
		timer_arm(watch->timer, 0);
	} else if (watch->misses == 2) {
		if (kube_start(watch->options.client, &request, &watch->fetch, &why))
			failed(watch, &why, 0);
	} else {
		set_absent(watch, true);
		note_current(watch);
		reflector_set_empty(&watch->reflector);
		watch->backoff_ms = 0;
		timer_arm(watch->timer, backoff_jitter(ABSENT_POLL_MS));
	}
}

static void on_list_done(void *context, const struct fetch_result *result)
{
	struct watch *watch = context;
	struct parse_error why = watch->reflector.error;

	watch->fetch = NULL;
	if (!kube_errno(result)) {
		page_done(watch);
	} else if (kube_errno(result) == -ENOENT &&
		   kube_kinds[watch->reflector.kind].other_api_version) {
		not_served(watch);
	} else {
		/* 410: the version or the page is too old. 504: the version is too new. */
		watch->needs_latest |= result->status == 410 || result->status == 504;
		if (!watch->feed_error)
			kube_describe(result, &why);
		failed(watch, &why, result->retry_after_s);
	}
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
		watch->listing = true;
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

/*
 * These kinds are never listed from a cache. Stale Leases could give two nodes the same addresses,
 * and stale policies or Namespaces would undo what the previous agent enforced.
 */
#define NEVER_STALE (KUBE_BIT(KUBE_LEASE) | KUBE_POLICY_KINDS | KUBE_BIT(KUBE_NAMESPACE))

/*
 * The first list of any other kind may come from any server's cache, which is far cheaper for it.
 * Later ones must not be older than what the store holds.
 */
static void write_query(const struct watch *watch, const char *page, FILE *out)
{
	uint64_t version = watch->reflector.version;

	if (!watch->listing)
		fprintf(out,
			"?watch=1&allowWatchBookmarks=true&resourceVersion=%" PRIu64
			"&timeoutSeconds=%u",
			version, backoff_jitter(WATCH_SECONDS));
	else if (*page)
		fprintf(out, "?limit=" PAGE_LIMIT "&continue=%s", page);
	else if (watch->needs_latest || KUBE_BIT(watch->reflector.kind) & NEVER_STALE)
		fputs("?limit=" PAGE_LIMIT, out);
	else if (version)
		fprintf(out, "?resourceVersion=%" PRIu64 "&resourceVersionMatch=NotOlderThan",
			version);
	else
		fputs("?limit=" PAGE_LIMIT "&resourceVersion=0", out);
	if (watch->reflector.kind == KUBE_LEASE)
		fputs("&labelSelector=" KUBE_LEASE_LABEL, out);
}

static char *make_path(const struct watch *watch)
{
	const struct kube_kind_info *info = &kube_kinds[watch->reflector.kind];
	const char *version = watch->other_version ? info->other_api_version : info->api_version;
	const char *namespace =
		watch->reflector.kind == KUBE_LEASE ? watch->options.namespace : NULL;
	AUTO(free) char *collection = path_of(info, version, namespace, NULL);
	AUTO(free) char *page = text_url_encode(watch->next_page ?: "");
	AUTO(free) char *node = text_url_encode(watch->node ?: "");
	char *path = NULL;
	size_t size;
	FILE *out = page && node && collection ? open_memstream(&path, &size) : NULL;

	if (!out)
		return NULL;
	fputs(collection, out);
	write_query(watch, page, out);
	if (*node)
		fprintf(out, "&fieldSelector=spec.nodeName%%3D%s", node);
	fclose(out);
	return path;
}

static void send_request(struct watch *watch)
{
	AUTO(free) char *path = make_path(watch);
	struct parse_error why = { .message = "out of memory" };
	struct kube_request request = { .path = path,
					.silence_ms = watch->options.silence_ms,
					.on_open = on_open,
					.on_data = on_data,
					.on_done = watch->listing ? on_list_done : on_watch_done,
					.context = watch };

	watch->opened_ms = 0;
	watch->feed_error = 0;
	watch->heard_before_ms = watch->heard_ms;
	watch->changes_before = watch->reflector.changes;
	if (watch->listing && !watch->next_page)
		reflector_begin_list(&watch->reflector);
	if (watch->listing)
		reflector_begin_page(&watch->reflector);
	else
		reflector_begin_watch(&watch->reflector);
	if (!path || kube_start(watch->options.client, &request, &watch->fetch, &why))
		failed(watch, &why, 0);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	struct watch *watch = context;

	if (!watch->listing && reflector_sweep(&watch->reflector))
		timer_arm(watch->timer, 0);
	else
		send_request(watch);
}

int watch_start(struct watch *watch, enum kube_kind kind, const struct watch_options *options)
{
	watch->options = *options;
	watch->reflector.store = options->store;
	watch->reflector.kind = kind;
	watch->reflector.paused = options->paused;
	watch->listing = true;
	watch->heard_ms = monotonic_ms();
	watch->timer = evtimer_new(options->base, on_timer, watch);
	watch->burst_over = evtimer_new(options->base, on_burst_over, options->store);
	if (!watch->timer || !watch->burst_over)
		return -ENOMEM;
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
	} else if (!watch->fetch && !evtimer_pending(watch->timer, NULL)) {
		timer_arm(watch->timer, 0);
	}
}

/* If no request is under way, a wait is. It is not cut short: the server may have asked for it. */
void watch_select_node(struct watch *watch, const char *node)
{
	watch->node = node;
	watch->listing |= !node;
	free(take(watch->next_page));
	if (!watch->fetch)
		return;
	fetch_cancel(take(watch->fetch));
	timer_arm(watch->timer, 0);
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
