/*
 * The live page's server, which only answers GET, and only on loopback. Other users of the machine
 * and other sites in the browser can reach that too, so every path starts with a random token, and
 * a request must name this server as its host and any origin.
 */
#pragma once

#include <event2/keyvalq_struct.h>

#include "lib/base/json.h"
#include "lib/http/listener.h"

#define UI_TOKEN_SIZE 33

struct ui_server {
	/* Returns what the page asked for by this name, or NULL if there is no such thing. */
	cJSON *(*answer)(const char *name, const struct evkeyvalq *query, void *context);
	void *context;

	struct http_listener *listener;
	unsigned int port;
	char token[UI_TOKEN_SIZE];
	char ticket[UI_TOKEN_SIZE]; /* leads to the token, once; then it is empty */
};

/* Port 0 stands for any that is free. Logs its failure. */
int ui_server_open(struct ui_server *server, struct event_base *base, unsigned int port);
void ui_server_close(struct ui_server *server);

void ui_server_print_address(const struct ui_server *server);

/* Does nothing where there is no browser. */
void ui_server_open_browser(struct ui_server *server);
