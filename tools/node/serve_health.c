/*
 * weft serve-health: answers load balancers' probes from the agent's record. A node forwards
 * whether or not its agent runs, and one refused probe can take it out of a load balancer. So this
 * shares the agent's ports all the time, from a container of its own, and they never close.
 */
#include <net/if.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "lib/base/timer.h"
#include "lib/kube/watch/watch.h"
#include "lib/linux/health_record.h"
#include "tools/cli/core/cli.h"
#include "tools/node/files.h"

#define REFRESH_MS 250
#define AGENT_POLL_MS 5000
#define API_SILENCE_MS 90000
#define LINGER_MAX_S 3600
#define ADDRESS_SIZE 64

struct port {
	struct server *server;
	char address[ADDRESS_SIZE];
	const struct service_health *service; /* NULL for the node's own port */
	bool wanted;
	struct http_listener *listener;
};

struct server {
	struct event_base *base;
	const char *run_dir;
	int64_t linger_s;
	struct stat file; /* that the record was read from; zeroes if there is none */
	struct health_record record;
	ARRAY(, struct port *) ports;
	uint64_t next_poll_ms;
	int result;

	/* Only while there is no agent. The watch borrows the Node's name from the record. */
	struct kube_client *client;
	struct store *store;
	struct watch watch;
};

/* A pod's link goes with its sandbox, which the runtime removes without an agent too. */
static uint32_t remaining_endpoints(const struct service_health *service)
{
	uint32_t count = service->local_endpoints;
	char name[IF_NAMESIZE];
	const cJSON *link;

	cJSON_ArrayForEach(link, service->links)
		if (count && !if_indextoname((unsigned int)link->valueint, name) && errno == ENXIO)
			count--;
	return count;
}

static void answer(const char *path, struct http_listener_reply *reply, void *context)
{
	const struct port *port = context;
	const struct service_health *service = port->service;
	const struct server *server = port->server;

	if (service)
		health_answer_service(service->namespace, service->name,
				      remaining_endpoints(service), reply);
	else
		health_answer_node(path, server->record.node_leaving, server->file.st_mtime, reply);
}

static void want_port(struct server *server, const char *address,
		      const struct service_health *service)
{
	struct port *port = NULL;

	for (size_t i = 0; !port && i < server->ports.count; i++)
		if (strcmp(server->ports.items[i]->address, address) == 0)
			port = server->ports.items[i];
	if (!port) {
		port = calloc(1, sizeof(*port));
		if (!port || !array_push(server->ports.items, server->ports.count, port)) {
			free(port);
			return;
		}
		port->server = server;
		snprintf(port->address, sizeof(port->address), "%s", address);
	}
	port->service = service;
	port->wanted = true;
}

static void close_unwanted(struct server *server)
{
	size_t kept = 0;

	for (size_t i = 0; i < server->ports.count; i++) {
		struct port *port = server->ports.items[i];

		if (port->wanted) {
			port->wanted = false;
			server->ports.items[kept++] = port;
		} else {
			http_listener_close(port->listener);
			free(port);
		}
	}
	server->ports.count = kept;
}

/* Only the ports that the agent had are taken, so those of kube-proxy are left to it. */
static void forget_node(struct server *server)
{
	watch_stop(&server->watch);
	server->watch = (struct watch){};
	store_free(take(server->store));
	kube_client_close(take(server->client));
}

static void read_record(struct server *server, const char *path)
{
	struct health_record *record = &server->record;

	health_record_clear(record);
	if (health_record_load(record, path))
		health_record_clear(record);
	else if (record->address[0])
		want_port(server, record->address, NULL);
	for (size_t i = 0; i < record->services.count; i++) {
		char address[8];

		snprintf(address, sizeof(address), ":%u", record->services.items[i].port);
		if (record->services.items[i].listening)
			want_port(server, address, &record->services.items[i]);
	}
	close_unwanted(server);
}

static void ignore_failure(void *context)
{
}

/*
 * A load balancer must hear that a Node is being deleted, even if its agent cannot say so. Every
 * agent may be down because the API server is overloaded, so this watches and does not poll.
 */
static void follow_node(struct server *server)
{
	const cJSON *record = server->record.json;
	const struct kube_options options = { .kubeconfig = json_string(record, "kubeconfig", NULL),
					      .server = json_string(record, "apiServer", NULL),
					      .no_exec = true };
	const char *name = json_string(record, "node", NULL);
	struct parse_error error;

	if (!name || !server->record.address[0] || agent_is_listening(server->run_dir)) {
		forget_node(server);
		return;
	}
	if (server->client || kube_client_open(&server->client, server->base, &options, &error))
		return;
	server->watch.node = name;
	if (store_new(&server->store) ||
	    watch_start(&server->watch, KUBE_NODE,
			&(struct watch_options){ .base = server->base,
						 .client = server->client,
						 .store = server->store,
						 .silence_ms = API_SILENCE_MS,
						 .on_failure = ignore_failure }))
		forget_node(server);
}

static void refresh(evutil_socket_t fd, short what, void *context)
{
	struct server *server = context;
	const char *path = path_join(server->run_dir, HEALTH_RECORD_NAME);
	const struct kube_node *node;
	struct stat file = {};

	if (stat(path, &file) && folder_is_removed(server->run_dir)) {
		server->result = fail(CLI_FAILED, "%s was removed on the host", server->run_dir);
		event_base_loopbreak(server->base);
	}
	if (file.st_ino != server->file.st_ino || file.st_mtime != server->file.st_mtime ||
	    file.st_mtim.tv_nsec != server->file.st_mtim.tv_nsec) {
		server->file = file;
		forget_node(server);
		read_record(server, path);
	}
	if (monotonic_ms() >= server->next_poll_ms) {
		server->next_poll_ms = monotonic_ms() + AGENT_POLL_MS;
		follow_node(server);
	}
	node = server->store ? store_node(server->store, server->watch.node) : NULL;
	if (node)
		server->record.node_leaving = kube_node_is_leaving(node);
	for (size_t i = 0; i < server->ports.count; i++) {
		struct port *port = server->ports.items[i];

		if (!port->listener)
			(void)http_listener_share(&port->listener, server->base, port->address,
						  answer, port);
	}
}

/* The pod that replaces a deleted one takes a few seconds to start. */
static void on_stop(evutil_socket_t number, short what, void *context)
{
	const struct server *server = context;

	event_base_loopexit(
		server->base,
		&(struct timeval){ .tv_sec = server->ports.count ? server->linger_s : 0 });
}

static int serve(struct server *server)
{
	struct event *timer = event_new(server->base, -1, EV_PERSIST, refresh, server);
	struct event *stop = evsignal_new(server->base, SIGTERM, on_stop, server);

	if (timer && stop && !event_add(stop, NULL)) {
		refresh(-1, 0, server);
		timer_arm(timer, REFRESH_MS);
		event_base_dispatch(server->base);
	} else {
		server->result = fail(CLI_FAILED, "out of memory");
	}
	close_unwanted(server);
	forget_node(server);
	free(server->ports.items);
	health_record_clear(&server->record);
	timer_free(timer);
	timer_free(stop);
	return server->result;
}

static int serve_health_run(struct cli *cli)
{
	struct server server = { .run_dir = cli_value(cli, "run-dir") ?: RUN_DIR_DEFAULT };
	int result;

	if (cli_int(cli, "linger", 0, LINGER_MAX_S, &server.linger_s))
		return CLI_USAGE;
	signal(SIGPIPE, SIG_IGN);
	server.base = event_base_new();
	if (!server.base)
		return fail(CLI_FAILED, "cannot make the event loop");
	result = serve(&server);
	event_base_free(server.base);
	return result;
}

static const struct cli_option options[] = {
	{ "run-dir", 0, "DIR", "The agent's runDir (default " RUN_DIR_DEFAULT ")" },
	{ "linger", 0, "SECONDS", "How long to go on after SIGTERM (default 0)" },
	{},
};

const struct command serve_health_command = {
	.name = "serve-health",
	.summary = "Answer load balancers' probes while the agent cannot",
	.options = options,
	.run = serve_health_run,
};
