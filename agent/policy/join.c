/*
 * Local pods joining and leaving. A new pod is first a candidate: a member without addresses, whose
 * sets the reconciler writes as it would any others. Usually that is quick and happens within the
 * call. If not, the caller is told to ask again, and the loop goes on with it meanwhile.
 */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "agent/policy/state.h"

/* A pod that was turned away asks again well within this time. */
#define CANDIDATE_TICKS 2

/* What all joining pods together may take of one turn of the loop, to have their sets written. */
#define JOIN_BUDGET_NS 5000000

/* The round that is under way may be past its planning. */
#define JOIN_ROUNDS 2

static int try_again(char error[POLICY_ERROR_MAX], const char *why)
{
	snprintf(error, POLICY_ERROR_MAX, "%s", why);
	return -EAGAIN;
}

static void take_last_pod(struct policies *policies, struct policy_member *member,
			  const struct policy_sandbox *sandbox)
{
	if (member->pod || !sandbox->last_pod)
		return;
	member->pod = kube_as_pod(kube_object_ref(&sandbox->last_pod->meta));
	member_replan(policies, member);
}

static bool is_candidate_for(const struct policy_member *member,
			     const struct policy_sandbox *sandbox)
{
	return member->candidate_until && strcmp(member->sandbox.name, sandbox->name ?: "") == 0 &&
	       strcmp(member->sandbox.namespace, sandbox->namespace ?: "") == 0 &&
	       strcmp(member->sandbox.uid, sandbox->uid ?: "") == 0;
}

static struct policy_member *candidate_for(struct policies *policies,
					   const struct policy_sandbox *sandbox)
{
	struct policy_member *member = policies->members;

	while (member && !is_candidate_for(member, sandbox))
		member = member->next;
	if (!member)
		member = member_new(policies, sandbox);
	member->candidate_until = policies->ticks + CANDIDATE_TICKS;
	take_last_pod(policies, member, sandbox);
	return member;
}

static void run_rounds_for(struct policies *policies, const struct policy_member *candidate)
{
	uint64_t start_ns = clock_ns(CLOCK_MONOTONIC);
	uint64_t deadline_ns = start_ns + JOIN_BUDGET_NS - policies->join_ns;

	policies->joining = true;
	for (int round = 0; round < JOIN_ROUNDS && (candidate->dirty || candidate->has_plan) &&
			    !deadline_passed(deadline_ns);
	     round++)
		round_run(policies, deadline_ns);
	policies->joining = false;
	policies->join_ns += clock_ns(CLOCK_MONOTONIC) - start_ns;
}

/*
 * Returns the candidate once it has its sets, or once they are known not to fit. A failure is not
 * final while garbage is being collected to make room.
 */
static int prepare(struct policies *policies, const struct policy_sandbox *sandbox,
		   struct policy_member **out, char error[POLICY_ERROR_MAX])
{
	struct policy_member *candidate;

	if (!policies->started)
		return try_again(error, "the cluster's policies have not been read yet");
	candidate = candidate_for(policies, sandbox);
	if (candidate->dirty)
		run_rounds_for(policies, candidate);
	policies_wake(policies);
	if (candidate->waiting)
		return try_again(
			error,
			"the pod's policy selects pods of other nodes, which have not been read yet");
	if (!candidate->settled || (candidate->failure.error && (policies->garbage.table_refused ||
								 !policies_are_applied(policies))))
		return try_again(error, "the pod's network policy is still being written");
	if (candidate_is_entangled(policies, candidate))
		return try_again(error, "the node's other pods are still changing their rules");
	*out = candidate;
	return 0;
}

int policy_may_join(struct policies *policies, const struct policy_sandbox *sandbox,
		    char error[POLICY_ERROR_MAX])
{
	struct policy_member *candidate;

	return prepare(policies, sandbox, &candidate, error);
}

/* Makes `owner`, which may be NULL, the sandbox at an address. */
static void hand_over(struct policies *policies, const struct ip_addr *addr,
		      struct policy_member *owner)
{
	struct peer *peer = address_changed(policies, addr);

	peer->member = owner;
	peer->changed_hands = true;
}

static void attach(struct policies *policies, struct policy_member *member,
		   const struct policy_sandbox *sandbox)
{
	member->sandbox.forgotten = sandbox->forgotten;
	member->sandbox.rebind = sandbox->rebind;
	member->sandbox.owner = sandbox->owner;
	memcpy(member->sandbox.addr, sandbox->addr, sizeof(sandbox->addr));
	for (int family = 0; family < FAMILY_COUNT; family++) {
		if (!addr_is_unset(&sandbox->addr[family]))
			hand_over(policies, &sandbox->addr[family], member);
	}
}

static void detach(struct policies *policies, struct policy_member *member)
{
	for (int family = 0; family < FAMILY_COUNT; family++) {
		struct ip_addr *addr = &member->sandbox.addr[family];
		const struct peer *peer = address_find(policies, addr);

		if (peer && peer->member == member)
			hand_over(policies, addr, NULL);
		*addr = (struct ip_addr){};
	}
}

/* Gives the member's addresses their classes ahead of the queue, so that other pods know it. */
static int classify_addresses(struct policies *policies, const struct policy_member *member,
			      char error[POLICY_ERROR_MAX])
{
	uint64_t deadline_ns = clock_ns(CLOCK_MONOTONIC) + JOIN_BUDGET_NS;
	bool can_make_room = garbage_exists(policies);

	for (int family = 0; family < FAMILY_COUNT; family++) {
		struct peer *peer = address_find(policies, &member->sandbox.addr[family]);

		if (peer && peer_classify(policies, peer, deadline_ns))
			return try_again(error, "the pod's network policy is still being written");
		if (peer && peer->queue == QUEUE_STUCK) {
			failure_describe(policies, &policies->peer_failure, error);
			return can_make_room ? -EAGAIN : policies->peer_failure.error;
		}
	}
	return 0;
}

int policy_join(struct policies *policies, const struct policy_sandbox *sandbox,
		struct policy_member **out, struct policy_binding *binding,
		char error[POLICY_ERROR_MAX])
{
	struct policy_member *member;
	int err = prepare(policies, sandbox, &member, error);

	if (err)
		return err;
	err = member->failure.error;
	if (err) {
		failure_describe(policies, &member->failure, error);
		member_free(policies, member);
		return err;
	}
	attach(policies, member, sandbox);
	err = classify_addresses(policies, member, error);
	if (err) {
		detach(policies, member);
		return err;
	}
	member->candidate_until = 0;
	*binding = member->binding;
	*out = member;
	return 0;
}

int policy_restore(struct policies *policies, const struct policy_sandbox *sandbox,
		   const struct policy_binding *current, struct policy_member **out)
{
	struct policy_member *member = member_new(policies, sandbox);

	take_last_pod(policies, member, sandbox);
	attach(policies, member, sandbox);
	member->binding = *current;
	*out = member;
	return 0;
}

void policy_leave(struct policies *policies, struct policy_member *member)
{
	if (!member)
		return;
	detach(policies, member);
	member_free(policies, member);
	policies_wake(policies);
}
