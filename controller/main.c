/* weft-azure: the command line, the loop, and the probes. */
#include <errno.h>
#include <event2/event.h>
#include <getopt.h>
#include <limits.h>
#include <signal.h>
#include <string.h>

#include "lib/http/listener.h"
#include "lib/http/metrics.h"
#include "controller/nodes.h"
#include "controller/leader.h"
#include "lib/base/log.h"

#define EXIT_USAGE 2
#define TICK_MS 100
#define SILENCE_MS 90000
#define RESIGN_MS 3000
#define KINDS (KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_POD))

static const char usage[] =
	"Usage: weft-azure [OPTIONS]\n"
	"\n"
	"Keeps each node's NIC stocked with VNet addresses for its pods.\n"
	"\n"
	"Options:\n"
	"  -c, --config FILE      Read settings from a YAML or JSON file\n"
	"      --set KEY=VALUE    Set one key, over what came before; may be repeated\n"
	"      --kubeconfig FILE  Reach the API server with this kubeconfig\n"
	"      --dry-run          Print what each node lacks, change nothing, and exit\n"
	"      --print-config     Print every key with its meaning and value, and exit\n"
	"  -h, --help             Print this help\n"
	"      --version          Print the version\n";

static const struct option long_options[] = {
	{ "config", required_argument, NULL, 'c' },	{ "set", required_argument, NULL, 's' },
	{ "kubeconfig", required_argument, NULL, 'k' }, { "dry-run", no_argument, NULL, 'n' },
	{ "print-config", no_argument, NULL, 'p' },	{ "help", no_argument, NULL, 'h' },
	{ "version", no_argument, NULL, 'v' },		{},
};

static const struct config_key keys[] = {
	{ "kubeconfig", CONFIG_STRING,
	  .help = "The kubeconfig file. Empty means the pod's service account." },
	{ "apiServer", CONFIG_STRING,
	  .help = "The API server, in place of the one that the credentials name." },
	{ "leaseDuration", CONFIG_DURATION, "15s",
	  "How long a leader may be silent before another replica takes over.", 3000, 3600000,
	  NULL },
	{ "log.format", CONFIG_ENUM, "text", "The form of log lines.",
	  .choices = CONFIG_CHOICES("text", "json") },
	{ "metrics.address", CONFIG_STRING, ":9761",
	  .help = "Where /metrics, /livez and /readyz are served. Empty turns them off." },
	{},
};

struct controller {
	struct config *config;
	struct store *store;
	struct cluster cluster;
	struct leader leader;
	struct arm *arm;
	struct fleet *fleet;
	struct listener *listener;
	struct event *events[3];
	char host[HOST_NAME_MAX + 1];
	char identity[320];
	bool dry_run;
	bool leading;
	uint64_t stop_by_ms;
	int status;
};

static void stop(struct controller *controller, int status)
{
	controller->status = status;
	event_base_loopbreak(controller->cluster.base);
}

static void survey(struct controller *controller)
{
	size_t failures;

	if (!store_synced(controller->store, KINDS))
		return;
	fleet_tend(controller->fleet);
	if (fleet_surveyed(controller->fleet, &failures))
		stop(controller, failures ? EXIT_FAILURE : EXIT_SUCCESS);
}

static void on_tick(evutil_socket_t fd, short what, void *context)
{
	struct controller *controller = context;
	bool leading;

	if (controller->dry_run) {
		survey(controller);
		return;
	}
	leading = store_synced(controller->store, KINDS) && leader_poll(&controller->leader);
	if (leading != controller->leading) {
		log_info("%s", leading ? "leading" : "no longer leading");
		fleet_forget(controller->fleet);
	}
	controller->leading = leading;
	if (leading)
		fleet_tend(controller->fleet);
	if (controller->stop_by_ms &&
	    (!controller->leader.asking || monotonic_ms() > controller->stop_by_ms))
		stop(controller, EXIT_SUCCESS);
}

static void on_signal(evutil_socket_t number, short what, void *context)
{
	struct controller *controller = context;

	if (controller->dry_run || controller->stop_by_ms) {
		stop(controller, EXIT_FAILURE);
		return;
	}
	controller->stop_by_ms = monotonic_ms() + RESIGN_MS;
	leader_resign(&controller->leader);
}

/* The watch has logged it. A person who waits for a dry run wants the answer now. */
static void on_watch_failure(void *context)
{
	struct controller *controller = context;

	if (controller->dry_run)
		stop(controller, EXIT_FAILURE);
}

static void serve(const char *path, struct listener_reply *reply, void *context)
{
	const struct controller *controller = context;
	struct metrics metrics = { .out = reply->body };

	if (strcmp(path, "/metrics") == 0) {
		metrics_gauge(&metrics, "weft_azure_leader", "1 on the replica that leads.",
			      controller->leading);
		fleet_metrics(controller->fleet, &metrics);
	} else if (strcmp(path, "/readyz") == 0) {
		reply->code = store_synced(controller->store, KINDS) ? HTTP_OK : HTTP_SERVUNAVAIL;
	} else if (strcmp(path, "/livez") != 0) {
		reply->code = HTTP_NOTFOUND;
	}
}

static int open_cluster(struct controller *controller)
{
	struct cluster *cluster = &controller->cluster;
	struct kube_options client = { .kubeconfig =
					       config_string(controller->config, "kubeconfig"),
				       .server = config_string(controller->config, "apiServer"),
				       .default_namespace = "kube-system",
				       .no_exec = !controller->dry_run };
	struct watch_options options = { .base = cluster->base,
					 .store = controller->store,
					 .silence_ms = SILENCE_MS,
					 .on_failure = on_watch_failure,
					 .context = controller };
	struct parse_error error;
	int err = kube_client_open(&cluster->client, cluster->base, &client, &error);

	if (err)
		return fail(err, "no way to the API server: %s", error.message);
	gethostname(controller->host, sizeof(controller->host) - 1);
	cluster->component = "weft-azure";
	cluster->node_name = getenv("NODE_NAME") ?: controller->host;
	cluster->namespace = kube_client_namespace(cluster->client);
	snprintf(controller->identity, sizeof(controller->identity), "%.253s_%08x",
		 cluster->node_name, arc4random());
	controller->leader.cluster = cluster;
	controller->leader.identity = controller->identity;
	controller->leader.duration_ms = config_duration_ms(controller->config, "leaseDuration");

	options.client = cluster->client;
	if (recorder_open(cluster) ||
	    watch_start(&cluster->watches[KUBE_NODE], KUBE_NODE, &options) ||
	    watch_start(&cluster->watches[KUBE_POD], KUBE_POD, &options))
		return fail_errno(-ENOMEM, "cannot start");
	return 0;
}

static int open_loop(struct controller *controller)
{
	struct event_base *base = controller->cluster.base = event_base_new();
	struct event **events = controller->events;

	if (!base || store_new(&controller->store))
		return fail_errno(-ENOMEM, "cannot start");
	signal(SIGPIPE, SIG_IGN);
	events[0] = event_new(base, -1, EV_PERSIST, on_tick, controller);
	events[1] = evsignal_new(base, SIGTERM, on_signal, controller);
	events[2] = evsignal_new(base, SIGINT, on_signal, controller);
	if (!events[0] || !events[1] || !events[2] ||
	    event_add(events[0], &(struct timeval){ .tv_usec = TICK_MS * 1000 }) ||
	    event_add(events[1], NULL) || event_add(events[2], NULL))
		return fail_errno(-ENOMEM, "cannot start");
	return 0;
}

static int run(struct controller *controller)
{
	const char *address = config_string(controller->config, "metrics.address");
	struct fleet_options fleet = { .cluster = &controller->cluster,
				       .config = controller->config,
				       .may_write_until_ms = &controller->leader.until_ms,
				       .dry_run = controller->dry_run };
	int err;

	if (!controller->dry_run)
		log_set_format(config_enum(controller->config, "log.format") ? LOG_FORMAT_JSON
									     : LOG_FORMAT_TEXT);
	if (open_loop(controller) ||
	    arm_open(&controller->arm, controller->cluster.base, controller->config))
		return EXIT_FAILURE;
	fleet.store = controller->store;
	fleet.arm = controller->arm;
	if (fleet_open(&controller->fleet, &fleet) || open_cluster(controller))
		return EXIT_FAILURE;
	if (*address && !controller->dry_run) {
		err = listener_open(&controller->listener, controller->cluster.base, address, serve,
				    controller);
		if (err) {
			log_errno(err, "cannot serve metrics on %s", address);
			return EXIT_FAILURE;
		}
	}
	return event_base_dispatch(controller->cluster.base) < 0 ? EXIT_FAILURE
								 : controller->status;
}

static void auto_controller_close(struct controller *controller)
{
	struct cluster *cluster = &controller->cluster;

	listener_close(controller->listener);
	requests_close(cluster);
	recorder_close(cluster);
	watch_stop(&cluster->watches[KUBE_NODE]);
	watch_stop(&cluster->watches[KUBE_POD]);
	kube_client_close(cluster->client);
	fleet_close(controller->fleet);
	arm_close(controller->arm);
	store_free(controller->store);
	for (size_t i = 0; i < ARRAY_SIZE(controller->events); i++) {
		if (controller->events[i])
			event_free(controller->events[i]);
	}
	if (cluster->base)
		event_base_free(cluster->base);
	config_free(controller->config);
}

int main(int argc, char **argv)
{
	AUTO(controller_close) struct controller controller = {};
	bool print_config = false;
	int err = config_new(&controller.config);

	if (err || config_declare(controller.config, keys) ||
	    config_declare(controller.config, fleet_keys) ||
	    config_declare(controller.config, arm_keys))
		return EXIT_FAILURE;
	for (int option;
	     !err && (option = getopt_long(argc, argv, "c:h", long_options, NULL)) != -1;) {
		if (option == 'h' || option == 'v') {
			fputs(option == 'h' ? usage : "weft-azure " WEFT_VERSION "\n", stdout);
			return EXIT_SUCCESS;
		}
		controller.dry_run |= option == 'n';
		print_config |= option == 'p';
		if (option == 'c')
			err = config_load_file(controller.config, optarg);
		else if (option == 's')
			err = config_assign(controller.config, optarg);
		else if (option == 'k')
			err = config_set(controller.config, "kubeconfig", optarg);
		else if (option == '?')
			err = fail(-EINVAL, "try weft-azure --help");
	}
	if (!err && optind < argc)
		err = fail(-EINVAL, "unexpected argument \"%s\"", argv[optind]);
	if (err)
		return EXIT_USAGE;
	if (!print_config)
		return run(&controller);
	config_print(controller.config, stdout);
	return EXIT_SUCCESS;
}
