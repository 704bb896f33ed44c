/*
 * Expiry, a slice of the connection table at a time. An entry shows only its own direction's age,
 * so this merely nominates keys: the dataplane's sweep program looks at both, and decides.
 */
#include <errno.h>
#include <netinet/in.h>
#include <uthash.h>

#include "agent/datapath/internal.h"

/* Each ended connection is an event, so a slice must stay well within the ring. */
#define SLICE_ENTRIES 1024

/* A reply entry goes with its forward entry. One that outstays it by this much has none. */
#define ORPHAN_TICKS 30

struct tally {
	UT_hash_handle hh;
	uint32_t account;
	int32_t count;
};

struct sweep {
	uint32_t bucket;
	uint32_t entries;
	struct tally *tallies;
	struct conn_key keys[SLICE_ENTRIES];
	struct conn_value values[SLICE_ENTRIES];

	uint32_t nominated;
	struct {
		uint8_t frame[SWEEP_KEYS_OFFSET];
		struct conn_key keys[SWEEP_KEYS_MAX];
	} input;
};

void sweep_free(struct sweep *sweep)
{
	struct tally *item = sweep ? sweep->tallies : NULL;

	if (sweep)
		HASH_CLEAR(hh, sweep->tallies);
	while (item) {
		struct tally *next = item->hh.next;

		free(item);
		item = next;
	}
	free(sweep);
}

static int run_program(struct datapath *datapath, struct sweep *sweep)
{
	LIBBPF_OPTS(bpf_test_run_opts, options, .data_in = &sweep->input,
		    .data_size_in = SWEEP_KEYS_OFFSET + sweep->nominated * sizeof(struct conn_key));

	sweep->nominated = 0;
	return bpf_prog_test_run_opts(object_program_fd(datapath, "weft_sweep"), &options);
}

static int tally(struct sweep *sweep, uint32_t account)
{
	struct tally *item;

	HASH_FIND(hh, sweep->tallies, &account, sizeof(account), item);
	if (!item) {
		item = calloc(1, sizeof(*item));
		if (!item)
			return -ENOMEM;
		item->account = account;
		HASH_ADD(hh, sweep->tallies, account, sizeof(account), item);
	}
	item->count++;
	return 0;
}

static int count_against_quotas(struct sweep *sweep, const struct conn_key *key,
				const struct conn_value *forward)
{
	uint32_t account = quota_account(key, forward->flags);
	int error = forward->phase == PHASE_OPENING ? tally(sweep, account) : 0;

	if (!error && forward->flags & CONN_TENTATIVE)
		error = tally(sweep, account | ACCOUNT_TENTATIVE);
	return error;
}

static int visit_entry(struct datapath *datapath, const struct conn_key *key,
		       const struct conn_value *conn, uint64_t now_ns)
{
	enum conn_timeout timeout = conn_timeout(key->proto == IPPROTO_TCP, conn->phase);
	int64_t idle_ticks = (int32_t)((now_ns >> TICK_SHIFT) - conn->seen_tick);
	struct sweep *sweep = datapath->sweep;
	bool is_reply = conn->flags & CONN_REPLY;

	sweep->entries++;
	if (timeout < TIMEOUT_COUNT &&
	    idle_ticks <= datapath->node->timeout_ticks[timeout] + (is_reply ? ORPHAN_TICKS : 0)) {
		return is_reply ? 0 : count_against_quotas(sweep, key, conn);
	}
	sweep->input.keys[sweep->nominated++] = *key;
	return sweep->nominated == SWEEP_KEYS_MAX ? run_program(datapath, sweep) : 0;
}

static int settle_quota(const void *key, const void *value, void *context)
{
	struct datapath *datapath = context;
	struct tally *item;

	HASH_FIND(hh, datapath->sweep->tallies, key, sizeof(item->account), item);
	if (!item)
		return table_delete(datapath, TABLE_QUOTAS, key);
	datapath->tables[TABLE_QUOTAS].count++;
	return table_put(datapath, TABLE_QUOTAS, key, &item->count);
}

static int expire_affinity(const void *key, const void *value, void *context)
{
	const struct affinity_value *affinity = value;
	struct datapath *datapath = context;

	if (affinity->expires_seconds < monotonic_ms() / 1000)
		return table_delete(datapath, TABLE_AFFINITY, key);
	datapath->tables[TABLE_AFFINITY].count++;
	return 0;
}

static int count_socket(const void *key, const void *value, void *context)
{
	struct datapath *datapath = context;

	datapath->tables[TABLE_SOCKETS].count++;
	return 0;
}

static int finish_pass(struct datapath *datapath)
{
	int error;

	datapath->tables[TABLE_CONNS].count = datapath->sweep->entries;
	datapath->tables[TABLE_QUOTAS].count = 0;
	datapath->tables[TABLE_AFFINITY].count = 0;
	datapath->tables[TABLE_SOCKETS].count = 0;
	error = table_each(datapath, TABLE_QUOTAS, settle_quota, datapath);
	if (!error)
		error = table_each(datapath, TABLE_AFFINITY, expire_affinity, datapath);
	return error ?: table_each(datapath, TABLE_SOCKETS, count_socket, datapath);
}

int datapath_read_conns(struct datapath *datapath, uint32_t *cursor, struct conn_key *keys,
			struct conn_value *values, uint32_t *count)
{
	int error = bpf_map_lookup_batch(datapath->tables[TABLE_CONNS].fd, cursor, cursor, keys,
					 values, count, NULL);

	if (error == -ENOENT)
		return 0;
	return error ?: 1;
}

static int sweep_slice(struct datapath *datapath, struct sweep *sweep)
{
	uint64_t now_ns = clock_ns(CLOCK_MONOTONIC_COARSE);
	uint32_t count = SLICE_ENTRIES;
	int more =
		datapath_read_conns(datapath, &sweep->bucket, sweep->keys, sweep->values, &count);
	int error = more < 0 ? more : 0;

	for (uint32_t i = 0; !error && i < count; i++)
		error = visit_entry(datapath, &sweep->keys[i], &sweep->values[i], now_ns);
	/* Even with no keys, the run tells the dataplane that the agent is at work. */
	if (!error)
		error = run_program(datapath, sweep);
	if (error || more)
		return error ?: more;
	return finish_pass(datapath);
}

int datapath_sweep(struct datapath *datapath)
{
	int result;

	if (!datapath->sweep && !(datapath->sweep = calloc(1, sizeof(*datapath->sweep))))
		return -ENOMEM;
	result = sweep_slice(datapath, datapath->sweep);
	if (result <= 0)
		sweep_free(take(datapath->sweep));
	return result;
}
