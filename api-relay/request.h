/* What an agent asks for. The relay refuses whatever it does not understand in full. */
#pragma once

#include "lib/base/json.h"
#include "lib/kube/objects/objects.h"

#define REQUEST_NAME_SIZE 254

enum request_verb {
	REQUEST_PROBE,
	REQUEST_LIST,
	REQUEST_WATCH,
	REQUEST_WHILE_ABSENT, /* a reply that lasts for as long as the API server lacks the kind */
};

struct request {
	enum request_verb verb;
	enum kube_kind kind;
	uint64_t version; /* where a watch starts, or the oldest that a list may be */
	unsigned int timeout_s;
	char node[REQUEST_NAME_SIZE]; /* whose pods alone are wanted, or "" */
};

/*
 * `query` may be NULL, and `namespace` is that of the Leases. Returns 0, or the status code that
 * refuses the request, with the reason in `error`.
 */
int request_parse(struct request *out, const char *path, const char *query, const char *namespace,
		  struct parse_error *error);
