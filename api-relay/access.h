/*
 * Who may read what. The API server says whose a token is, by a TokenReview, and whether that user
 * could make the same request of it, by a SubjectAccessReview. Its answers are kept for a while.
 */
#pragma once

#include <sys/socket.h>

#include "api-relay/request.h"
#include "lib/kube/client/client.h"

#define ACCESS_PENDING 0

struct access;

/* Set `retry` and `peer`, and zero the rest. */
struct access_waiter {
	void (*retry)(struct access_waiter *waiter);
	uint32_t peer; /* a hash of the client's address */
	struct review *review;
	struct access_waiter *prev, *next;
};

/* `namespace` is that of the Leases, and must last. */
int access_new(struct access **out, struct kube_client *client, const char *namespace);
void access_free(struct access *access);

/*
 * Returns 200, the status code of a refusal, or ACCESS_PENDING. After that, the waiter is told when
 * to ask again.
 */
int access_check(struct access *access, const char *token, const struct request *request,
		 struct access_waiter *waiter);
void access_cancel(struct access_waiter *waiter);

/* Forgets the answers that are too old. */
void access_expire(struct access *access);
