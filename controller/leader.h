/* Leader election by a Lease. Clocks are never compared: a Lease that stops changing is free. */
#pragma once

#include "lib/kube/session/session.h"

/* Set the first three members, and zero the rest. */
struct leader {
	struct kube_session *session;
	const char *identity;
	unsigned int duration_ms;

	uint64_t until_ms; /* this process leads until then */
	uint64_t version;  /* of the Lease, as last seen */
	uint64_t changed_ms;
	uint64_t asked_ms;
	bool asking;
	bool failing;
	bool resigned;
};

/* Renews or campaigns when that is due, so call it often. Returns whether this process leads. */
bool leader_poll(struct leader *leader);

/* Hands the Lease back, so that a successor need not wait. It is done once `asking` is false. */
void leader_resign(struct leader *leader);
