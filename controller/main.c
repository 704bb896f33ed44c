/* weft-azure: the command line, the loop, and the probes. */
#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <signal.h>
#include <string.h>

#include "lib/http/listener.h"
#include "lib/http/metrics.h"
#include "controller/nodes.h"
#include "controller/leader.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"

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
	  "How long a leader may be silent before another replica takes over.", .min = 3000,
	  .max = 3600000 },
	{ "log.format", CONFIG_ENUM, "text", "The form of log lines.",
	  .choices = CONFIG_CHOICES("text", "json") },
	{ "metrics.address", CONFIG_STRING, ":9761",
	  .help = "Where /metrics, /livez and /readyz are served. Empty turns them off." },
	{},
};

struct controller {
	struct config *config;
	struct store *store;
	struct event_base *base;
	struct kube_session *session;
	struct leader leader;
	struct arm *arm;
	struct nodes_options options;
	struct nodes *nodes;
	struct http_listener *listener;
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
	event_base_loopbreak(controller->base);
}

static void step_dry_run(struct controller *controller)
{
	size_t failures;

	if (!store_synced(controller->store, KINDS))
		return;
	nodes_reconcile(controller->nodes);
	if (nodes_all_checked(controller->nodes, &failures))
		stop(controller, failures ? EXIT_FAILURE : EXIT_SUCCESS);
}

static void on_tick(evutil_socket_t fd, short what, void *context)
{
	struct controller *controller = context;
	bool leading;

	if (controller->dry_run) {
		step_dry_run(controller);
		return;
	}
	leading = store_synced(controller->store, KINDS) && leader_poll(&controller->leader);
	if (leading != controller->leading) {
		log_info("%s", leading ? "leading" : "no longer leading");
		nodes_forget(controller->nodes);
	}
	controller->leading = leading;
	if (leading)
		nodes_reconcile(controller->nodes);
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

static void serve(const char *path, struct http_listener_reply *reply, void *context)
{
	const struct controller *controller = context;
	struct metrics metrics = { .out = reply->body };

	if (strcmp(path, "/metrics") == 0) {
		metrics_gauge(&metrics, "weft_azure_leader", "1 on the replica that leads.",
			      controller->leading);
		nodes_metrics(controller->nodes, &metrics);
	} else if (strcmp(path, "/readyz") == 0) {
		reply->code = store_synced(controller->store, KINDS) ? HTTP_OK : HTTP_SERVUNAVAIL;
	} else if (strcmp(path, "/livez") != 0) {
		reply->code = HTTP_NOTFOUND;
	}
}

static int open_session(struct controller *controller)
{
	const struct kube_session_options options = {
		.client = { .kubeconfig = config_string(controller->config, "kubeconfig"),
			    .server = config_string(controller->config, "apiServer"),
			    .default_namespace = "kube-system",
			    .no_exec = !controller->dry_run },
		.watch = { .base = controller->base,
			   .store = controller->store,
			   .silence_ms = SILENCE_MS,
			   .on_failure = on_watch_failure,
			   .context = controller },
		/* Addresses are added even without the agents' Leases, so nothing waits for those.
		 */
		.kinds = controller->dry_run ? KINDS : KINDS | KUBE_BIT(KUBE_LEASE),
		.component = "weft-azure",
		.node_name = getenv("NODE_NAME") ?: controller->host,
	};
	struct parse_error error;
	int err = kube_session_open(&controller->session, &options, &error);

	if (err)
		return fail(err, "cannot connect to the API server: %s", error.message);
	gethostname(controller->host, sizeof(controller->host) - 1);
	snprintf(controller->identity, sizeof(controller->identity), "%.253s_%08x",
		 options.node_name, arc4random());
	controller->leader.session = controller->options.session = controller->session;
	controller->leader.identity = controller->identity;
	controller->leader.duration_ms = config_duration_ms(controller->config, "leaseDuration");
	return 0;
}

static int open_loop(struct controller *controller)
{
	struct event_base *base = controller->base = event_base_new();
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

static int controller_open(struct controller *controller)
{
	const char *address = config_string(controller->config, "metrics.address");
	int err = open_loop(controller);

	if (err)
		return err;
	err = arm_open(&controller->arm, controller->base, controller->config);
	if (err)
		return err;
	controller->options = (struct nodes_options){
		.base = controller->base,
		.store = controller->store,
		.arm = controller->arm,
		.config = controller->config,
		.may_write_until_ms = &controller->leader.until_ms,
		.dry_run = controller->dry_run,
	};
	err = nodes_open(&controller->nodes, &controller->options);
	if (!err)
		err = open_session(controller);
	if (err || !*address || controller->dry_run)
		return err;
	err = http_listener_open(&controller->listener, controller->base, address, serve,
				 controller);
	return err ? fail_errno(err, "cannot serve metrics on %s", address) : 0;
}

static int run(struct controller *controller)
{
	if (!controller->dry_run)
		log_set_format(config_enum(controller->config, "log.format") ? LOG_FORMAT_JSON
									     : LOG_FORMAT_TEXT);
	if (controller_open(controller) || event_base_dispatch(controller->base) < 0)
		return EXIT_FAILURE;
	return controller->status;
}

static void auto_controller_close(struct controller *controller)
{
	http_listener_close(controller->listener);
	kube_session_close(controller->session);
	nodes_close(controller->nodes);
	arm_close(controller->arm);
	store_free(controller->store);
	for (size_t i = 0; i < ARRAY_SIZE(controller->events); i++)
		timer_free(controller->events[i]);
	if (controller->base)
		event_base_free(controller->base);
	config_free(controller->config);
}

int main(int argc, char **argv)
{
	AUTO(controller_close) struct controller controller = {};
	bool print_config = false;
	int err = config_new(&controller.config);

	if (err || config_declare(controller.config, keys) ||
	    config_declare(controller.config, nodes_keys) ||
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
