/*
 * A search reads the ConfigMap and then probes the replicas, in an order that depends on the node's
 * name. So agents share themselves out evenly, and only a lost replica's agents move.
 */
#include "lib/kube/watch/api_relay.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "lib/base/array.h"
#include "lib/base/backoff.h"
#include "lib/base/hash_index.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "lib/base/timer.h"
#include "lib/kube/client/kubeconfig.h"

#define DIRECTORY_TIMEOUT_MS 3000
#define PROBE_TIMEOUT_MS 3000
#define RETRY_MIN_MS 1000
#define RETRY_MAX_MS 60000
#define REBALANCE_MS 600000
#define REPEAT_LOG_MS 60000
#define SPREAD_MS_PER_NODE 1
#define SPREAD_MAX_MS 5000

/* After so many replicas in a row have failed this soon, the API server is the better choice. */
#define BRIEF_USE_MS 5000
#define BRIEF_USES_MAX 3

#define SERVER_SIZE 80
#define CERTIFICATE_SIZE 2048

struct replica {
	char server[SERVER_SIZE];
	char certificate[CERTIFICATE_SIZE];
	uint32_t rank;
};

struct api_relay {
	struct api_relay_options options;
	struct listener *listeners;
	struct event *timer;
	struct fetch *fetch; /* of the search */

	ARRAY(, struct replica) replicas; /* as last read, the preferred first */
	size_t probed;			  /* how many of them this search has tried */

	struct replica current; /* its server is "" if there is none */
	struct kube_config config;
	struct replica failed; /* the next search passes this one over */
	uint64_t chosen_ms;
	uint64_t refusal_logged_ms;
	unsigned int brief_uses;
	unsigned int retry_ms;
	bool awaited;
	bool moved;
	struct parse_error cause; /* of the present search's last disappointment */
	struct parse_error problem;
};

char *api_relay_directory_path(const char *namespace)
{
	AUTO(free) char *in = text_url_encode(namespace);

	return in ? text_printf("/api/v1/namespaces/%s/configmaps/" API_RELAY_NAME, in) : NULL;
}

static bool is_same(const struct replica *a, const struct replica *b)
{
	return strcmp(a->server, b->server) == 0 && strcmp(a->certificate, b->certificate) == 0;
}

/* The result borrows its strings. */
static struct kube_config config_of(const struct api_relay *relay, struct replica *replica)
{
	return (struct kube_config){
		.server = replica->server,
		.server_name = API_RELAY_NAME,
		.proxy = "",
		.secrets = { [SECRET_CA].text = replica->certificate,
			     [SECRET_TOKEN].path = (char *)relay->options.token_file },
	};
}

static void use(struct api_relay *relay, const struct replica *replica)
{
	relay->moved = !is_same(&relay->current, replica);
	if (relay->moved)
		relay->chosen_ms = monotonic_ms();
	relay->current = *replica;
	relay->config = config_of(relay, &relay->current);
	listeners_notify(relay->listeners);
}

static void retry_later(struct api_relay *relay)
{
	if (!*relay->problem.message)
		log_warn("reading from the API server, since no relay can be used: %s",
			 relay->cause.message);
	relay->problem = relay->cause;
	timer_arm(relay->timer,
		  backoff_jitter(backoff_double(&relay->retry_ms, RETRY_MIN_MS, RETRY_MAX_MS)));
}

/* A replica that is in use stays so until a watch of it fails. */
static void end_search(struct api_relay *relay, const struct replica *found)
{
	relay->awaited = false;
	relay->failed = (struct replica){};
	if (found && !is_same(found, &relay->current))
		log_info("reading from the relay at %s", found->server);
	if (found || *relay->current.server) {
		relay->problem.message[0] = '\0';
		timer_arm(relay->timer, backoff_jitter(REBALANCE_MS));
	} else {
		retry_later(relay);
	}
	use(relay, found ?: &relay->current);
}

static void probe_next(struct api_relay *relay);

static void note_cause(struct api_relay *relay, const char *where, const char *why)
{
	parse_fail(&relay->cause, 0, 0, "%s: %s", where, why);
}

static void on_probed(void *context, const struct fetch_result *result)
{
	struct api_relay *relay = context;
	const struct replica *replica = &relay->replicas.items[relay->probed - 1];
	struct parse_error why;

	relay->fetch = NULL;
	if (!kube_errno(result)) {
		end_search(relay, replica);
		return;
	}
	kube_describe(result, &why);
	note_cause(relay, replica->server, why.message);
	probe_next(relay);
}

static void probe_next(struct api_relay *relay)
{
	while (relay->probed < relay->replicas.count) {
		struct replica *replica = &relay->replicas.items[relay->probed++];
		const struct kube_config config = config_of(relay, replica);
		const struct kube_request request = { .path = API_RELAY_PROBE_PATH,
						      .other_server = &config,
						      .timeout_ms = PROBE_TIMEOUT_MS,
						      .on_done = on_probed,
						      .context = relay };

		if (is_same(replica, &relay->current))
			break;
		if (!is_same(replica, &relay->failed) &&
		    kube_start(relay->options.client, &request, &relay->fetch, &relay->cause) == 0)
			return;
	}
	end_search(relay, NULL);
}

static int compare_ranks(const void *a, const void *b)
{
	return ORDER(((const struct replica *)a)->rank, ((const struct replica *)b)->rank);
}

/* An entry that this release cannot read is passed over. */
static void add_replica(struct api_relay *relay, const char *name, const char *text)
{
	AUTO(free) char *pair = text_printf("%s %s", name, relay->options.node_name);
	AUTO(cJSON_Delete) cJSON *entry = NULL;
	struct replica replica = {};

	if (!pair || json_parse(&entry, text, strlen(text), NULL) ||
	    json_number(entry, "version", 0) != API_RELAY_ENTRY_VERSION)
		return;
	snprintf(replica.server, SERVER_SIZE, "https://%s", json_string(entry, "address", ""));
	snprintf(replica.certificate, CERTIFICATE_SIZE, "%s",
		 json_string(entry, "certificate", ""));
	replica.rank = hash_bytes(pair, strlen(pair));
	if (*replica.certificate)
		array_push(relay->replicas.items, relay->replicas.count, replica);
}

/* If the API server cannot be reached, the replicas that it last named may still be. */
static void on_directory(void *context, const struct fetch_result *result)
{
	AUTO(cJSON_Delete) cJSON *map = NULL;
	struct api_relay *relay = context;
	struct parse_error why = { .message = "no replica is listed" };
	const cJSON *entry;

	relay->fetch = NULL;
	if (kube_errno(result))
		kube_describe(result, &why);
	if (!kube_errno(result) || result->status == 404) {
		json_parse(&map, result->body, result->body_size, NULL);
		relay->replicas.count = 0;
		cJSON_ArrayForEach(entry, json_get(map, "data"))
			add_replica(relay, entry->string ?: "", json_string(entry, "", ""));
		array_sort(relay->replicas.items, relay->replicas.count, compare_ranks);
	}
	if (!*relay->failed.server)
		note_cause(relay, "ConfigMap " API_RELAY_NAME, why.message);
	probe_next(relay);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	struct api_relay *relay = context;
	AUTO(free) char *directory = api_relay_directory_path(relay->options.namespace);
	AUTO(free) char *path = directory ? text_printf("%s?resourceVersion=0", directory) : NULL;
	const struct kube_request request = { .path = path,
					      .timeout_ms = DIRECTORY_TIMEOUT_MS,
					      .on_done = on_directory,
					      .context = relay };

	relay->probed = 0;
	if (!path || kube_start(relay->options.client, &request, &relay->fetch, &relay->cause))
		probe_next(relay);
}

void api_relay_search(struct api_relay *relay)
{
	if (!relay->fetch && !relay->awaited)
		timer_arm(relay->timer, 0);
	relay->awaited = true;
}

void api_relay_failed(struct api_relay *relay, const char *why)
{
	bool was_brief = monotonic_ms() - relay->chosen_ms < BRIEF_USE_MS;

	log_info("leaving the relay at %s: %s", relay->current.server, why);
	fetch_cancel(take(relay->fetch));
	note_cause(relay, relay->current.server, why);
	relay->failed = relay->current;
	relay->brief_uses = was_brief ? relay->brief_uses + 1 : 0;
	relay->awaited = relay->brief_uses < BRIEF_USES_MAX;
	if (relay->awaited) {
		relay->retry_ms = 0;
		timer_arm(relay->timer, api_relay_spread_ms(relay));
	} else {
		retry_later(relay);
	}
	use(relay, &(struct replica){});
}

void api_relay_note_refusal(struct api_relay *relay, const char *resource,
			    const struct fetch_result *result)
{
	struct parse_error why;

	if (relay->refusal_logged_ms && monotonic_ms() - relay->refusal_logged_ms < REPEAT_LOG_MS)
		return;
	relay->refusal_logged_ms = monotonic_ms();
	kube_describe(result, &why);
	log_info("reading %s from the API server, since the relay does not serve them: %s",
		 resource, why.message);
}

unsigned int api_relay_spread_ms(const struct api_relay *relay)
{
	size_t most = store_count(relay->options.store, KUBE_NODE) * SPREAD_MS_PER_NODE;

	return arc4random_uniform(MIN(most, SPREAD_MAX_MS) + 1);
}

void api_relay_listen(struct api_relay *relay, struct listener *listener)
{
	listeners_add(&relay->listeners, listener);
}

bool api_relay_has_moved(const struct api_relay *relay)
{
	return relay->moved;
}

const struct kube_config *api_relay_replica(const struct api_relay *relay)
{
	return *relay->current.server ? &relay->config : NULL;
}

bool api_relay_is_awaited(const struct api_relay *relay)
{
	return relay->awaited;
}

const char *api_relay_problem(const struct api_relay *relay)
{
	return relay->problem.message;
}

int api_relay_new(struct api_relay **out, const struct api_relay_options *options)
{
	AUTO(api_relay_free) struct api_relay *relay = calloc(1, sizeof(*relay));

	if (!relay)
		return -ENOMEM;
	relay->options = *options;
	relay->timer = evtimer_new(options->base, on_timer, relay);
	if (!relay->timer)
		return -ENOMEM;
	api_relay_search(relay);
	*out = take(relay);
	return 0;
}

void api_relay_free(struct api_relay *relay)
{
	if (!relay)
		return;
	fetch_cancel(relay->fetch);
	timer_free(relay->timer);
	free(relay->replicas.items);
	free(relay);
}
