#include "lib/flow/aggregate/totals.h"

#include <errno.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/param.h>
#include <utlist.h>

#include "lib/flow/aggregate/total_key.h"

#define RATE_WINDOW_S 30
#define RATE_WINDOW_NS (RATE_WINDOW_S * NS_PER_S)

enum queue {
	QUEUE_EXPENDABLE,
	QUEUE_REGULAR, /* traffic within the cluster that came more than once */
};

struct total_entry {
	struct hash_node node;
	uint32_t hash;
	uint8_t queue;
	bool settled, unnamed_pod;
	struct flow flow;
	uint64_t packet_ns, answered_ns;
	uint64_t rate_window;	/* the number of the newer of the two below */
	uint64_t rate_bytes[2]; /* in that window, and in the one before */
	uint64_t counts[TOTALS_PERIODS][TOTAL_COUNTS];
	struct total_entry *prev, *next;
};

/* What a long connection has added so far. A short one is reported only twice, and needs none. */
struct long_connection {
	struct hash_node node;
	uint32_t key[2];
	uint64_t used_ns;
	uint64_t packet_ns;
	uint64_t bytes[2];
	uint32_t health[HEALTH_COUNTS];
};

static size_t period_of(const struct totals *totals)
{
	return totals->now_ns / TOTALS_PERIOD_NS % TOTALS_PERIODS;
}

static uint64_t oldest_ns(const struct totals *totals)
{
	uint64_t period = totals->now_ns / TOTALS_PERIOD_NS + 1;

	return period > TOTALS_PERIODS ? (period - TOTALS_PERIODS) * TOTALS_PERIOD_NS : 0;
}

static struct total_entry *find(const struct totals *totals, const struct flow *flow, uint32_t hash)
{
	for (struct hash_node *node = hash_index_chain(&totals->entries, hash); node;
	     node = node->next) {
		struct total_entry *entry = hash_entry(node, struct total_entry, node);

		if (entry->hash == hash && total_key_equal(&entry->flow, flow))
			return entry;
	}
	return NULL;
}

/* A pod's late packet to a probe that its node has closed looks like a connection to the node. */
static bool answers_probe(const struct totals *totals, const struct flow *flow)
{
	const struct tuple *tuple = &flow->tuple;
	struct flow probe;

	if (flow->proto != IPPROTO_TCP ||
	    flow_name_kind(flow->names[FLOW_DESTINATION]) != NAME_HOST)
		return false;
	probe = (struct flow){
		.names = { flow->names[FLOW_DESTINATION], flow->names[FLOW_SOURCE] },
		.tuple = { tuple->daddr, tuple->saddr, tuple->dport, tuple->sport },
		.proto = IPPROTO_TCP,
		.flags = FLOW_INGRESS,
		.via = VIA_POD,
	};
	return find(totals, &probe, total_key_hash(&probe));
}

/* A new pod's first packet may come before its name. The connection's later records have that. */
static void mark_unnamed_start(const struct totals *totals, const struct flow *flow)
{
	struct total_entry *entry;
	struct flow start;

	if (!(flow->flags & FLOW_INGRESS) || flow_name_kind(flow->names[FLOW_SOURCE]) != NAME_POD)
		return;
	start = *flow;
	start.names[FLOW_SOURCE] = NULL;
	entry = find(totals, &start, total_key_hash(&start));
	if (entry)
		entry->unnamed_pod = true;
}

/* ---- Entries ---- */

static uint32_t entry_hash(const struct hash_node *node)
{
	return hash_entry(node, struct total_entry, node)->hash;
}

static void release_sample(struct totals *totals, struct flow *sample)
{
	for (size_t i = 0; i < FLOW_SLOTS; i++)
		if (sample->names[i] && --sample->names[i]->totals_references == 0)
			totals->size -= sample->names[i]->size;
	flow_release(sample);
}

/* One connection that goes straight to a pod does not hide that the others use a Service. */
static void set_sample(struct totals *totals, struct total_entry *entry, const struct flow *flow)
{
	struct flow old = entry->flow;

	entry->flow = *flow;
	if (!flow->names[FLOW_SERVICE])
		entry->flow.names[FLOW_SERVICE] = old.names[FLOW_SERVICE];
	for (size_t i = 0; i < FLOW_SLOTS; i++) {
		struct flow_name *name = flow_name_ref(entry->flow.names[i]);

		if (name && name->totals_references++ == 0)
			totals->size += name->size;
	}
	release_sample(totals, &old);
}

static void enqueue(struct totals *totals, struct total_entry *entry, enum queue queue)
{
	entry->queue = queue;
	DL_APPEND(totals->queues[queue], entry);
	totals->queue_lengths[queue]++;
}

static void dequeue(struct totals *totals, struct total_entry *entry)
{
	DL_DELETE(totals->queues[entry->queue], entry);
	totals->queue_lengths[entry->queue]--;
}

static void entry_free(struct totals *totals, struct total_entry *entry)
{
	dequeue(totals, entry);
	hash_index_remove(&totals->entries, &entry->node);
	release_sample(totals, &entry->flow);
	totals->size -= sizeof(*entry);
	free(entry);
}

static void make_room(struct totals *totals)
{
	while (totals->size > totals->budget && totals->entries.count) {
		const size_t *lengths = totals->queue_lengths;
		struct total_entry *oldest =
			totals->queues[lengths[QUEUE_REGULAR] > lengths[QUEUE_EXPENDABLE]];

		if (oldest->flow.event != EVENT_DROP)
			totals->evicted_ns = MAX(totals->evicted_ns, oldest->flow.time_ns);
		entry_free(totals, oldest);
	}
}

static struct total_entry *entry_of(struct totals *totals, const struct flow *flow)
{
	uint32_t hash = total_key_hash(flow);
	struct total_entry *entry = find(totals, flow, hash);

	if (entry || answers_probe(totals, flow))
		return entry;
	entry = calloc(1, sizeof(*entry));
	if (!entry) {
		totals->evicted_ns = totals->now_ns;
		return NULL;
	}
	entry->hash = hash;
	totals->entries.hash = entry_hash;
	hash_index_add(&totals->entries, &entry->node);
	enqueue(totals, entry, QUEUE_EXPENDABLE);
	totals->size += sizeof(*entry);
	return entry;
}

static uint64_t sum_of(const struct total_entry *entry, enum total_count count)
{
	uint64_t sum = 0;

	for (size_t period = 0; period < TOTALS_PERIODS; period++)
		sum += entry->counts[period][count];
	return sum;
}

static bool is_regular(const struct total_entry *entry)
{
	const struct flow *flow = &entry->flow;

	return flow->event != EVENT_DROP &&
	       flow_name_kind(flow->names[FLOW_SOURCE]) != NAME_WORLD &&
	       flow_name_kind(flow->names[FLOW_DESTINATION]) != NAME_WORLD &&
	       (entry->queue == QUEUE_REGULAR || flow->event == EVENT_UPDATE ||
		sum_of(entry, TOTAL_CONNECTIONS) > 1);
}

/* What the entry's rate_bytes[age] would be if its windows had kept up with the time. */
static uint64_t rate_bytes(const struct totals *totals, const struct total_entry *entry, size_t age)
{
	uint64_t behind = totals->now_ns / RATE_WINDOW_NS - entry->rate_window;

	return behind <= age ? entry->rate_bytes[age - behind] : 0;
}

static uint64_t seconds_into_window(const struct totals *totals)
{
	return totals->now_ns / NS_PER_S % RATE_WINDOW_S;
}

/* `recent` has the bytes for this window of the rate, and for the one before. */
static void add_to_entry(struct totals *totals, const struct total *more, const uint64_t recent[2])
{
	struct total_entry *entry = entry_of(totals, &more->flow);
	enum queue queue;

	if (!entry)
		return;
	if (more->flow.time_ns >= entry->flow.time_ns)
		set_sample(totals, entry, &more->flow);
	for (size_t i = 0; i < TOTAL_COUNTS; i++)
		entry->counts[period_of(totals)][i] += more->counts[i];
	entry->rate_bytes[1] = rate_bytes(totals, entry, 1) + recent[1];
	entry->rate_bytes[0] = rate_bytes(totals, entry, 0) + recent[0];
	entry->rate_window = totals->now_ns / RATE_WINDOW_NS;
	entry->packet_ns = MAX(entry->packet_ns, more->packet_ns);
	entry->answered_ns = MAX(entry->answered_ns, more->answered_ns);
	entry->settled |= more->settled;
	entry->unnamed_pod |= more->unnamed_pod;

	queue = is_regular(entry) ? QUEUE_REGULAR : QUEUE_EXPENDABLE;
	dequeue(totals, entry);
	enqueue(totals, entry, queue);
	make_room(totals);
}

/* ---- Running sums ---- */

static void connection_free(struct totals *totals, struct long_connection *connection)
{
	hash_remove(&totals->connections, connection);
	totals->size -= sizeof(*connection);
	free(connection);
}

static struct long_connection *connection_new(struct totals *totals, const uint32_t key[2])
{
	struct long_connection *connection;

	if (totals->connections.count * sizeof(*connection) > totals->budget / 4 ||
	    !(connection = calloc(1, sizeof(*connection))))
		return NULL;
	memcpy(connection->key, key, sizeof(connection->key));
	hash_add(&totals->connections, connection, node, key);
	totals->size += sizeof(*connection);
	return connection;
}

/*
 * A connection from before the totals began counts for its share of the time. A short one counts
 * in full, since its end is the first report of its bytes, however late that comes.
 */
static double share_since_begin(const struct totals *totals, const struct flow *flow)
{
	uint64_t last_ns = flow->start_ns + flow->duration_ns;

	if (flow->start_ns >= totals->begin_ns || flow->duration_ns < TOTALS_REPORT_LAG_NS)
		return 1;
	if (last_ns <= totals->begin_ns)
		return 0;
	return (double)(last_ns - totals->begin_ns) / (double)flow->duration_ns;
}

static uint64_t growth(uint64_t now, uint64_t before, double share)
{
	return now > before ? (uint64_t)(share * (double)(now - before) + 0.5) : 0;
}

/*
 * A connection that there is no room to follow adds all its bytes at its end. Its start is not in
 * the key, because that moves when the clock is set or the agent restarts. One that starts well
 * after the last packet only has the ports of a connection whose end was lost.
 */
static void count_growth(struct totals *totals, const struct flow *flow, const char *node,
			 uint64_t counts[TOTAL_COUNTS])
{
	const uint32_t origin[] = { flow->proto, flow->flags & FLOW_INGRESS,
				    hash_bytes(node, strlen(node)) };
	const uint32_t key[] = { hash_bytes(&flow->tuple, sizeof(flow->tuple)),
				 hash_bytes(origin, sizeof(origin)) };
	struct long_connection *known = hash_find(&totals->connections, key, sizeof(key));
	struct long_connection unknown = {}, *before;
	double share;

	if (known && flow->start_ns > known->packet_ns + NS_PER_S)
		connection_free(totals, take(known));
	share = known ? 1 : share_since_begin(totals, flow);
	before = known ? known : &unknown;
	if (!known && flow->event == EVENT_UPDATE && !(before = connection_new(totals, key)))
		return;
	for (size_t i = 0; i < 2; i++) {
		counts[TOTAL_BYTES + i] = growth(flow->bytes[i], before->bytes[i], share);
		before->bytes[i] = MAX(before->bytes[i], flow->bytes[i]);
	}
	for (size_t i = 0; i < HEALTH_COUNTS; i++) {
		counts[TOTAL_HEALTH + i] = growth(flow_health(flow, i), before->health[i],
						  health_accrues(i) ? share : 1);
		before->health[i] = MAX(before->health[i], flow_health(flow, i));
	}
	before->used_ns = totals->now_ns;
	before->packet_ns = MAX(before->packet_ns, flow->start_ns + flow->duration_ns);
	if (known && flow->event == EVENT_END)
		connection_free(totals, known);
}

/* ---- The whole ---- */

static void forget_before(struct totals *totals, uint64_t limit_ns)
{
	struct total_entry *entry, *next;

	for (size_t queue = 0; queue < ARRAY_SIZE(totals->queues); queue++)
		DL_FOREACH_SAFE(totals->queues[queue], entry, next)
			if (entry->flow.time_ns < limit_ns)
				entry_free(totals, entry);
	hash_for_each(struct long_connection, connection, &totals->connections)
		if (connection->used_ns < limit_ns)
			connection_free(totals, connection);
}

void totals_advance(struct totals *totals, uint64_t time_ns)
{
	uint64_t from = totals->now_ns / TOTALS_PERIOD_NS, to = time_ns / TOTALS_PERIOD_NS;
	struct total_entry *entry;

	if (!totals->begin_ns)
		totals->begin_ns = time_ns;
	totals->now_ns = MAX(totals->now_ns, time_ns);
	for (uint64_t period = from + 1; period <= to && period <= from + TOTALS_PERIODS;
	     period++) {
		totals->lost[period % TOTALS_PERIODS] = 0;
		for (size_t queue = 0; queue < ARRAY_SIZE(totals->queues); queue++)
			DL_FOREACH(totals->queues[queue], entry)
				memset(entry->counts[period % TOTALS_PERIODS], 0,
				       sizeof(entry->counts[0]));
	}
	if (to > from)
		forget_before(totals, oldest_ns(totals));
}

void totals_add(struct totals *totals, const struct flow *flow, const char *node)
{
	struct total more = { .flow = *flow, .packet_ns = flow->time_ns };
	const uint64_t *bytes = &more.counts[TOTAL_BYTES];

	totals_advance(totals, flow->time_ns);
	if (flow->event == EVENT_LOST)
		totals->lost[period_of(totals)] += flow->packets[0];
	if (flow->event != EVENT_DROP && (!flow_is_connection(flow) || flow->flags & FLOW_REPLY))
		return;
	more.counts[TOTAL_DROPS] = flow->event == EVENT_DROP;
	more.counts[TOTAL_CONNECTIONS] = flow->event == EVENT_START;
	more.settled = flow->event == EVENT_UPDATE || flow->event == EVENT_END;
	if (more.settled) {
		mark_unnamed_start(totals, flow);
		count_growth(totals, flow, node, more.counts);
		more.packet_ns = flow->start_ns + flow->duration_ns;
		more.answered_ns = flow->packets[1] ? more.packet_ns : 0;
	}
	add_to_entry(totals, &more, (uint64_t[]){ bytes[0] + bytes[1], 0 });
}

void totals_merge_span(struct totals *totals, const struct totals_span *span)
{
	totals_advance(totals, span->to_ns);
	if (!totals->earlier_ns || span->from_ns < totals->earlier_ns)
		totals->earlier_ns = span->from_ns;
	if (span->complete_ns > span->from_ns)
		totals->evicted_ns = MAX(totals->evicted_ns, span->complete_ns);
	totals->lost[period_of(totals)] += span->lost;
}

void totals_merge(struct totals *totals, const struct total *total)
{
	add_to_entry(totals, total,
		     (uint64_t[]){ total->bytes_per_second * seconds_into_window(totals),
				   total->bytes_per_second * RATE_WINDOW_S });
}

static void copy_entry(const struct totals *totals, const struct total_entry *entry,
		       struct total *out)
{
	uint64_t overlap_s = RATE_WINDOW_S - seconds_into_window(totals);

	*out = (struct total){
		.flow = entry->flow,
		.bytes_per_second = (rate_bytes(totals, entry, 0) +
				     rate_bytes(totals, entry, 1) * overlap_s / RATE_WINDOW_S) /
				    RATE_WINDOW_S,
		.packet_ns = entry->packet_ns,
		.answered_ns = entry->answered_ns,
		.settled = entry->settled,
		.unnamed_pod = entry->unnamed_pod,
	};
	for (size_t i = 0; i < FLOW_SLOTS; i++)
		flow_name_ref(out->flow.names[i]);
	for (size_t i = 0; i < TOTAL_COUNTS; i++)
		out->counts[i] = sum_of(entry, i);
}

int totals_list(const struct totals *totals, struct totals_list *out)
{
	struct totals_span *span = &out->span;

	*out = (struct totals_list){ .items = calloc(totals->entries.count + 1,
						     sizeof(struct total)) };
	if (!out->items)
		return -ENOMEM;
	span->from_ns = totals->earlier_ns ? totals->earlier_ns : totals->begin_ns;
	if (oldest_ns(totals) > totals->begin_ns)
		span->from_ns = oldest_ns(totals);
	span->complete_ns = MAX(span->from_ns, totals->evicted_ns);
	span->to_ns = totals->now_ns;
	for (size_t period = 0; period < TOTALS_PERIODS; period++)
		span->lost += totals->lost[period];
	for (const struct hash_node *node = NULL; (node = hash_index_next(&totals->entries, node));)
		copy_entry(totals, hash_entry(node, struct total_entry, node),
			   &out->items[out->count++]);
	return 0;
}

void totals_list_clear(struct totals_list *list)
{
	while (list->count)
		flow_release(&list->items[--list->count].flow);
	free(take(list->items));
}

void totals_destroy(struct totals *totals)
{
	forget_before(totals, UINT64_MAX);
}
