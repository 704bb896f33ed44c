/* The reply to GET /v1/nodes: each Node by name, with its addresses and blocks. */
#pragma once

#include "lib/base/hash_index.h"
#include "lib/kube/store/store.h"

struct api_request;

/* Why some of a Node's addresses or blocks are not routed. It is one allocation. */
struct node_fault {
	struct hash_node node;
	char *why;
	char name[]; /* the key */
};

/* The name and the faults must last until the API closes. */
void nodes_reply(struct api_request *request, const struct store *store, const char *node_name,
		 const struct hash_index *faults);
