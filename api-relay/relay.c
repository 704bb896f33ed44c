#include "api-relay/relay.h"

#include <errno.h>
#include <string.h>

#include "api-relay/directory.h"
#include "api-relay/server.h"
#include "api-relay/upstream.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "lib/base/timer.h"
#include "lib/http/listener.h"
#include "lib/http/metrics.h"

#define TICK_MS 200
#define SILENCE_MS 90000
#define STOP_MS 3000

const struct config_key relay_keys[] = {
	{ "kubeconfig", CONFIG_STRING,
	  .help = "The kubeconfig file. Empty means the pod's service account." },
	{ "apiServer", CONFIG_STRING,
	  .help = "The API server, in place of the one that the credentials name." },
	{ "namespace", CONFIG_STRING,
	  .help = "The agents' namespace. Without it: the credentials', else kube-system." },
	{ "nodeName", CONFIG_STRING, .help = "Names this replica's entry in the ConfigMap." },
	{ "address", CONFIG_STRING, .help = "The IP address at which agents reach this replica." },
	{ "port", CONFIG_INT, "9762", "The TCP port for agents.", .min = 1, .max = UINT16_MAX },
	{ "log.format", CONFIG_ENUM, "text", "The form of log lines.",
	  .choices = CONFIG_CHOICES("text", "json") },
	{ "metrics.address", CONFIG_STRING, ":9763",
	  .help = "Where /metrics, /livez and /readyz are served. Empty turns them off." },
	{},
};

struct relay {
	struct event_base *base;
	struct kube_client *client;
	struct store *store; /* stays empty: the watches need one */
	struct feed feeds[KUBE_KIND_COUNT];
	struct pacer pacer;
	struct identity identity;
	struct directory directory;
	struct server server;
	struct http_listener *probes;
	struct event *tick;
	char *address;
	bool has_served;
	bool had_contact;
	uint64_t stop_by_ms;
};

static void set_problem(struct relay *relay, const struct parse_error *problem)
{
	bool was_serving = !*relay->server.problem.message;

	relay->server.problem = *problem;
	relay->has_served |= !*problem->message;
	if (!was_serving && !*problem->message)
		log_info("serving agents at %s", relay->address);
	if (!was_serving || !*problem->message)
		return;
	log_write(relay->stop_by_ms ? LOG_LEVEL_INFO : LOG_LEVEL_WARN,
		  "sending the agents away: %s", problem->message);
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++)
		feed_dismiss(&relay->feeds[kind], problem->message);
}

/* A watch is silent when nothing changes, so only the writes show that the network is gone. */
static void check_contact(struct relay *relay, struct parse_error *problem)
{
	bool has_contact = directory_has_contact(&relay->directory);

	for (enum kube_kind kind = 0; has_contact != relay->had_contact && kind < KUBE_KIND_COUNT;
	     kind++)
		watch_reconnect(&relay->feeds[kind].watch);
	if (!has_contact || !relay->had_contact)
		parse_fail(problem, 0, 0, "the API server does not answer");
	relay->had_contact = has_contact;
}

static void on_tick(evutil_socket_t fd, short what, void *context)
{
	struct relay *relay = context;
	struct parse_error problem = {};

	if (relay->stop_by_ms) {
		if (!relay->directory.fetch || monotonic_ms() > relay->stop_by_ms)
			event_base_loopbreak(relay->base);
		return;
	}
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		const char *why = feed_tick(&relay->feeds[kind]);

		if (why)
			parse_fail(&problem, 0, 0, "%s: %s", kube_kinds[kind].resource, why);
	}
	check_contact(relay, &problem);
	set_problem(relay, &problem);
	access_expire(relay->server.access);
	if (relay->has_served)
		directory_tick(&relay->directory);
}

void relay_stop(struct relay *relay)
{
	if (relay->stop_by_ms)
		return;
	relay->stop_by_ms = monotonic_ms() + STOP_MS;
	set_problem(relay, &(struct parse_error){ .message = "the relay is stopping" });
	directory_leave(&relay->directory);
}

/* ---- Probes and metrics ---- */

static const char *unready_because(const struct relay *relay)
{
	if (*relay->server.problem.message || relay->directory.listed)
		return relay->server.problem.message;
	return *relay->directory.failure.message ? relay->directory.failure.message
						 : "it is not in the ConfigMap yet";
}

static const struct {
	const char *name;
	enum metric_type type;
	const char *help;
} families[] = {
	{ "weft_api_relay_objects", METRIC_GAUGE, "Objects that the relay holds." },
	{ "weft_api_relay_watchers", METRIC_GAUGE, "Agents that are watching." },
	{ "weft_api_relay_received_bytes_total", METRIC_COUNTER, "Bytes from the API server." },
	{ "weft_api_relay_sent_events_total", METRIC_COUNTER, "Events, summed over the agents." },
	{ "weft_api_relay_sent_lists_total", METRIC_COUNTER, "Lists that were sent to agents." },
};

static double sample(const struct feed *feed, size_t family)
{
	double values[ARRAY_SIZE(families)] = { feed->cache.records.count, 0,
						feed->watch.received_bytes, feed->events_sent,
						feed->lists_sent };

	for (const struct exchange *watcher = feed->watchers; watcher; watcher = watcher->next)
		values[1]++;
	return values[family];
}

static void write_metrics(const struct relay *relay, struct metrics *metrics)
{
	metrics_gauge(metrics, "weft_api_relay_ready", "1 if agents can find and use the replica.",
		      !*unready_because(relay));
	metrics_counter(metrics, "weft_api_relay_refused_total",
			"Requests without a good token, or without the rights.",
			relay->server.refusals);
	for (size_t i = 0; i < ARRAY_SIZE(families); i++) {
		metrics_family(metrics, families[i].name, families[i].type, families[i].help);
		for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++)
			metrics_sample(metrics, LABELS("resource", kube_kinds[kind].resource),
				       sample(&relay->feeds[kind], i));
	}
}

static void serve_probe(const char *path, struct http_listener_reply *reply, void *relay)
{
	if (strcmp(path, "/metrics") == 0) {
		write_metrics(relay, &(struct metrics){ .out = reply->body });
	} else if (strcmp(path, "/readyz") == 0) {
		reply->code = *unready_because(relay) ? HTTP_SERVUNAVAIL : HTTP_OK;
		evbuffer_add_printf(reply->body, "%s\n", unready_because(relay));
	} else if (strcmp(path, "/livez") != 0) {
		reply->code = HTTP_NOTFOUND;
	}
}

/* ---- Opening ---- */

static int open_feeds(struct relay *relay, const struct config *config)
{
	const struct kube_options client = { .kubeconfig = config_string(config, "kubeconfig"),
					     .server = config_string(config, "apiServer"),
					     .default_namespace = "kube-system",
					     .no_exec = true };
	struct watch_options watch = { .base = relay->base,
				       .namespace = config_string(config, "namespace"),
				       .silence_ms = SILENCE_MS };
	struct parse_error error;
	int err = kube_client_open(&relay->client, relay->base, &client, &error);

	if (err)
		return fail(err, "cannot connect to the API server: %s", error.message);
	err = store_new(&relay->store);
	watch.client = relay->client;
	watch.store = relay->store;
	if (!*watch.namespace)
		watch.namespace = kube_client_namespace(relay->client);
	relay->server.namespace = watch.namespace;
	if (!err)
		err = pacer_open(&relay->pacer, relay->base, relay->feeds);
	for (enum kube_kind kind = 0; !err && kind < KUBE_KIND_COUNT; kind++)
		err = feed_open(&relay->feeds[kind], kind, &watch, &relay->pacer);
	if (!err)
		err = access_new(&relay->server.access, relay->client, watch.namespace);
	return err ? fail_errno(err, "cannot start the watches") : 0;
}

static int open_ports(struct relay *relay, const struct config *config)
{
	const char *probes = config_string(config, "metrics.address");
	const char *host = config_string(config, "address");
	bool is_v6 = strchr(host, ':');
	struct ip_addr addr;
	int err;

	if (addr_parse(host, &addr) || addr_is_unset(&addr))
		return fail(-EINVAL, "address: expected this replica's IP address, not \"%s\"",
			    host);
	relay->address = text_printf("%s%s%s:%d", is_v6 ? "[" : "", host, is_v6 ? "]" : "",
				     (int)config_int(config, "port"));
	relay->server.identity = &relay->identity;
	relay->server.feeds = relay->feeds;
	parse_fail(&relay->server.problem, 0, 0, "the relay is starting");
	err = relay->address ? server_open(&relay->server, relay->base, relay->address) : -ENOMEM;
	if (err)
		return fail_errno(err, "cannot serve agents on %s", relay->address ?: host);
	if (*probes)
		err = http_listener_open(&relay->probes, relay->base, probes, serve_probe, relay);
	return err ? fail_errno(err, "cannot serve metrics on %s", probes) : 0;
}

int relay_open(struct relay **out, struct event_base *base, const struct config *config)
{
	AUTO(relay_close) struct relay *relay = calloc(1, sizeof(*relay));
	int err;

	if (!relay)
		return fail_errno(-ENOMEM, "cannot start");
	if (!*config_string(config, "nodeName"))
		return fail(-EINVAL, "nodeName must be set");
	relay->base = base;
	relay->had_contact = true;
	err = identity_make(&relay->identity);
	if (!err)
		err = open_feeds(relay, config);
	if (!err)
		err = open_ports(relay, config);
	if (err)
		return err;
	relay->directory = (struct directory){ .client = relay->client,
					       .namespace = relay->server.namespace,
					       .name = config_string(config, "nodeName"),
					       .address = relay->address,
					       .certificate = relay->identity.certificate };
	relay->tick = event_new(base, -1, EV_PERSIST, on_tick, relay);
	if (!relay->tick)
		return fail_errno(-ENOMEM, "cannot start");
	timer_arm(relay->tick, TICK_MS);
	*out = take(relay);
	return 0;
}

void relay_close(struct relay *relay)
{
	if (!relay)
		return;
	timer_free(relay->tick);
	http_listener_close(relay->probes);
	server_close(&relay->server);
	access_free(relay->server.access);
	directory_clear(&relay->directory);
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++)
		feed_close(&relay->feeds[kind]);
	pacer_close(&relay->pacer);
	store_free(relay->store);
	kube_client_close(relay->client);
	identity_clear(&relay->identity);
	free(relay->address);
	free(relay);
}
