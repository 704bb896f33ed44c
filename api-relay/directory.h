/*
 * The replica's entry in the ConfigMap by which agents find it. It is written every few seconds,
 * which shows the other replicas that this one lives, and this one that the API server does.
 */
#pragma once

#include "lib/kube/client/client.h"

/* Set the members up to `certificate`, and zero the rest. The strings must last. */
struct directory {
	struct kube_client *client;
	const char *namespace;
	const char *name; /* of the entry */
	const char *address;
	const char *certificate;

	struct fetch *fetch;
	uint64_t due_ms;
	uint64_t answered_ms;
	unsigned int beats;
	cJSON *seen; /* for each other entry, its text and when that last changed */
	bool listed;
	struct parse_error failure; /* of the last write; "" if it succeeded */
};

/* Writes the entry if that is due, and removes those of replicas that have stopped writing theirs.
 */
void directory_tick(struct directory *directory);

/* Whether the API server has answered lately. */
bool directory_has_contact(const struct directory *directory);

/* Starts to remove the entry. That has ended when `fetch` is NULL. */
void directory_leave(struct directory *directory);

void directory_clear(struct directory *directory);
