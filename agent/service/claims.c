#include "agent/service/claims.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "lib/base/intern.h"
#include "lib/base/log.h"

#define frontend_text(key) frontend_format((char[FRONTEND_TEXT_SIZE]){ 0 }, key)

void outcome_note(struct outcome *outcome, const char *format, ...)
{
	va_list args;

	if (outcome->problem[0])
		return;
	va_start(args, format);
	vsnprintf(outcome->problem, sizeof(outcome->problem), format, args);
	va_end(args);
}

void outcome_note_no_memory(struct outcome *outcome)
{
	outcome_note(outcome, "the agent ran out of memory");
	outcome->retry = true;
}

void owner_mark(struct proxy *proxy, struct owner *owner)
{
	if (owner->marked)
		return;
	owner->marked = true;
	owner->next_marked = NULL;
	*proxy->marked_tail = owner;
	proxy->marked_tail = &owner->next_marked;
}

static struct claim *active_claim(const struct frontend *frontend)
{
	struct claim *claim = frontend->claims;

	while (claim && !claim->active)
		claim = claim->next_on_frontend;
	return claim;
}

/* Depends only on the objects, so every node and every restart chooses alike. */
static bool claim_beats(const struct claim *a, const struct claim *b)
{
	const struct owner *x = a->owner, *y = b->owner;

	if (a->kind != b->kind)
		return a->kind < b->kind;
	if (x->rank != y->rank)
		return x->rank < y->rank;
	return (strcmp(x->key.namespace, y->key.namespace) ?: strcmp(x->key.name, y->key.name)) < 0;
}

static struct claim *frontend_winner(const struct frontend *frontend)
{
	struct claim *best = frontend->claims;

	for (struct claim *claim = best->next_on_frontend; claim; claim = claim->next_on_frontend) {
		if (claim_beats(claim, best))
			best = claim;
	}
	return best;
}

/* The winner must write the frontend, and the others must report the conflict. */
static void mark_claimants(struct proxy *proxy, const struct frontend *frontend,
			   const struct owner *except)
{
	const struct claim *winner = frontend_winner(frontend);

	for (struct claim *claim = frontend->claims; claim; claim = claim->next_on_frontend) {
		if (claim->owner != except && (claim == winner || claim->kind < KIND_PROBE))
			owner_mark(proxy, claim->owner);
	}
}

static struct claim *claim_get(struct proxy *proxy, struct owner *owner,
			       const struct frontend_key *key)
{
	struct frontend *frontend = service_tables_find(proxy->tables, key);
	AUTO(free) struct claim *fresh = NULL;

	for (struct claim *claim = frontend ? frontend->claims : NULL; claim;
	     claim = claim->next_on_frontend) {
		if (claim->owner == owner)
			return claim;
	}

	fresh = calloc(1, sizeof(*fresh));
	frontend = fresh ? service_tables_add(proxy->tables, key) : NULL;
	if (!frontend)
		return NULL;
	fresh->owner = owner;
	fresh->frontend = frontend;
	LL_PREPEND2(frontend->claims, fresh, next_on_frontend);
	LL_PREPEND(owner->claims, fresh);
	return take(fresh);
}

static void frontend_erase(struct proxy *proxy, struct frontend *frontend)
{
	int error = service_tables_remove(proxy->tables, frontend);

	if (error)
		log_errno(error, "cannot remove the frontend %s", frontend_text(&frontend->key));
}

static void claim_drop(struct proxy *proxy, struct claim *claim)
{
	struct frontend *frontend = claim->frontend;

	LL_DELETE2(frontend->claims, claim, next_on_frontend);
	if (!frontend->claims) {
		frontend_erase(proxy, frontend);
	} else if (claim->active) {
		frontend->orphaned = true;
		mark_claimants(proxy, frontend, NULL);
	}
	intern_unref(claim->port_name);
	free(claim);
}

static void note_refusal(struct outcome *outcome, const struct frontend_key *key, enum table table,
			 int error)
{
	const char *frontend = frontend_text(key);

	outcome->retry |= error != -E2BIG;
	if (error == -ENOSPC)
		outcome_note(outcome, "%s is not up to date: tables.%s is full", frontend,
			     table_name(table));
	else if (error == -E2BIG)
		outcome_note(outcome,
			     "%s is not up to date: it needs more than %u entries in tables.%s",
			     frontend, BACKEND_SET_MAX, table_name(table));
	else
		outcome_note(outcome, "%s is not up to date: cannot write to tables.%s: %s",
			     frontend, table_name(table), strerror(-error));
}

static void claim_write(struct proxy *proxy, const struct claim *claim,
			const struct frontend_content *content, struct outcome *outcome)
{
	struct frontend *frontend = claim->frontend;
	struct claim *winner = frontend_winner(frontend);
	enum table table;
	int error;

	if (!winner->active) {
		struct claim *previous = active_claim(frontend);

		if (previous) {
			previous->active = false;
			frontend->orphaned = true;
		}
		winner->active = true;
		mark_claimants(proxy, frontend, claim->owner);
	}
	if (winner != claim) {
		if (claim->kind < KIND_PROBE)
			outcome_note(outcome, "%s is taken by the %s of %s/%s",
				     frontend_text(&frontend->key),
				     frontend_kind_name(winner->kind), winner->owner->key.namespace,
				     winner->owner->key.name);
		return;
	}

	error = service_tables_put(proxy->tables, frontend, content, &table);
	if (error)
		note_refusal(outcome, &frontend->key, table, error);
	/* The last good state is worth keeping only if it is this owner's. */
	if (error && frontend->orphaned)
		frontend_erase(proxy, frontend);
	frontend->orphaned = false;
}

void claims_apply(struct proxy *proxy, struct owner *owner, const struct service_plan *plan,
		  struct outcome *outcome)
{
	for (struct claim *claim = owner->claims; claim; claim = claim->next)
		claim->wanted = false;

	for (size_t i = 0; i < plan->count; i++) {
		const struct planned_frontend *planned = &plan->frontends[i];
		struct claim *claim = claim_get(proxy, owner, &planned->key);

		if (!claim) {
			outcome_note_no_memory(outcome);
			continue;
		}
		if (claim->wanted)
			continue;
		claim->wanted = true;
		claim->kind = planned->kind;
		intern_unref(claim->port_name);
		claim->port_name = intern_ref(planned->port_name);
		claim_write(proxy, claim, &planned->content, outcome);
	}

	for (struct claim **link = &owner->claims; *link;) {
		struct claim *claim = *link;

		if (claim->wanted) {
			link = &claim->next;
			continue;
		}
		*link = claim->next;
		claim_drop(proxy, claim);
	}
}

const struct claim *proxy_active_claim(const struct proxy *proxy, const struct frontend_key *key)
{
	const struct frontend *frontend = service_tables_find(proxy->tables, key);

	return frontend ? active_claim(frontend) : NULL;
}
