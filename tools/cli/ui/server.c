#include "tools/cli/ui/server.h"

#include <string.h>

#include "lib/base/process.h"
#include "lib/base/system.h"
#include "lib/http/message.h"
#include "tools/cli/map/page.h"

#define PORT_FIRST 20000
#define PORT_COUNT 10000
#define PORT_TRIES 20
#define BROWSER_TIMEOUT_MS 5000
#define HTTP_FORBIDDEN_CODE 403

static void make_token(char out[UI_TOKEN_SIZE])
{
	uint8_t bytes[UI_TOKEN_SIZE / 2];

	arc4random_buf(bytes, sizeof(bytes));
	for (size_t i = 0; i < sizeof(bytes); i++)
		snprintf(out + 2 * i, 3, "%02x", bytes[i]);
}

/* Returns what follows "/TOKEN/", or NULL. Its time does not tell how much of a guess is right. */
static const char *after_token(const char *path, const char *token)
{
	unsigned int difference = 0;

	if (!*token || strlen(path) <= UI_TOKEN_SIZE || path[UI_TOKEN_SIZE] != '/')
		return NULL;
	for (size_t i = 0; token[i]; i++)
		difference |= (unsigned char)(path[i + 1] ^ token[i]);
	return difference ? NULL : path + UI_TOKEN_SIZE + 1;
}

/* A site that points its own name at 127.0.0.1 still sends that name. */
static bool is_own(const struct ui_server *server, const char *scheme, const char *text)
{
	static const char *const names[] = { "127.0.0.1", "localhost" };
	char own[64];

	for (size_t i = 0; text && i < ARRAY_SIZE(names); i++) {
		snprintf(own, sizeof(own), "%s%s:%u", scheme, names[i], server->port);
		if (strcmp(text, own) == 0)
			return true;
	}
	return false;
}

static void send_text(struct http_listener_reply *reply, const char *type, const char *text)
{
	reply->content_type = type;
	if (!text || evbuffer_add(reply->body, text, strlen(text)))
		reply->code = HTTP_INTERNAL;
}

static void send_page(struct http_listener_reply *reply)
{
	AUTO(free) char *page = NULL;
	char nonce[UI_TOKEN_SIZE], policy[400];

	make_token(nonce);
	snprintf(policy, sizeof(policy),
		 "default-src 'none'; script-src 'nonce-%s'; style-src 'nonce-%s'; "
		 "connect-src 'self'; worker-src blob:; img-src data:; base-uri 'none'; "
		 "form-action 'none'; frame-ancestors 'none'",
		 nonce, nonce);
	if (evhttp_add_header(reply->headers, "Content-Security-Policy", policy) == 0)
		page = map_page(NULL, nonce);
	send_text(reply, "text/html; charset=utf-8", page);
}

static void send_answer(const struct ui_server *server, const char *name,
			struct http_listener_reply *reply)
{
	AUTO(cJSON_Delete) cJSON *answer = NULL;
	AUTO(free) char *text = NULL;
	struct evkeyvalq query;

	if (evhttp_parse_query_str(reply->request->query ?: "", &query)) {
		reply->code = HTTP_BADREQUEST;
		return;
	}
	answer = server->answer(name, &query, server->context);
	evhttp_clear_headers(&query);
	text = cJSON_PrintUnformatted(answer);
	if (answer)
		send_text(reply, "application/json", text);
	else
		reply->code = HTTP_NOTFOUND;
}

static void on_request(const char *path, struct http_listener_reply *reply, void *context)
{
	struct ui_server *server = context;
	const struct http_head *request = reply->request;
	const char *name = after_token(path, server->token);
	bool own = is_own(server, "", request->host) &&
		   (!request->origin || is_own(server, "http://", request->origin));
	char location[UI_TOKEN_SIZE + 2];

	evhttp_add_header(reply->headers, "Cache-Control", "no-store");
	evhttp_add_header(reply->headers, "Referrer-Policy", "no-referrer");
	evhttp_add_header(reply->headers, "Cross-Origin-Resource-Policy", "same-origin");
	if (own && after_token(path, server->ticket)) {
		server->ticket[0] = '\0';
		snprintf(location, sizeof(location), "/%s/", server->token);
		evhttp_add_header(reply->headers, "Location", location);
		reply->code = HTTP_MOVETEMP;
	} else if (!own || !name) {
		reply->code = HTTP_FORBIDDEN_CODE;
		evbuffer_add_printf(reply->body, "Open the address that weft ui printed.\n");
	} else if (*name) {
		send_answer(server, name, reply);
	} else {
		send_page(reply);
	}
}

int ui_server_open(struct ui_server *server, struct event_base *base, unsigned int port)
{
	int error = -EADDRINUSE;
	char address[32];

	make_token(server->token);
	for (int i = 0; error && i < (port ? 1 : PORT_TRIES); i++) {
		server->port = port ? port : PORT_FIRST + arc4random_uniform(PORT_COUNT);
		snprintf(address, sizeof(address), "127.0.0.1:%u", server->port);
		error = http_listener_open(&server->listener, base, address, on_request, server);
	}
	return error ? fail_errno(error, "cannot listen on %s", address) : 0;
}

void ui_server_close(struct ui_server *server)
{
	http_listener_close(take(server->listener));
}

void ui_server_print_address(const struct ui_server *server)
{
	printf("http://127.0.0.1:%u/%s/\n", server->port, server->token);
	fflush(stdout);
}

/* Every user of the machine can read a command line, so this one does not hold the token. */
void ui_server_open_browser(struct ui_server *server)
{
	char url[80], output[4096];
	struct process process = { .arguments = (char *[]){ BROWSER_COMMAND, url, NULL },
				   .variables = (char *[]){ NULL },
				   .timeout_ms = BROWSER_TIMEOUT_MS,
				   .output = output,
				   .output_max = sizeof(output) };

	make_token(server->ticket);
	snprintf(url, sizeof(url), "http://127.0.0.1:%u/%s/", server->port, server->ticket);
	if (process_run(&process) || process.exit_status)
		server->ticket[0] = '\0';
}
