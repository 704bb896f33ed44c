/* Kubeconfigs, credential plugins, and requests to a server of our own on loopback. */
#include <errno.h>
#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>
#include <netinet/in.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "lib/kube/client/kubeconfig.h"
#include "lib/kube/watch/watch.h"
#include "test/unit/scratch.h"

#include <cmocka.h>

#define CONTEXT "current-context: c\ncontexts: [{name: c, context: {cluster: k, user: u}}]\n"
#define CLUSTER "clusters: [{name: k, cluster: {server: 'https://api.test/'}}]\n"
#define USER(body) "users: [{name: u, user: " body "}]\n"
#define BURST_EVENTS 5000
#define STREAM_SIZE (FETCH_MAX_BODY + 1)

static struct kube_config config;
static struct parse_error error;

static int load(const char *text, struct kube_options options)
{
	scratch_write("config", text);
	options.kubeconfig = options.kubeconfig ?: "config";
	kube_config_clear(&config);
	return kube_config_load(&config, &options, &error);
}

static int tear_down(void **state)
{
	kube_config_clear(&config);
	return scratch_leave(state);
}

static void the_first_file_to_define_a_name_wins(void **state)
{
	assert_int_equal(mkdir("other", 0700), 0);
	scratch_write("other/config", "current-context: no\nclusters: [{name: k}]\n" USER(
					      "{tokenFile: t, client-key-data: LS0tLS1CRUdJTiBY}"));
	assert_int_equal(load(CONTEXT CLUSTER,
			      (struct kube_options){ .kubeconfig = "no:config::other/config" }),
			 0);
	assert_string_equal(config.server, "https://api.test");
	assert_string_equal(config.secrets[SECRET_TOKEN].path, "other/t");
	assert_string_equal(config.secrets[SECRET_KEY].text, "-----BEGIN X");
	assert_string_equal(config.namespace, "default");
}

static void the_server_may_be_an_address_or_a_name(void **state)
{
	static const char *const cases[][2] = {
		{ "api.test", "https://api.test" },
		{ "10.0.0.1:6443", "https://10.0.0.1:6443" },
		{ "fd00::1", "https://[fd00::1]" },
		{ "[fd00::1]:443", "https://[fd00::1]:443" },
		{ "https://a.test/k8s/x/", "https://a.test/k8s/x" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		assert_int_equal(load(CONTEXT CLUSTER USER("{}"),
				      (struct kube_options){ .server = cases[i][0] }),
				 0);
		assert_string_equal(config.server, cases[i][1]);
	}
}

static void a_bad_kubeconfig_is_named_with_its_cause(void **state)
{
	static const char *const cases[][2] = {
		{ CONTEXT CLUSTER, "config: there is no user named \"u\"" },
		{ CONTEXT CLUSTER USER("{client-key-data: secret}"),
		  "config:4: client-key-data is not PEM text in base64" },
		{ CONTEXT CLUSTER USER("{token: 1234}"),
		  "config:4: token must be a string: put it in quotes" },
		{ CONTEXT CLUSTER USER("{exec: {command: x}}"),
		  "config:4: exec cannot be used here: use a token or a certificate" },
		{ CONTEXT USER("{}") "clusters: [{name: k, cluster: {server: 'ftp://x'}}]",
		  "the API server's address must be an https:// URL or HOST[:PORT]" },
		{ CONTEXT USER("{}") "clusters: [{name: k, cluster: {}}]",
		  "config:4: server is missing" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		assert_int_equal(load(cases[i][0], (struct kube_options){ .no_exec = true }),
				 -EINVAL);
		assert_string_equal(error.message, cases[i][1]);
	}
	assert_int_equal(load("", (struct kube_options){}), -ENOENT);
	assert_string_equal(error.message, "config: current-context is not set");
}

static int run_plugin(const char *script, cJSON **credential)
{
	scratch_write("script", script);
	assert_int_equal(load(CONTEXT CLUSTER USER("{exec: {command: sh, args: [script, 'a b;c'], "
						   "apiVersion: v, env: [{name: E, value: e}]}}"),
			      (struct kube_options){}),
			 0);
	return kube_exec_run(&config, credential, &error);
}

static void a_plugin_gets_its_arguments_and_environment(void **state)
{
	AUTO(cJSON_Delete) cJSON *credential = NULL;

	assert_int_equal(run_plugin("printf '{\"status\": {\"token\": \"%s\"}, \"info\": %s}' "
				    "\"$1$E\" \"$KUBERNETES_EXEC_INFO\"",
				    &credential),
			 0);
	assert_string_equal(json_string(credential, "status.token", ""), "a b;ce");
	assert_string_equal(json_string(credential, "info.kind", ""), "ExecCredential");
}

static void a_plugins_failure_is_named_and_its_output_is_not(void **state)
{
	static const char *const cases[][2] = {
		{ "echo secret; exit 3", "credential plugin sh failed with status 3" },
		{ "echo secret", "credential plugin sh printed no token or certificate" },
		{ "exec yes", "credential plugin sh: Message too long" },
		{ "exit 127", "credential plugin sh was not found. Install it." },
	};
	cJSON *credential;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		assert_true(run_plugin(cases[i][0], &credential) < 0);
		assert_string_equal(error.message, cases[i][1]);
	}
}

/* ---- Requests ---- */

struct exchange {
	struct event_base *base;
	struct evhttp *server;
	struct kube_client *client;
	struct fetch *fetch;
	size_t received;
	size_t largest_piece;
	bool cancel;
	bool done;
	int error;
};

/* The stream stays open, as a watch's does. */
static void send_burst(struct evhttp_request *request)
{
	struct evbuffer *events = evbuffer_new();

	for (int i = 0; i < BURST_EVENTS; i++)
		evbuffer_add_printf(
			events,
			"{\"type\": \"ADDED\", \"object\": {\"metadata\": {\"name\": "
			"\"n%d\", \"resourceVersion\": \"%d\"}, \"padding\": \"%500s\"}}\n",
			i, i + 2, "");
	evhttp_send_reply_start(request, 200, "OK");
	evhttp_send_reply_chunk(request, events);
	evbuffer_free(events);
}

static void serve(struct evhttp_request *request, void *context)
{
	struct evbuffer *body = evhttp_request_get_output_buffer(request);
	const char *path = evhttp_request_get_uri(request);
	static char large[STREAM_SIZE];

	assert_null(evhttp_find_header(evhttp_request_get_input_headers(request), "Authorization"));
	if (strcmp(path, "/large") == 0) {
		evbuffer_add_reference(body, large, sizeof(large), NULL, NULL);
		evhttp_send_reply(request, 200, "OK", NULL);
	} else if (strcmp(path, "/moved") == 0) {
		evhttp_add_header(evhttp_request_get_output_headers(request), "Location", "/large");
		evbuffer_add_printf(body, "{\"message\": \"go\\u001b away\"}");
		evhttp_send_reply(request, 302, "Found", NULL);
	} else if (strstr(path, "/nodes?watch=")) {
		send_burst(request);
	} else if (strstr(path, "/nodes?")) {
		evbuffer_add_printf(
			body,
			"{\"kind\": \"NodeList\", \"metadata\": {\"resourceVersion\": \"1\"}}");
		evhttp_send_reply(request, 200, "OK", NULL);
	}
}

static int on_data(void *context, const char *data, size_t size)
{
	struct exchange *exchange = context;

	assert_false(exchange->done);
	exchange->received += size;
	if (size > exchange->largest_piece)
		exchange->largest_piece = size;
	if (exchange->cancel)
		fetch_cancel(exchange->fetch);
	exchange->done = exchange->cancel;
	return 0;
}

static void on_done(void *context, const struct fetch_result *result)
{
	struct exchange *exchange = context;

	assert_false(exchange->done);
	exchange->done = true;
	exchange->error = result->error;
}

static int open_exchange(void **state)
{
	struct exchange *exchange = *state = calloc(1, sizeof(*exchange));
	struct sockaddr_in address = {};
	struct evhttp_bound_socket *bound;
	char url[40];

	exchange->base = event_base_new();
	exchange->server = evhttp_new(exchange->base);
	evhttp_set_gencb(exchange->server, serve, NULL);
	bound = evhttp_bind_socket_with_handle(exchange->server, "127.0.0.1", 0);
	getsockname(evhttp_bound_socket_get_fd(bound), &address, &(socklen_t){ sizeof(address) });
	snprintf(url, sizeof(url), "http://127.0.0.1:%u", ntohs(address.sin_port));
	scratch_enter(state);
	scratch_write("config", CONTEXT CLUSTER USER("{token: never-in-the-clear}"));
	return kube_client_open(&exchange->client, exchange->base,
				&(struct kube_options){ .kubeconfig = "config", .server = url },
				NULL);
}

static int close_exchange(void **state)
{
	struct exchange *exchange = *state;

	kube_client_close(exchange->client);
	evhttp_free(exchange->server);
	event_base_free(exchange->base);
	free(exchange);
	return scratch_leave(state);
}

static void stream(struct exchange *exchange, const char *path, unsigned int silence_ms)
{
	struct kube_request request = { .path = path,
					.silence_ms = silence_ms,
					.on_data = on_data,
					.on_done = on_done,
					.context = exchange };

	assert_int_equal(kube_start(exchange->client, &request, &exchange->fetch, NULL), 0);
	while (!exchange->done)
		event_base_loop(exchange->base, EVLOOP_ONCE);
}

static void a_large_body_streams_in_small_pieces_but_is_not_buffered(void **state)
{
	struct exchange *exchange = *state;
	cJSON *reply;

	stream(exchange, "/large", 60000);
	assert_int_equal(exchange->error, 0);
	assert_int_equal(exchange->received, STREAM_SIZE);
	assert_in_range(exchange->largest_piece, 1, 64 << 10);

	assert_int_equal(kube_get(exchange->client, "/large", &reply, &error), -EMSGSIZE);
	assert_string_equal(error.message, "the reply is larger than 16 MiB");
}

static void a_redirect_is_not_followed_and_nothing_follows_a_cancellation(void **state)
{
	struct exchange *exchange = *state;
	cJSON *reply;

	exchange->cancel = true;
	stream(exchange, "/large", 60000);
	assert_int_equal(kube_get(exchange->client, "/moved", &reply, &error), -EIO);
	assert_string_equal(error.message, "HTTP 302: go? away");
}

static void silence_ends_a_request(void **state)
{
	struct exchange *exchange = *state;

	stream(exchange, "/silent", 100);
	assert_int_equal(exchange->error, -ETIMEDOUT);
}

struct batches {
	struct store *store;
	size_t count;
	size_t nodes; /* in the store at the last one */
};

static void count_batch(void *context)
{
	struct batches *batches = context;

	batches->count++;
	batches->nodes = store_count(batches->store, KUBE_NODE);
}

static void a_burst_of_watch_events_ends_in_few_batches(void **state)
{
	struct exchange *exchange = *state;
	struct batches batches = {};
	struct store_subscriber subscriber = { KUBE_BIT(KUBE_NODE), NULL, count_batch, &batches };
	struct watch_options options = { .base = exchange->base, .client = exchange->client };
	uint64_t start_ms = monotonic_ms();
	struct watch watch = {};

	assert_int_equal(store_new(&batches.store), 0);
	assert_int_equal(store_subscribe(batches.store, &subscriber), 0);
	options.store = batches.store;
	assert_int_equal(watch_start(&watch, KUBE_NODE, &options), 0);
	event_base_loopexit(exchange->base, &(struct timeval){ .tv_sec = 30 });
	while (batches.nodes < BURST_EVENTS && !event_base_got_exit(exchange->base))
		event_base_loop(exchange->base, EVLOOP_ONCE);

	/* The events fill over 40 chunks. A busy machine may make pauses, which end a batch. */
	assert_int_equal(batches.nodes, BURST_EVENTS);
	assert_in_range(batches.count, 1, 4 + (monotonic_ms() - start_ms) / 50);
	watch_stop(&watch);
	store_free(batches.store);
}

#define FILES(name) cmocka_unit_test_setup_teardown(name, scratch_enter, tear_down)
#define SERVED(name) cmocka_unit_test_setup_teardown(name, open_exchange, close_exchange)

int main(void)
{
	const struct CMUnitTest tests[] = {
		FILES(the_first_file_to_define_a_name_wins),
		FILES(the_server_may_be_an_address_or_a_name),
		FILES(a_bad_kubeconfig_is_named_with_its_cause),
		FILES(a_plugin_gets_its_arguments_and_environment),
		FILES(a_plugins_failure_is_named_and_its_output_is_not),
		SERVED(a_large_body_streams_in_small_pieces_but_is_not_buffered),
		SERVED(a_redirect_is_not_followed_and_nothing_follows_a_cancellation),
		SERVED(silence_ends_a_request),
		SERVED(a_burst_of_watch_events_ends_in_few_batches),
	};

	signal(SIGPIPE, SIG_IGN);
	setenv("no_proxy", "*", 1);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
