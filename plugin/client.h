/* The plugin's requests to the agent. */
#pragma once

#include "plugin/call.h"

struct client_request {
	const char *path;
	const cJSON *body;	  /* NULL for a GET */
	unsigned int patience_ms; /* how long to keep trying while no agent answers */
	unsigned int timeout_ms;  /* for each try */
};

/*
 * CNI_TRY_AGAIN stands for an agent that is down, not ready or out of addresses. The caller frees
 * *reply. reply may be NULL.
 */
int client_ask(struct call *call, const struct client_request *request, cJSON **reply);

/* Has the agent free a sandbox at once. One that cannot answer learns it from the link's removal.
 */
void client_release(const struct call *call, const char *host_interface);
