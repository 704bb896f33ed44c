/* Compares the tables with what was written, and puts back whatever someone else has changed. */
#include <string.h>

#include "agent/policy/state.h"

static int check_peer(const void *key, const void *value, void *context)
{
	struct policies *policies = context;
	struct verification *verification = &policies->verification;
	bool is_prefix = verification->stage == VERIFY_PREFIXES;
	enum table table = is_prefix ? TABLE_PREFIXES : TABLE_PEERS;
	struct peer *peer = is_prefix ? prefix_find(policies, key) : address_find(policies, key);

	if (!peer || !peer->class) {
		verification->repaired |= 1U << table;
		return policies->tables.remove(policies->tables.self, table, key);
	}
	if (memcmp(value, &peer->class->id, sizeof(peer->class->id)) == 0)
		peer->seen_in_pass = verification->pass;
	return 0;
}

/* Checks one batch of a table's entries. */
static int scan_peers(struct policies *policies)
{
	struct verification *verification = &policies->verification;
	enum table table = verification->stage == VERIFY_PREFIXES ? TABLE_PREFIXES : TABLE_PEERS;
	int more = policies->tables.scan(policies->tables.self, table, &verification->cursor,
					 check_peer, policies);

	if (!more) {
		verification->stage++;
		verification->next_peer = policies->peers;
	}
	return more < 0 ? more : 0;
}

/* Writes the next peer's entry again if the scans did not find it right. */
static int restore_peer(struct policies *policies)
{
	struct verification *verification = &policies->verification;
	struct peer *peer = verification->next_peer;

	verification->next_peer = peer->next;
	if (!peer->class || peer->seen_in_pass == verification->pass)
		return 0;
	verification->repaired |= 1U << (peer->is_prefix ? TABLE_PREFIXES : TABLE_PEERS);
	return peer_write(policies, peer, peer->class);
}

int policies_verify(struct policies *policies, bool restart, uint64_t deadline_ns,
		    unsigned int *repaired)
{
	struct verification *verification = &policies->verification;

	*repaired = 0;
	if (!policies->started || policies->rule_table.has_leftovers || policies->old_entry_count)
		return RECONCILE_DONE;
	if (restart)
		*verification = (struct verification){ .pass = verification->pass + 1 };
	if (verification->stage == VERIFY_RULES) {
		int result = rule_table_verify(&policies->rule_table, restart, deadline_ns);

		if (result)
			return result;
		result = automata_verify(policies);
		if (result < 0)
			return result;
		verification->repaired =
			policies->rule_table.repaired << TABLE_RULES | result << TABLE_PATTERNS;
		verification->stage++;
	}
	while (verification->stage != VERIFY_MISSING || verification->next_peer) {
		int error = verification->stage == VERIFY_MISSING ? restore_peer(policies)
								  : scan_peers(policies);

		if (error)
			return error;
		if (deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	*repaired = verification->repaired;
	return RECONCILE_DONE;
}
