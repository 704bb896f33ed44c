/*
 * Housekeeping of the connection table, a slice at a time. An entry shows only its own direction's
 * age, so this merely nominates keys: the dataplane's sweep program looks at both, and decides.
 */
#include <errno.h>
#include <net/if.h>
#include <netinet/in.h>

#include "agent/datapath/internal.h"

/* How much one slice does. */
#define SLICE_CONN_BATCHES 2
#define SLICE_OTHER_BATCHES 8
#define SLICE_TRIM_RUNS 16

/* Each ended connection is an event. The ring holds 5,461, and a slice may end 1,024. */
#define UNREAD_ENDS_MAX 4096

/* A reply entry goes with its forward entry. One that outstays it by this much has none. */
#define ORPHAN_TICKS 30

#define LINK_CACHE_SLOTS 1024

struct sweep_input {
	uint8_t frame[SWEEP_KEYS_OFFSET];
	struct conn_key keys[SWEEP_KEYS_MAX];
	uint32_t count;
};

struct sweep {
	size_t stage;
	struct table_cursor cursor;
	uint32_t entries; /* counted in this stage */
	uint32_t queue;	  /* the next to be trimmed */
	uint32_t now;	  /* in ticks, as of the start of the slice */
	struct conn_counts at_start, tally;
	struct {
		uint32_t ifindex;
		bool gone;
	} links[LINK_CACHE_SLOTS];
	struct sweep_input inputs[SWEEP_JOB_COUNT];
	struct conn_queue queues[SENDERS];
};

/* Returns the program's result. Any run, even with no keys, postpones the kernel's own sweep. */
static int run_job(struct datapath *datapath, enum sweep_job job, uint32_t queue)
{
	struct sweep_input *input = &datapath->sweep->inputs[job];
	struct __sk_buff context = { .cb = { job, queue } };
	LIBBPF_OPTS(bpf_test_run_opts, options, .data_in = input,
		    .data_size_in = SWEEP_KEYS_OFFSET + input->count * sizeof(struct conn_key),
		    .ctx_in = &context, .ctx_size_in = sizeof(context));
	int error = bpf_prog_test_run_opts(object_program_fd(datapath, "weft_sweep"), &options);

	if (job != SWEEP_MIGRATE)
		datapath->unread_ends += input->count;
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

/* Returns as table_scan() does. The visitor's context is the datapath. */
static int scan_slice(struct datapath *datapath, const struct table_state *map, int batches,
		      table_visit_fn *visit)
{
	int more = 1;

	while (more > 0 && batches--)
		more = map_scan(map, &datapath->sweep->cursor, visit, datapath);
	return more;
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

static int migrate_conn(const void *key, const void *value, void *context)
{
	struct datapath *datapath = context;

	datapath->sweep->entries++;
	return nominate(datapath, SWEEP_MIGRATE, key);
}

/* The first pass never drops the table: a packet may still be on its way through an old program. */
static int drain_slice(struct datapath *datapath, struct sweep *sweep)
{
	int more, error;

	if (datapath->old_conns.fd < 0)
		return 0;
	more = scan_slice(datapath, &datapath->old_conns, SLICE_CONN_BATCHES, migrate_conn);
	error = more < 0 ? more : flush(datapath, SWEEP_MIGRATE);
	if (error || more)
		return error ? error : more;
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

/* A closed connection is soon reported by its end. */
static bool may_need_report(const struct node_state *node, const struct conn_key *key,
			    const struct conn_value *conn)
{
	return node->flags & NODE_REPORT_FLOWS && node->report_ticks && key->proto == IPPROTO_TCP &&
	       conn->phase != PHASE_CLOSED && conn_has_unreported(conn);
}

static int check_conn(const void *key, const void *value, void *context)
{
	const struct conn_value *conn = value;
	uint32_t pod_link = conn->via == VIA_POD ? conn->ifindex : conn->forwarded_from;
	struct datapath *datapath = context;
	struct sweep *sweep = datapath->sweep;

	sweep->entries++;
	if (!(conn->flags & CONN_REPLY))
		counts_add(&sweep->tally, &conn->owner, conn->state, 1);
	if (may_have_expired(datapath->node, key, conn, sweep->now))
		return nominate(datapath, SWEEP_EXPIRED, key);
	/* Removing a pod moves the generation, so a connection of the current one has its pod. */
	if (pod_link && conn->generation != datapath->node->generation &&
	    link_is_gone(sweep, pod_link))
		return nominate(datapath, SWEEP_POD_GONE, key);
	if (may_need_report(datapath->node, key, conn))
		return nominate(datapath, SWEEP_REPORT, key);
	return 0;
}

/*
 * Connections came and went during the pass, so the tally replaces a live count only if that count
 * has not changed since the pass began, or is negative.
 */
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

static int conns_slice(struct datapath *datapath, struct sweep *sweep)
{
	int more, error;

	if (!sweep->cursor.started)
		sweep->at_start = datapath->usage->counts;
	more = scan_slice(datapath, &datapath->tables[TABLE_CONNS], SLICE_CONN_BATCHES, check_conn);
	error = more < 0 ? more : 0;
	if (!error && sweep->inputs[SWEEP_POD_GONE].count)
		error = flush(datapath, SWEEP_POD_GONE);
	if (!error && sweep->inputs[SWEEP_REPORT].count)
		error = flush(datapath, SWEEP_REPORT);
	if (!error)
		error = flush(datapath, SWEEP_EXPIRED);
	if (error || more)
		return error ? error : more;
	correct_counts(&datapath->usage->counts, sweep);
	datapath->tables[TABLE_CONNS].count = sweep->entries;
	return 0;
}

/* ---- The other tables that the dataplane writes ---- */

static int count_entry(const void *key, const void *value, void *context)
{
	struct datapath *datapath = context;

	datapath->sweep->entries++;
	return 0;
}

static int check_affinity(const void *key, const void *value, void *datapath)
{
	const struct affinity_value *affinity = value;

	if (affinity->expires_seconds < monotonic_ms() / 1000)
		return table_delete(datapath, TABLE_AFFINITY, key);
	return count_entry(key, value, datapath);
}

static int affinity_slice(struct datapath *datapath, struct sweep *sweep)
{
	struct table_state *table = &datapath->tables[TABLE_AFFINITY];
	int more = scan_slice(datapath, table, SLICE_OTHER_BATCHES, check_affinity);

	if (!more) {
		table->count = sweep->entries;
		datapath->usage->affinities = (int32_t)sweep->entries;
	}
	return more;
}

static int sockets_slice(struct datapath *datapath, struct sweep *sweep)
{
	struct table_state *table = &datapath->tables[TABLE_SOCKETS];
	int more = scan_slice(datapath, table, SLICE_OTHER_BATCHES, count_entry);

	if (!more)
		table->count = sweep->entries;
	return more;
}

/* The dataplane removes only the copies that it replays, and most datagrams need no replay. */
static int expire_fragment_copies(struct datapath *datapath, struct sweep *sweep)
{
	int fd = object_map_fd(datapath, "weft_frag_copy");
	struct fragment_copy copy;
	uint32_t slot, next;
	int end = bpf_map_get_next_key(fd, NULL, &next);

	for (int i = 0; !end && i < FRAGMENT_COPIES_MAX; i++) {
		slot = next;
		end = bpf_map_get_next_key(fd, &slot, &next);
		if (!bpf_map_lookup_elem(fd, &slot, &copy) &&
		    (int32_t)(sweep->now - copy.seen_tick) > FRAGMENT_TICKS)
			bpf_map_delete_elem(fd, &slot);
	}
	return 0;
}

/* ---- Eviction queues. A sender trims its own as it sends, so this is for silent ones. ---- */

static int read_queues(struct datapath *datapath, struct sweep *sweep)
{
	uint32_t numbers[SENDERS], count = SENDERS, end;
	int error = bpf_map_lookup_batch(object_map_fd(datapath, "weft_queues"), NULL, &end,
					 numbers, sweep->queues, &count, NULL);

	return error == -ENOENT ? 0 : error;
}

static int trim_slice(struct datapath *datapath, struct sweep *sweep)
{
	for (int runs = 0; sweep->queue < SENDERS;) {
		uint32_t queue = sweep->queue;
		int more = 0;

		if (queue_needs_trim(&sweep->queues[queue], queue, &datapath->usage->counts)) {
			if (runs++ == SLICE_TRIM_RUNS)
				return 1;
			more = run_job(datapath, SWEEP_TRIM, queue);
		}
		if (more < 0)
			return more;
		sweep->queue += !more;
	}
	return 0;
}

bool datapath_sweep_must_wait(const struct datapath *datapath)
{
	return datapath->unread_ends > UNREAD_ENDS_MAX;
}

int datapath_sweep(struct datapath *datapath)
{
	/* A pass goes through these in turn. Each returns 1 if it needs another slice. */
	static int (*const stages[])(struct datapath *datapath, struct sweep *sweep) = {
		drain_slice, conns_slice, affinity_slice, sockets_slice, expire_fragment_copies,
		read_queues, trim_slice,
	};
	struct sweep *sweep = datapath->sweep;
	int result;

	/* Until the handover, the running programs sweep their own table. */
	if (!datapath_is_live(datapath))
		return 0;
	if (!sweep && !(sweep = datapath->sweep = calloc(1, sizeof(*sweep))))
		return -ENOMEM;
	sweep->now = clock_ns(CLOCK_MONOTONIC_COARSE) >> TICK_SHIFT;
	while (!(result = stages[sweep->stage](datapath, sweep)) &&
	       ++sweep->stage < ARRAY_SIZE(stages))
		sweep->entries = 0;
	if (result <= 0)
		free(take(datapath->sweep));
	return result;
}
