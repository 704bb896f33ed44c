/*
 * Housekeeping of the connection table, a slice at a time. An entry shows only its own direction's
 * age, so this merely nominates keys: the dataplane's sweep program looks at both, and decides.
 */
#include <errno.h>
#include <net/if.h>
#include <netinet/in.h>

#include "agent/datapath/internal.h"

/* Each ended connection is an event, so a slice must stay well within the ring. */
#define SLICE_ENTRIES 1024
#define SLICE_TRIM_RUNS 16

/* A reply entry goes with its forward entry. One that outstays it by this much has none. */
#define ORPHAN_TICKS 30

#define LINK_CACHE_SLOTS 1024

/* A pass goes through these in turn. */
enum sweep_stage {
	STAGE_DRAIN,
	STAGE_EXPIRE,
	STAGE_TRIM,
};

struct sweep_input {
	uint8_t frame[SWEEP_KEYS_OFFSET];
	struct conn_key keys[SWEEP_KEYS_MAX];
	uint32_t count;
};

struct sweep {
	enum sweep_stage stage;
	uint32_t cursor; /* a bucket of a table, or a queue */
	uint32_t entries;
	struct conn_counts at_start, tally;
	struct {
		uint32_t ifindex;
		bool gone;
	} links[LINK_CACHE_SLOTS];
	struct sweep_input inputs[SWEEP_JOB_COUNT];
	struct conn_key keys[SLICE_ENTRIES];
	struct conn_value values[SLICE_ENTRIES];
	struct conn_queue queues[SENDERS];
};

/* Returns the program's result. Even with no keys, a run says that the agent is at work. */
static int run_job(struct datapath *datapath, enum sweep_job job, uint32_t queue)
{
	struct sweep_input *input = &datapath->sweep->inputs[job];
	struct __sk_buff context = { .cb = { job, queue } };
	LIBBPF_OPTS(bpf_test_run_opts, options, .data_in = input,
		    .data_size_in = SWEEP_KEYS_OFFSET + input->count * sizeof(struct conn_key),
		    .ctx_in = &context, .ctx_size_in = sizeof(context));
	int error = bpf_prog_test_run_opts(object_program_fd(datapath, "weft_sweep"), &options);

	input->count = 0;
	return error ? error : (int)options.retval;
}

static int flush(struct datapath *datapath, enum sweep_job job)
{
	int result = run_job(datapath, job, 0);

	return result < 0 ? result : 0;
}

static int nominate(struct datapath *datapath, enum sweep_job job, const struct conn_key *key)
{
	struct sweep_input *input = &datapath->sweep->inputs[job];

	input->keys[input->count++] = *key;
	return input->count == SWEEP_KEYS_MAX ? flush(datapath, job) : 0;
}

static int read_batch(int fd, uint32_t *cursor, void *keys, void *values, uint32_t *count)
{
	int error = bpf_map_lookup_batch(fd, cursor, cursor, keys, values, count, NULL);

	if (error == -ENOENT)
		return 0;
	return error ? error : 1;
}

int datapath_read_conns(struct datapath *datapath, uint32_t *cursor, struct conn_key *keys,
			struct conn_value *values, uint32_t *count)
{
	return read_batch(datapath->tables[TABLE_CONNS].fd, cursor, keys, values, count);
}

/* ---- Draining the table that this one replaced ---- */

static int drop_old_table(struct datapath *datapath)
{
	int error = pin_remove(datapath, OLD_CONNS_PIN);
	uint32_t zero = 0;

	if (!error)
		error = bpf_map_delete_elem(object_map_fd(datapath, "weft_old_conns"), &zero);
	if (error)
		return error;
	pin_close(&datapath->old_conns);
	return 0;
}

/* The first pass never drops the table: a packet may still be on its way through an old program. */
static int drain_slice(struct datapath *datapath, struct sweep *sweep)
{
	uint32_t count = SLICE_ENTRIES;
	int more, error;

	if (datapath->old_conns.fd < 0)
		return 0;
	more = read_batch(datapath->old_conns.fd, &sweep->cursor, sweep->keys, sweep->values,
			  &count);
	error = more < 0 ? more : 0;
	for (uint32_t i = 0; !error && i < count; i++)
		error = nominate(datapath, SWEEP_MIGRATE, &sweep->keys[i]);
	if (!error)
		error = flush(datapath, SWEEP_MIGRATE);
	if (error)
		return error;
	sweep->entries += count;
	if (more)
		return more;
	return datapath->drain_passes++ && !sweep->entries ? drop_old_table(datapath) : 0;
}

/* ---- Expiry ---- */

static bool link_is_gone(struct sweep *sweep, uint32_t ifindex)
{
	__typeof__(&sweep->links[0]) link = &sweep->links[ifindex % LINK_CACHE_SLOTS];
	char name[IF_NAMESIZE];

	if (link->ifindex != ifindex) {
		link->ifindex = ifindex;
		link->gone = !if_indextoname(ifindex, name) && errno == ENXIO;
	}
	return link->gone;
}

static bool may_have_expired(const struct node_state *node, const struct conn_key *key,
			     const struct conn_value *conn, uint32_t now)
{
	enum conn_timeout timeout = conn_timeout(key->proto == IPPROTO_TCP, conn->phase);
	int64_t idle = (int32_t)(now - conn->seen_tick);

	if (timeout >= TIMEOUT_COUNT || conn->state & STATE_DYING ||
	    (conn->awaited & AWAITED_ACK && idle > node->timeout_ticks[TIMEOUT_TCP_UNACKNOWLEDGED]))
		return true;
	return idle > node->timeout_ticks[timeout] + (conn->flags & CONN_REPLY ? ORPHAN_TICKS : 0);
}

static int visit_entry(struct datapath *datapath, const struct conn_key *key,
		       const struct conn_value *conn, uint32_t now)
{
	uint32_t pod_link = conn->via == VIA_POD ? conn->ifindex : conn->forwarded_from;
	struct sweep *sweep = datapath->sweep;

	sweep->entries++;
	if (!(conn->flags & CONN_REPLY))
		counts_add(&sweep->tally, &conn->owner, conn->state, 1);
	if (may_have_expired(datapath->node, key, conn, now))
		return nominate(datapath, SWEEP_EXPIRED, key);
	/* Removing a pod moves the generation. */
	if (pod_link && conn->generation != datapath->node->generation &&
	    link_is_gone(sweep, pod_link))
		return nominate(datapath, SWEEP_POD_GONE, key);
	return 0;
}

/* The tally took a while, so it is believed only for a count that has not moved or is absurd. */
static void correct_counts(struct conn_counts *counts, const struct sweep *sweep)
{
	const int32_t *at_start = (const int32_t *)&sweep->at_start;
	const int32_t *tally = (const int32_t *)&sweep->tally;
	int32_t *live = (int32_t *)counts;

	for (size_t i = 0; i < sizeof(*counts) / sizeof(*live); i++) {
		int32_t now = __atomic_load_n(&live[i], __ATOMIC_RELAXED);

		if (now != tally[i] && (now == at_start[i] || now < 0))
			__atomic_add_fetch(&live[i], tally[i] - now, __ATOMIC_RELAXED);
	}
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

/* Most copies are never replayed, because their datagram needed no translation. */
static void expire_fragment_copies(const struct datapath *datapath)
{
	uint32_t now = clock_ns(CLOCK_MONOTONIC_COARSE) >> TICK_SHIFT, slot, next;
	int fd = object_map_fd(datapath, "weft_frag_copy");
	int end = bpf_map_get_next_key(fd, NULL, &next);
	struct fragment_copy copy;

	for (int i = 0; !end && i < FRAGMENT_COPIES_MAX; i++) {
		slot = next;
		end = bpf_map_get_next_key(fd, &slot, &next);
		if (!bpf_map_lookup_elem(fd, &slot, &copy) &&
		    (int32_t)(now - copy.seen_tick) > FRAGMENT_TICKS)
			bpf_map_delete_elem(fd, &slot);
	}
}

static int finish_expiry(struct datapath *datapath, struct sweep *sweep)
{
	uint32_t numbers[SENDERS], count = SENDERS, end;
	int error;

	correct_counts(&datapath->usage->counts, sweep);
	expire_fragment_copies(datapath);
	datapath->tables[TABLE_CONNS].count = sweep->entries;
	datapath->tables[TABLE_AFFINITY].count = 0;
	datapath->tables[TABLE_SOCKETS].count = 0;
	error = table_each(datapath, TABLE_AFFINITY, expire_affinity, datapath);
	datapath->usage->affinities = (int32_t)datapath->tables[TABLE_AFFINITY].count;
	if (!error)
		error = table_each(datapath, TABLE_SOCKETS, count_socket, datapath);
	if (!error)
		error = bpf_map_lookup_batch(object_map_fd(datapath, "weft_queues"), NULL, &end,
					     numbers, sweep->queues, &count, NULL);
	return error == -ENOENT ? 0 : error;
}

static int expire_slice(struct datapath *datapath, struct sweep *sweep)
{
	uint32_t now = clock_ns(CLOCK_MONOTONIC_COARSE) >> TICK_SHIFT;
	uint32_t count = SLICE_ENTRIES;
	int more, error;

	if (!sweep->cursor)
		sweep->at_start = datapath->usage->counts;
	more = datapath_read_conns(datapath, &sweep->cursor, sweep->keys, sweep->values, &count);
	error = more < 0 ? more : 0;
	for (uint32_t i = 0; !error && i < count; i++)
		error = visit_entry(datapath, &sweep->keys[i], &sweep->values[i], now);
	if (!error && sweep->inputs[SWEEP_POD_GONE].count)
		error = flush(datapath, SWEEP_POD_GONE);
	if (!error)
		error = flush(datapath, SWEEP_EXPIRED);
	if (error || more)
		return error ? error : more;
	return finish_expiry(datapath, sweep);
}

/* ---- Stale tickets, which a sender that has fallen silent does not work off itself ---- */

static int trim_slice(struct datapath *datapath, struct sweep *sweep)
{
	for (int runs = 0; sweep->cursor < SENDERS;) {
		uint32_t queue = sweep->cursor;
		int more = 0;

		if (queue_needs_trim(&sweep->queues[queue], queue, &datapath->usage->counts)) {
			if (runs++ == SLICE_TRIM_RUNS)
				return 1;
			more = run_job(datapath, SWEEP_TRIM, queue);
		}
		if (more < 0)
			return more;
		sweep->cursor += !more;
	}
	return 0;
}

int datapath_sweep(struct datapath *datapath)
{
	static int (*const slices[])(struct datapath *datapath, struct sweep *sweep) = {
		[STAGE_DRAIN] = drain_slice,
		[STAGE_EXPIRE] = expire_slice,
		[STAGE_TRIM] = trim_slice,
	};
	struct sweep *sweep = datapath->sweep;
	int result;

	/* Until the handover, the running programs sweep their own table. */
	if (!datapath_is_live(datapath))
		return 0;
	if (!sweep && !(sweep = datapath->sweep = calloc(1, sizeof(*sweep))))
		return -ENOMEM;
	while (!(result = slices[sweep->stage](datapath, sweep)) &&
	       ++sweep->stage < ARRAY_SIZE(slices)) {
		sweep->cursor = 0;
		sweep->entries = 0;
	}
	if (result <= 0)
		free(take(datapath->sweep));
	return result;
}
