/* The plugin's requests to the agent. */
#pragma once

#include "plugin/call.h"

struct client_request {
	const char *path;
	const cJSON *body;	 /* NULL for a GET */
	unsigned int retry_ms;	 /* how long to keep trying while no agent answers */
	unsigned int timeout_ms; /* for each try */
};

/*
 * CNI_TRY_AGAIN stands for an agent that is down, not ready or out of addresses. The caller frees
 * *reply. reply may be NULL.
 */
int client_ask(struct call *call, const struct client_request *request, cJSON **reply);

/* Asks the agent to free a sandbox now. If it is down, it finds later that the link is gone. */
void client_release(const struct call *call, const char *host_interface);
