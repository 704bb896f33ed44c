/* Authenticated requests to an API server. No message here ever quotes a credential. */
#include "lib/kube/client/client.h"

#include <errno.h>
#include <event2/event.h>
#include <string.h>

#include "lib/base/timestamp.h"
#include "lib/base/text.h"
#include "lib/kube/client/kubeconfig.h"

#define GET_TIMEOUT_MS 30000
#define EXPIRY_MARGIN_S 10
#define HEADERS_MAX 64
#define PAGE_SIZE "250"
#define SPACE " \t\r\n"

struct kube_client {
	struct event_base *base;
	struct fetcher *fetcher;
	struct kube_config config;
	cJSON *exec_credential;
	unsigned int refusals; /* the fetcher's count of 401 replies when that was obtained */
};

/* The credentials and headers of one request. */
struct request_auth {
	char *secrets[SECRET_COUNT];
	char *headers[HEADERS_MAX + 1];
	size_t header_count;
	int error;
};

static void auto_request_auth_clear(struct request_auth *auth)
{
	for (enum kube_secret_type type = 0; type < SECRET_COUNT; type++)
		free(auth->secrets[type]);
	while (auth->header_count)
		free(auth->headers[--auth->header_count]);
}

int kube_client_open(struct kube_client **out, struct event_base *base,
		     const struct kube_options *options, struct parse_error *error)
{
	AUTO(kube_client_close) struct kube_client *client = calloc(1, sizeof(*client));
	int err;

	if (!client || fetcher_new(&client->fetcher, base))
		return parse_fail(error, -ENOMEM, 0, "out of memory");
	client->base = base;
	err = kube_config_load(&client->config, options, error);
	if (err)
		return err;
	*out = take(client);
	return 0;
}

void kube_client_close(struct kube_client *client)
{
	if (!client)
		return;
	fetcher_free(client->fetcher);
	kube_config_clear(&client->config);
	cJSON_Delete(client->exec_credential);
	free(client);
}

const char *kube_client_server(const struct kube_client *client)
{
	return client->config.server;
}

const char *kube_client_namespace(const struct kube_client *client)
{
	return client->config.namespace;
}

static bool has_expired(const cJSON *credential)
{
	const char *text = json_string(credential, "status.expirationTimestamp", "");
	int64_t expiry;

	return timestamp_parse(text, &expiry, NULL) == 0 && expiry < time(NULL) + EXPIRY_MARGIN_S;
}

static int read_exec_credential(struct kube_client *client, struct request_auth *auth,
				struct parse_error *error)
{
	static const char *const keys[SECRET_COUNT] = {
		[SECRET_CERTIFICATE] = "status.clientCertificateData",
		[SECRET_KEY] = "status.clientKeyData",
		[SECRET_TOKEN] = "status.token",
	};
	int err = 0;

	if (!client->exec_credential || has_expired(client->exec_credential) ||
	    client->refusals != fetcher_refusals(client->fetcher)) {
		cJSON_Delete(take(client->exec_credential));
		client->refusals = fetcher_refusals(client->fetcher);
		err = kube_exec_run(&client->config, &client->exec_credential, error);
	}
	for (size_t i = SECRET_CERTIFICATE; !err && i < SECRET_COUNT; i++) {
		char *text = (char *)json_string(client->exec_credential, keys[i], NULL);

		err = kube_secret_read(&(struct kube_secret){ .text = text }, &auth->secrets[i],
				       error);
	}
	return err;
}

static int read_credentials(struct kube_client *client, const struct kube_config *config,
			    struct request_auth *auth, struct parse_error *error)
{
	/* As with kubectl, nothing secret is sent in the clear. */
	if (strncmp(config->server, "https:", strlen("https:")) != 0)
		return 0;
	for (enum kube_secret_type type = 0; type < SECRET_COUNT; type++) {
		int err = kube_secret_read(&config->secrets[type], &auth->secrets[type], error);

		if (err)
			return err;
	}
	if (config->exec_command && !auth->secrets[SECRET_TOKEN] &&
	    !auth->secrets[SECRET_CERTIFICATE] && !auth->secrets[SECRET_KEY])
		return read_exec_credential(client, auth, error);
	return 0;
}

/* An empty value adds nothing. A failure is left in auth->error. */
static void add_header(struct request_auth *auth, const char *start, const char *value)
{
	size_t length;
	char *header;

	value = value ? value + strspn(value, SPACE) : "";
	length = strlen(value);
	while (length && strchr(SPACE, value[length - 1]))
		length--;
	if (!length)
		return;
	if (auth->header_count == HEADERS_MAX)
		auth->error = -E2BIG;
	else if (!(header = text_printf("%s%.*s", start, (int)length, value)))
		auth->error = -ENOMEM;
	else
		auth->headers[auth->header_count++] = header;
}

static int add_headers(const cJSON *user, const struct kube_request *request,
		       struct request_auth *auth)
{
	const cJSON *groups = json_get(user, "as-groups");
	const cJSON *group;

	add_header(auth, "Accept: ", "application/json, */*");
	if (request->body)
		add_header(auth, "Content-Type:", request->content_type ?: "application/json");
	add_header(auth, "Authorization: Bearer ", auth->secrets[SECRET_TOKEN]);
	add_header(auth, "Impersonate-User: ", json_string(user, "as", ""));
	add_header(auth, "Impersonate-Uid: ", json_string(user, "as-uid", ""));
	cJSON_ArrayForEach(group, groups)
		add_header(auth, "Impersonate-Group: ", json_string(group, "", ""));
	for (const char *const *header = request->headers; header && *header; header++)
		add_header(auth, "", *header);
	return auth->error;
}

static int send_request(struct kube_client *client, const struct kube_request *request,
			const struct request_auth *auth, struct fetch **out)
{
	const struct kube_config *config = request->other_server ?: &client->config;
	struct fetch_tls tls = { .ca = auth->secrets[SECRET_CA],
				 .certificate = auth->secrets[SECRET_CERTIFICATE],
				 .key = auth->secrets[SECRET_KEY],
				 .server_name = config->server_name,
				 .insecure = config->insecure };
	struct fetch_request fetch = { .method = request->method,
				       .headers = (const char *const *)auth->headers,
				       .body = request->body,
				       .tls = &tls,
				       .proxy = config->proxy,
				       .timeout_ms = request->timeout_ms,
				       .silence_ms = request->silence_ms,
				       .upgrade = request->upgrade,
				       .gzip = request->gzip,
				       .received = request->received,
				       .on_open = request->on_open,
				       .on_data = request->on_data,
				       .on_done = request->on_done,
				       .context = request->context };
	AUTO(free) char *url = text_printf("%s%s", config->server, request->path);

	if (!url)
		return -ENOMEM;
	fetch.url = url;
	return fetch_start(client->fetcher, &fetch, out);
}

int kube_start(struct kube_client *client, const struct kube_request *request, struct fetch **out,
	       struct parse_error *error)
{
	AUTO(request_auth_clear) struct request_auth auth = {};
	const struct kube_config *config = request->other_server ?: &client->config;
	int err = read_credentials(client, config, &auth, error);

	if (err)
		return err;
	err = add_headers(config->user, request, &auth);
	if (!err)
		err = send_request(client, request, &auth, out);
	if (err == -EINVAL)
		return parse_fail(error, err, 0,
				  "the token has several lines, or the server's name is not valid");
	return err ? parse_fail(error, err, 0, "cannot make a request: %s", strerror(-err)) : 0;
}

void kube_describe(const struct fetch_result *result, struct parse_error *error)
{
	AUTO(cJSON_Delete) cJSON *status = NULL;
	const char *message;

	if (result->error) {
		parse_fail(error, 0, 0, "%s", result->message);
		return;
	}
	json_parse(&status, result->body, result->body_size, NULL);
	message = status ? json_string(status, "message", "") : result->body;
	parse_fail(error, 0, 0, "HTTP %d%s%.*s", result->status, *message ? ": " : "",
		   (int)strcspn(message, "\r\n"), message);
}

struct answer {
	cJSON **out;
	struct parse_error *error;
	int err;
	bool done;
};

static void on_answer(void *context, const struct fetch_result *result)
{
	struct answer *answer = context;

	answer->done = true;
	if (!result->error && result->status / 100 == 2) {
		answer->err =
			json_parse(answer->out, result->body, result->body_size, answer->error);
		return;
	}
	kube_describe(result, answer->error);
	answer->err = kube_errno(result);
}

int kube_errno(const struct fetch_result *result)
{
	if (result->error || result->status / 100 == 2)
		return result->error;
	switch (result->status) {
	case 401:
	case 403:
		return -EACCES;
	case 404:
		return -ENOENT;
	case 409:
		return -EEXIST;
	case 400:
	case 422:
		return -EINVAL;
	case 429:
		return -EAGAIN;
	default:
		return -EIO;
	}
}

int kube_get(struct kube_client *client, const char *path, cJSON **out, struct parse_error *error)
{
	struct answer answer = { .out = out, .error = error };
	struct kube_request request = {
		.path = path, .timeout_ms = GET_TIMEOUT_MS, .on_done = on_answer, .context = &answer
	};
	struct fetch *fetch = NULL;
	int err = kube_start(client, &request, &fetch, error);

	while (!err && !answer.done) {
		if (event_base_loop(client->base, EVLOOP_ONCE) && !answer.done) {
			fetch_cancel(fetch);
			return parse_fail(error, -EIO, 0, "the event loop failed");
		}
	}
	return err ?: answer.err;
}

int kube_list(struct kube_client *client, const char *path,
	      int (*add)(void *context, cJSON *item, struct parse_error *error), void *context,
	      struct parse_error *error)
{
	AUTO(free) char *token = strdup("");

	while (token) {
		AUTO(cJSON_Delete) cJSON *page = NULL;
		AUTO(free)
		char *target = text_printf("%s%climit=" PAGE_SIZE "&continue=%s", path,
					   strchr(path, '?') ? '&' : '?', token);
		cJSON *item;
		int err;

		if (!target)
			break;
		err = kube_get(client, target, &page, error);
		if (err)
			return err;
		cJSON_ArrayForEach(item, json_get(page, "items")) {
			err = add(context, item, error);
			if (err)
				return err;
		}
		if (!*json_string(page, "metadata.continue", ""))
			return 0;
		free(token);
		token = text_url_encode(json_string(page, "metadata.continue", ""));
	}
	return parse_fail(error, -ENOMEM, 0, "out of memory");
}
