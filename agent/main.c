/* weftd: the table of modules, the command line, and the settings of the whole process. */
#include <errno.h>
#include <getopt.h>
#include <string.h>
#include <sys/resource.h>
#include <sysexits.h>

#include "agent/core/agent.h"
#include "agent/datapath/datapath.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "weft/supervision.h"

#define EXIT_USAGE 2

extern const struct module cluster_module, flow_needs_module, datapath_module, rollback_module,
	host_module, links_module, routes_module, tunnel_module, encryption_module, uplinks_module,
	jumbo_module, vnet_module, ipam_module, policy_module, endpoints_module, gateways_module,
	bandwidth_module, egress_gateway_module, names_module, services_module, capture_module,
	flows_module, http_module, conflist_module, migration_module, switch_module,
	unenforced_module, successor_module, readonly_module;

/*
 * Modules open in this order and close in reverse, so each may use those above it. The comments
 * start with the folder that holds the module.
 */
static const struct module *const modules[] = {
	&migration_module,	/* conflist: refuses settings that make a move unsafe */
	&cluster_module,	/* cluster: the store of Kubernetes objects */
	&flow_needs_module,	/* flow: asks for objects before the first list */
	&datapath_module,	/* datapath: loads the BPF programs and maps */
	&rollback_module,	/* datapath: keeps an older release from starting on newer maps */
	&host_module,		/* host: uplinks, addresses and MTU */
	&links_module,		/* host: the host's other interfaces */
	&vnet_module,		/* host: the NICs that IMDS lists, with ipam: vnet */
	&routes_module,		/* fabric: routes to other nodes */
	&tunnel_module,		/* fabric: the overlay's tunnel device */
	&encryption_module,	/* fabric: WireGuard between nodes */
	&uplinks_module,	/* host: the uplinks' programs */
	&jumbo_module,		/* fabric: jumbo frames between nodes */
	&ipam_module,		/* ipam: pod addresses */
	&policy_module,		/* policy: network policy */
	&endpoints_module,	/* endpoint: CNI requests, and the pods' interfaces */
	&gateways_module,	/* endpoint: pods that route for other ranges */
	&bandwidth_module,	/* endpoint: pods' bandwidth limits */
	&egress_gateway_module, /* egress: egress gateway policies */
	&names_module,		/* names: trusted resolvers, and what pods have learned */
	&services_module,	/* service: Services and hostPorts */
	&capture_module,	/* flow: packet capture */
	&flows_module,		/* flow: flow records */
	&http_module,		/* flow: HTTP and TLS of the pods that opt in */
	&switch_module,		/* conflist: a node's switch from another plugin */
	&conflist_module,	/* conflist: installs the CNI configuration */
	&unenforced_module,	/* cluster: other plugins' policies, which Weft ignores */
	&successor_module,	/* cluster: a newer agent that has failed on this node */
	&readonly_module,	/* flow: the read-only socket */
	NULL,
};

/*
 * Debian's libcurl brings in GnuTLS for LDAP and RTMP, which Weft does not use. This is how a
 * program tells GnuTLS not to set itself up when it is loaded, which takes nearly 1 MiB.
 */
int _gnutls_global_init_skip(void); /* NOLINT */
int _gnutls_global_init_skip(void)  /* NOLINT */
{
	return 1;
}

static const char usage[] =
	"Usage: weftd [OPTIONS]\n"
	"\n"
	"Weft's node agent. It keeps the dataplane in step with the cluster.\n"
	"\n"
	"Options:\n"
	"  -c, --config FILE      Read settings from a YAML or JSON file\n"
	"      --set KEY=VALUE    Set one key, over the file; may be repeated\n"
	"      --manifests DIR    Read objects from a folder, not from an API server\n"
	"      --kubeconfig FILE  Reach the API server with this kubeconfig\n"
	"      --print-config     Print every key with its meaning and value, and exit\n"
	"      --preflight        Load every BPF program, attach none, and exit\n"
	"      --check            Test the settings, the API server, the programs and the\n"
	"                         maps' migration beside the running agent, and exit\n"
	"      --trial            Exit when ready, if the next step would change the\n"
	"                         format of the maps\n"
	"  -h, --help             Print this help\n"
	"      --version          Print the version\n";

static const struct option long_options[] = {
	{ "config", required_argument, NULL, 'c' },
	{ "set", required_argument, NULL, 's' },
	{ "manifests", required_argument, NULL, 'm' },
	{ "kubeconfig", required_argument, NULL, 'k' },
	{ "print-config", no_argument, NULL, 'p' },
	{ "preflight", no_argument, NULL, 't' },
	{ "check", no_argument, NULL, 'C' },
	{ "trial", no_argument, NULL, 'T' },
	{ "help", no_argument, NULL, 'h' },
	{ "version", no_argument, NULL, 'v' },
	{},
};

struct options {
	const char *config_path;
	bool print_config;
	bool preflight;
	bool check;
	bool trial;
	bool help;
	bool version;
};

static int next_option(int argc, char **argv)
{
	return getopt_long(argc, argv, "c:h", long_options, NULL);
}

static bool parse_options(int argc, char **argv, struct options *options)
{
	for (int option; (option = next_option(argc, argv)) != -1;) {
		if (option == '?')
			return false;
		if (option == 'c' && options->config_path)
			return fail(false, "--config may be given once");
		if (option == 'c')
			options->config_path = optarg;
		options->print_config |= option == 'p';
		options->preflight |= option == 't';
		options->check |= option == 'C';
		options->trial |= option == 'T';
		options->help |= option == 'h';
		options->version |= option == 'v';
	}
	return optind == argc || fail(false, "unexpected argument \"%s\"", argv[optind]);
}

/* A second pass over the options, so that they override the file wherever --config stands. */
static int load_settings(struct config *config, const char *path, int argc, char **argv)
{
	int err = path ? config_load_file(config, path) : 0;

	optind = 0;
	for (int option; !err && (option = next_option(argc, argv)) != -1;) {
		if (option == 's')
			err = config_assign(config, optarg);
		else if (option == 'm')
			err = config_set(config, "manifests", optarg);
		else if (option == 'k')
			err = config_set(config, "kubeconfig", optarg);
	}
	return err;
}

static int serve(struct config *config, const struct options *options)
{
	AUTO(agent_close) struct agent *agent = NULL;
	bool json = strcmp(config_string(config, "log.format"), "json") == 0;
	struct rlimit files;
	int err;

	log_set_level(config_enum(config, "log.level"));
	log_set_format(json ? LOG_FORMAT_JSON : LOG_FORMAT_TEXT);

	/* A burst of pods holds a connection each. */
	if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
		files.rlim_cur = files.rlim_max;
		(void)setrlimit(RLIMIT_NOFILE, &files);
	}

	if (options->check) {
		err = agent_check(config, modules);
		return err == -EDOM ? EXIT_CHANGE_REFUSED : err ? EXIT_FAILURE : EXIT_SUCCESS;
	}
	if (agent_open(&agent, config, modules, options->trial))
		return EXIT_FAILURE;
	err = agent_run(agent);
	if (err == -EINPROGRESS && agent->on_trial)
		return EXIT_TRIAL_PASSED;
	return err ? EXIT_FAILURE : EXIT_SUCCESS;
}

/* For weft doctor --preflight, which reads the exit status and the cause on standard output. */
static int preflight(void)
{
	AUTO(datapath_close) struct datapath *datapath = NULL;
	struct datapath_options options = {};
	int err;

	/* The node may be short of memory, and the verifier does not care about sizes. */
	for (enum table table = 0; table < TABLE_COUNT; table++)
		options.capacity[table] = 1024;
	err = datapath_open(&datapath, &options);
	if (!err)
		return EXIT_SUCCESS;
	puts(*log_last_error() ? log_last_error() : strerror(-err));
	return err == -EPERM ? EX_NOPERM : EXIT_FAILURE;
}

static int run(const struct options *options, int argc, char **argv)
{
	AUTO(config_free) struct config *config = NULL;

	if (agent_config_new(&config, modules))
		return EXIT_FAILURE;
	if (load_settings(config, options->config_path, argc, argv))
		return EXIT_USAGE;

	if (options->print_config) {
		config_print(config, stdout);
		return EXIT_SUCCESS;
	}
	return serve(config, options);
}

static void leave_cause(void)
{
	const char *path = getenv(CAUSE_FILE_VARIABLE);

	if (path)
		(void)file_write_atomic(path, log_last_error(), strlen(log_last_error()), 0600);
}

int main(int argc, char **argv)
{
	struct options options = {};
	int status;

	if (!parse_options(argc, argv, &options)) {
		fputs("Try weftd --help.\n", stderr);
		return EXIT_USAGE;
	}
	if (options.help || options.version) {
		fputs(options.help ? usage : "weftd " WEFT_VERSION "\n", stdout);
		return EXIT_SUCCESS;
	}

	status = options.preflight ? preflight() : run(&options, argc, argv);
	if (status)
		leave_cause();
	return status;
}
