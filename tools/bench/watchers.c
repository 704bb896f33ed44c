/*
 * weft-watchers KUBECONFIG COUNT VERSION [TOKEN_FOLDER]
 *
 * Many agents' sessions in one process, through the relay if there is a folder with a token for
 * each. They resume from VERSION instead of listing, and parse each event but keep nothing. Each
 * line on standard input is answered with a line of JSON about all of them. A lone watcher also
 * says when each event came.
 */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>

#include "lib/base/array.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "lib/base/timer.h"
#include "lib/kube/decode/decode.h"
#include "lib/kube/session/session.h"

#define COUNT_MAX 10000
#define STARTING_MAX 20
#define START_POLL_MS 20

struct arrival {
	uint64_t version;
	uint64_t time_ns;
};

struct watcher {
	struct kube_session *session;
	struct reflector_sink sink;
	char *name;
	char *token_file;
};

static struct {
	struct event_base *base;
	struct store *store;
	struct event *start_timer;
	const char *kubeconfig;
	const char *token_folder;
	int64_t count;
	int64_t version;
	struct watcher *watchers;
	int64_t started;
	int64_t connected;
	uint64_t events;
	ARRAY(, struct arrival) arrivals;
} self;

static void ignore(void *context)
{
}

static int on_object(void *context, enum reflector_change change, cJSON *json)
{
	const char *version = json_string(json, "metadata.resourceVersion", "");

	self.events++;
	if (self.count == 1)
		array_push(self.arrivals.items, self.arrivals.count,
			   { kube_parse_version(version), clock_ns(CLOCK_MONOTONIC) });
	return 0;
}

static void start_watcher(struct watcher *watcher)
{
	struct kube_session_options options = {
		.client = { .kubeconfig = self.kubeconfig },
		.watch = { .base = self.base,
			   .store = self.store,
			   .sink = &watcher->sink,
			   .namespace = "kube-system",
			   .silence_ms = 90000,
			   .on_failure = ignore },
		.kinds = KUBE_ALL_KINDS,
		.component = "weft-watchers",
	};
	struct parse_error error;

	watcher->sink = (struct reflector_sink){ ignore, on_object, watcher };
	options.node_name = watcher->name = text_printf("%td", watcher - self.watchers);
	if (self.token_folder)
		options.relay_token_file = watcher->token_file =
			text_printf("%s/%s", self.token_folder, watcher->name);
	if (kube_session_open(&watcher->session, &options, &error))
		exit(fail(EXIT_FAILURE, "%s", error.message));
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		struct watch *watch = &watcher->session->watches[kind];

		/* The benchmark's server has none of the kinds that a server may lack. */
		watch->absent = kube_kinds[kind].other_api_version;
		watch->listing = watch->absent;
		watch->reflector.version = watch->absent ? 0 : self.version;
	}
}

static bool uses_right_server(const struct watcher *watcher)
{
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		if (watcher->session->watches[kind].via_relay != !!self.token_folder)
			return false;
	}
	return true;
}

static bool is_connected(const struct watcher *watcher)
{
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		const struct watch *watch = &watcher->session->watches[kind];

		if (!watch->absent && !watch_open_for_ms(watch))
			return false;
	}
	return uses_right_server(watcher);
}

/* A few at a time, or this one process would be too slow for its own time limits. */
static void start_more(evutil_socket_t fd, short what, void *context)
{
	while (self.connected < self.started && is_connected(&self.watchers[self.connected]))
		self.connected++;
	while (self.started < self.count && self.started - self.connected < STARTING_MAX)
		start_watcher(&self.watchers[self.started++]);
	if (self.connected < self.count)
		timer_arm(self.start_timer, START_POLL_MS);
}

static void report(evutil_socket_t fd, short what, void *context)
{
	int64_t connected = 0;
	uint64_t bytes = 0;

	if (read(fd, &(char){ 0 }, 1) != 1)
		exit(EXIT_SUCCESS);
	for (int64_t i = 0; i < self.started; i++) {
		connected += i < self.connected && uses_right_server(&self.watchers[i]);
		for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++)
			bytes += self.watchers[i].session->watches[kind].received_bytes;
	}
	printf("{\"connected\":%" PRId64 ",\"bytes\":%" PRIu64 ",\"events\":%" PRIu64
	       ",\"arrivals\":[",
	       connected, bytes, self.events);
	for (size_t i = 0; i < self.arrivals.count; i++)
		printf("%s[%" PRIu64 ",%" PRIu64 "]", i ? "," : "", self.arrivals.items[i].version,
		       self.arrivals.items[i].time_ns);
	self.arrivals.count = 0;
	puts("]}");
	fflush(stdout);
}

int main(int argc, char **argv)
{
	struct event *input;

	if (argc < 4 || argc > 5 || text_parse_int(argv[2], 1, COUNT_MAX, &self.count) ||
	    text_parse_int(argv[3], 1, INT64_MAX, &self.version))
		return fail(EXIT_FAILURE, "expected KUBECONFIG COUNT VERSION [TOKEN_FOLDER]");
	self.kubeconfig = argv[1];
	self.token_folder = argv[4];
	self.watchers = calloc(self.count, sizeof(*self.watchers));
	self.base = event_base_new();
	if (!self.watchers || !self.base || store_new(&self.store))
		return fail(EXIT_FAILURE, "out of memory");
	log_set_level(LOG_LEVEL_WARN);
	signal(SIGPIPE, SIG_IGN);
	self.start_timer = evtimer_new(self.base, start_more, NULL);
	input = event_new(self.base, STDIN_FILENO, EV_READ | EV_PERSIST, report, NULL);
	if (!self.start_timer || !input || event_add(input, NULL))
		return fail(EXIT_FAILURE, "out of memory");
	timer_arm(self.start_timer, 0);
	return event_base_dispatch(self.base) < 0;
}
