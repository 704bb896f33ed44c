/*
 * Network policy as the rest of the agent sees it: local pods join and leave, and decisions are
 * given names. The module is agent->policies. Functions return 0 or a negative errno.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/policy/decisions.h"
#include "weft/maps.h"

struct kube_pod;
struct policies;

/* ---- Local pods ---- */

/* A sandbox that policy applies to. */
struct policy_member;

/* What the sandbox's entries in weft_endpoints must hold. */
struct policy_binding {
	uint32_t ingress_set;
	uint32_t egress_set;
	uint16_t flags; /* within POLICY_ENDPOINT_FLAGS */
};

#define POLICY_NAME_FLAGS (ENDPOINT_NAME_RULES | ENDPOINT_DNS_RULES | ENDPOINT_DNS_FILTER)
#define POLICY_ENDPOINT_FLAGS (ENDPOINT_NO_IMDS | POLICY_NAME_FLAGS)

/* Everything is copied. */
struct policy_sandbox {
	/*
	 * Labels and ports come from the store's Pod of this name, if its UID matches or either is
	 * empty. Without such a Pod there are none until it appears. NULL stands for "".
	 */
	const char *namespace;
	const char *name;
	const char *uid;
	struct ip_addr addr[FAMILY_COUNT]; /* unset for a family that it lacks */

	/* What an earlier agent last saw of its Pod, which may have been deleted since; or NULL. */
	const struct kube_pod *last_pod;
	bool forgotten; /* last_pod was lost, so the sandbox keeps its sets while it has no Pod */

	/*
	 * Writes a new binding to weft_endpoints before it returns. Never called for a member
	 * during its own policy_join() or policy_leave(), and must not call either. After an error
	 * it is called again later.
	 */
	int (*rebind)(void *owner, const struct policy_binding *binding);
	void *owner;
};

#define POLICY_ERROR_MAX 256

/*
 * -EAGAIN until the sandbox's rules are in the kernel. That needs a synced store, and other nodes'
 * pods if its policies select pods. Asking sets all this going, and asking again within a second
 * keeps it going. It needs no addresses.
 */
int policy_may_join(struct policies *policies, const struct policy_sandbox *sandbox,
		    char error[POLICY_ERROR_MAX]);

/*
 * For ADD, once the Pod and its Namespace are in the store or known not to exist. On return the
 * rules are in the kernel and other local pods know the addresses: write *binding to
 * weft_endpoints before returning to the event loop. On failure the pod has not joined, and error
 * says why: -EAGAIN as from policy_may_join(), -ENOSPC if a table is too small.
 */
int policy_join(struct policies *policies, const struct policy_sandbox *sandbox,
		struct policy_member **out, struct policy_binding *binding,
		char error[POLICY_ERROR_MAX]);

/*
 * For a sandbox that an earlier agent set up; call it while the modules open. Leave its binding in
 * weft_endpoints as it is, and pass it here: rebind() follows the sync if it has to change.
 */
int policy_restore(struct policies *policies, const struct policy_sandbox *sandbox,
		   const struct policy_binding *current, struct policy_member **out);

/* For DEL, after the entries have left weft_endpoints. Accepts NULL. Not needed at shutdown. */
void policy_leave(struct policies *policies, struct policy_member *member);

/* ---- Decisions ---- */

/*
 * Names what made a decision, as in flow_event.ingress: the one deciding rule, or every policy that
 * isolates the pod without allowing the packet. Returns how many, 0 if no policy had a say or the
 * id is forgotten. *refs lasts until control returns to the event loop.
 *
 * Ids derive from the names, so they mean the same after a restart. Those of deleted policies are
 * remembered until some thousands of newer ones have been retired, or the agent restarts.
 */
size_t policy_decision_refs(const struct policies *policies, uint32_t decision,
			    const struct policy_ref **refs);
