/* weft-api-relay: the command line and the loop. */
#include <errno.h>
#include <getopt.h>
#include <signal.h>

#include "api-relay/relay.h"
#include "lib/base/log.h"

#define EXIT_USAGE 2

static const char usage[] =
	"Usage: weft-api-relay [OPTIONS]\n"
	"\n"
	"Watches the API server once, and passes on to the agents what they read of it.\n"
	"\n"
	"Options:\n"
	"      --set KEY=VALUE    Set one key; may be repeated\n"
	"      --print-config     Print every key with its meaning and value, and exit\n"
	"  -h, --help             Print this help\n"
	"      --version          Print the version\n";

static const struct option long_options[] = {
	{ "set", required_argument, NULL, 's' },
	{ "print-config", no_argument, NULL, 'p' },
	{ "help", no_argument, NULL, 'h' },
	{ "version", no_argument, NULL, 'v' },
	{},
};

DEFINE_AUTO(struct event_base *, event_base_free)
DEFINE_AUTO(struct event *, event_free)

static void on_signal(evutil_socket_t number, short what, void *relay)
{
	relay_stop(relay);
}

static int run(const struct config *config)
{
	AUTO(event_base_free) struct event_base *base = event_base_new();
	AUTO(relay_close) struct relay *relay = NULL;
	AUTO(event_free) struct event *terminate = NULL;
	AUTO(event_free) struct event *interrupt = NULL;

	log_set_format(config_enum(config, "log.format") ? LOG_FORMAT_JSON : LOG_FORMAT_TEXT);
	signal(SIGPIPE, SIG_IGN);
	if (!base)
		return fail(EXIT_FAILURE, "cannot make the event loop");
	if (relay_open(&relay, base, config))
		return EXIT_FAILURE;
	terminate = evsignal_new(base, SIGTERM, on_signal, relay);
	interrupt = evsignal_new(base, SIGINT, on_signal, relay);
	if (!terminate || !interrupt || event_add(terminate, NULL) || event_add(interrupt, NULL) ||
	    event_base_dispatch(base) < 0)
		return fail(EXIT_FAILURE, "the event loop failed");
	return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
	AUTO(config_free) struct config *config = NULL;
	bool print_config = false;
	int option, err = 0;

	if (config_new(&config) || config_declare(config, relay_keys))
		return EXIT_FAILURE;
	while (!err && (option = getopt_long(argc, argv, "h", long_options, NULL)) != -1) {
		if (option == 'h' || option == 'v') {
			fputs(option == 'h' ? usage : "weft-api-relay " WEFT_VERSION "\n", stdout);
			return EXIT_SUCCESS;
		}
		print_config |= option == 'p';
		if (option == 's')
			err = config_assign(config, optarg);
		else if (option == '?')
			err = fail(-EINVAL, "try weft-api-relay --help");
	}
	if (!err && optind < argc)
		err = fail(-EINVAL, "unexpected argument \"%s\"", argv[optind]);
	if (err)
		return EXIT_USAGE;
	if (!print_config)
		return run(config);
	config_print(config, stdout);
	return EXIT_SUCCESS;
}
