#include "agent/host/imds_poller.h"

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/param.h>

#include "agent/core/agent.h"
#include "lib/base/backoff.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"
#include "lib/http/fetch.h"
#include "lib/http/metrics.h"

#define NETWORK_URL "http://169.254.169.254/metadata/instance/network?api-version=2021-01-01"
#define REPLY_SIZE_MAX (1 << 20)
#define TIMEOUT_MS 5000

#define GAP_MS 1000
#define BACKOFF_MAX_MS 8000
#define RETRY_AFTER_MAX_S 60

/* Being throttled now and then is ordinary. */
#define FAILURES_TO_REPORT 3

#define SAVED_VERSION 1

enum outcome {
	OUTCOME_OK,
	OUTCOME_THROTTLED,
	OUTCOME_PARTIAL,
	OUTCOME_FAILED,
	OUTCOME_COUNT,
};

struct poller {
	struct poller_handler handler;
	struct fetcher *fetcher;
	struct event *timer;
	char path[PATH_MAX];

	struct imds_network *network;
	char *saved; /* what the file holds */

	bool in_flight;
	uint64_t interval_ms;
	uint64_t pause_ms;    /* after the next good reply */
	uint64_t earliest_ms; /* of the next request */
	unsigned int backoff_ms;
	unsigned int failures;
	struct parse_error error;
	uint64_t outcomes[OUTCOME_COUNT];
};

static uint64_t gap_ms(const struct poller *poller)
{
	return MIN(GAP_MS, poller->interval_ms);
}

static void request_at(struct poller *poller, uint64_t time_ms)
{
	uint64_t now_ms = monotonic_ms();

	timer_arm(poller->timer, time_ms > now_ms ? time_ms - now_ms : 0);
}

static void load(struct poller *poller)
{
	AUTO(cJSON_Delete) cJSON *json = NULL;
	AUTO(free) char *text = NULL;
	size_t size;
	int err = file_read(poller->path, REPLY_SIZE_MAX, &text, &size);

	if (err == -ENOENT)
		return;
	if (err || json_parse(&json, text, size, NULL) ||
	    json_number(json, "version", 0) != SAVED_VERSION ||
	    imds_parse(&poller->network, json, NULL))
		log_warn("ignoring %s, which cannot be read", poller->path);
}

/* Without the file, an agent that restarts only has to wait for IMDS. */
static void save(struct poller *poller, cJSON *reply)
{
	AUTO(free) char *text = NULL;

	cJSON_DeleteItemFromObjectCaseSensitive(reply, "version");
	if (cJSON_AddNumberToObject(reply, "version", SAVED_VERSION))
		text = cJSON_PrintUnformatted(reply);
	if (!text ||
	    (poller->saved && strcmp(text, poller->saved) == 0 &&
	     access(poller->path, F_OK) == 0) ||
	    file_write_atomic(poller->path, text, strlen(text), 0600))
		return;
	free(poller->saved);
	poller->saved = take(text);
}

static enum outcome take_reply(struct poller *poller, const struct fetch_result *result)
{
	AUTO(imds_free) struct imds_network *network = NULL;
	AUTO(cJSON_Delete) cJSON *json = NULL;
	struct parse_error *error = &poller->error, cause = { .message = "it is too large" };

	if (result->error) {
		parse_fail(error, 0, 0, "%s", strerror(-result->error));
		return OUTCOME_FAILED;
	}
	if (result->status != 200) {
		parse_fail(error, 0, 0, "it answers with status %d", result->status);
		return result->status == 429 ? OUTCOME_THROTTLED : OUTCOME_FAILED;
	}
	if (result->body_size > REPLY_SIZE_MAX ||
	    json_parse(&json, result->body, result->body_size, &cause) ||
	    imds_parse(&network, json, &cause)) {
		parse_fail(error, 0, 0, "its reply is unusable: %.200s", cause.message);
		return OUTCOME_FAILED;
	}
	if (poller->handler.is_partial(network, poller->handler.context)) {
		parse_fail(error, 0, 0, "its reply lacks the host's own address");
		return OUTCOME_PARTIAL;
	}

	imds_free(poller->network);
	poller->network = take(network);
	save(poller, json);
	return OUTCOME_OK;
}

static void on_done(void *context, const struct fetch_result *result)
{
	struct poller *poller = context;
	enum outcome outcome = take_reply(poller, result);
	uint64_t now_ms = monotonic_ms(), wait_ms;

	poller->in_flight = false;
	poller->outcomes[outcome]++;
	if (outcome == OUTCOME_OK) {
		poller->failures = poller->backoff_ms = 0;
		poller->earliest_ms = now_ms + gap_ms(poller);
		request_at(poller, now_ms + poller->pause_ms);
		poller->pause_ms = MIN(2 * poller->pause_ms, poller->interval_ms);
	} else {
		log_debug("cannot read IMDS: %s", poller->error.message);
		wait_ms = backoff_double(&poller->backoff_ms, gap_ms(poller),
					 MIN(BACKOFF_MAX_MS, poller->interval_ms));
		poller->failures++;
		poller->earliest_ms =
			now_ms +
			MAX(wait_ms, MIN(result->retry_after_s, RETRY_AFTER_MAX_S) * 1000ULL);
		request_at(poller, poller->earliest_ms);
	}
	poller->handler.polled(poller->handler.context);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	struct poller *poller = context;
	const struct fetch_request request = {
		.url = NETWORK_URL,
		.headers = (const char *const[]){ "Metadata: true", NULL },
		.proxy = "",
		.timeout_ms = TIMEOUT_MS,
		.on_done = on_done,
		.context = poller,
	};
	int err = fetch_start(poller->fetcher, &request, NULL);

	poller->in_flight = true;
	if (err)
		on_done(poller, &(struct fetch_result){ .error = err });
}

void poller_hurry(struct poller *poller)
{
	poller->pause_ms = gap_ms(poller);
	if (!poller->in_flight)
		request_at(poller, poller->earliest_ms);
}

const struct imds_network *poller_network(const struct poller *poller)
{
	return poller->network;
}

const char *poller_error(const struct poller *poller)
{
	return poller->failures >= FAILURES_TO_REPORT ? poller->error.message : NULL;
}

void poller_metrics(const struct poller *poller, struct metrics *metrics)
{
	static const char *const names[OUTCOME_COUNT] = { "ok", "throttled", "partial", "failed" };

	metrics_family(metrics, "weft_imds_requests_total", METRIC_COUNTER,
		       "Requests for the NICs' addresses to the instance metadata service.");
	for (enum outcome outcome = 0; outcome < OUTCOME_COUNT; outcome++)
		metrics_sample(metrics, LABELS("result", names[outcome]),
			       (double)poller->outcomes[outcome]);
}

int poller_open(struct poller **out, struct agent *agent, uint64_t interval_ms,
		const struct poller_handler *handler)
{
	AUTO(poller_close) struct poller *poller = calloc(1, sizeof(*poller));
	int err = poller ? fetcher_new(&poller->fetcher, agent->base) : -ENOMEM;

	if (!err) {
		poller->timer = evtimer_new(agent->base, on_timer, poller);
		err = poller->timer ? 0 : -ENOMEM;
	}
	if (err)
		return fail_errno(err, "cannot start reading IMDS");

	poller->handler = *handler;
	poller->interval_ms = interval_ms;
	snprintf(poller->path, sizeof(poller->path), "%s/imds.json", agent->run_dir);
	load(poller);
	poller_hurry(poller);
	*out = take(poller);
	return 0;
}

void poller_close(struct poller *poller)
{
	if (!poller)
		return;
	fetcher_free(poller->fetcher);
	timer_free(poller->timer);
	imds_free(poller->network);
	free(poller->saved);
	free(poller);
}
