#include "agent/flow/http_observer.h"

#include <netinet/in.h>
#include <sys/param.h>
#include <utlist.h>

#include "agent/datapath/datapath.h"
#include "agent/flow/describe.h"
#include "lib/flow/aggregate/stats.h"
#include "lib/flow/payload/reader.h"

#define MEMORY_MAX (8 << 20)
#define BATCH_BYTES (32 << 10)

/* Reading takes at most a quarter of a core. The ring then fills, and the busiest pods lose bytes.
 */
#define PERIOD_NS (100 * NS_PER_MS)
#define PERIOD_BUDGET_NS (PERIOD_NS / 4)

/* Labels change, and a new pod of another node may connect before this node has heard of it. */
#define NAMES_LIFETIME_NS (5 * NS_PER_S)

/* One connection of an observed pod. */
struct observed_stream {
	struct hash_node node;
	uint64_t id;
	struct observed_stream *prev, *next;
	struct observer *observer;
	struct observed_pod *pod;
	struct tap_key key;
	bool pod_is_server;
	size_t memory;
	struct payload_reader reader;
	struct flow flow; /* from the client to the server, as of its start_ns; 0 for not yet */
};

/* The tap sees addresses as the pod does. The pod's entry in the connection table has the rest. */
static void describe_stream(struct observed_stream *stream)
{
	struct collector *collector = stream->observer->collector;
	struct conn_key key = { stream->key.tuple, IPPROTO_TCP, stream->key.ifindex & SCOPE_MASK };
	struct flow_event event = { .type = EVENT_START, .key = key };
	struct conn_value conn;

	if (table_get(collector->agent->datapath, TABLE_CONNS, &key, &conn)) {
		if (stream->flow.start_ns)
			return;
		conn = (struct conn_value){ .out = key.tuple };
	}
	event.time_ns = event.start_ns = stream->observer->now_ns;
	event.flags = conn.flags & CONN_SERVICE;
	event.encrypted = conn.encrypted;
	event.via = conn.via;
	event.out = conn.out;
	if (stream->pod_is_server) {
		tuple_reverse(&event.key.tuple, &conn.out);
		tuple_reverse(&event.out, &key.tuple);
		event.key.scope = SCOPE_HOST;
		event.via = VIA_POD;
	}
	flow_release(&stream->flow);
	describe_event(collector->naming, &event, sizeof(event), &stream->flow);
}

static const struct flow *flow_of(struct observed_stream *stream)
{
	uint64_t now_ns = stream->observer->now_ns;

	if (!stream->flow.start_ns || now_ns > stream->flow.start_ns + NAMES_LIFETIME_NS) {
		describe_stream(stream);
		stream->flow.start_ns = now_ns;
	}
	stream->flow.time_ns = now_ns + stream->observer->collector->offset_ns;
	return &stream->flow;
}

/* The pods that are busy share the rate equally. Server errors get half as much again. */
static bool may_record(struct observed_stream *stream, bool is_error)
{
	struct observer *observer = stream->observer;
	struct observed_pod *pod = stream->pod;
	uint64_t second = observer->now_ns / NS_PER_S;
	uint32_t *busy = observer->busy_pods, share;

	if (observer->second != second) {
		busy[1] = observer->second + 1 == second ? busy[0] : 0;
		busy[0] = 0;
		observer->second = second;
	}
	if (pod->second != second) {
		pod->second = second;
		pod->recorded = 0;
		busy[0]++;
	}
	share = howmany(observer->record_rate, MAX(busy[0], busy[1]) ?: 1);
	if (pod->recorded >= share + (is_error ? howmany(share, 2) : 0))
		return false;
	pod->recorded++;
	return true;
}

/* Takes over the message. `response` is NULL unless the record is of one. */
static void record(struct observed_stream *stream, struct flow_name *message,
		   const struct http_exchange *response)
{
	const struct flow *request = flow_of(stream);
	struct flow flow = *request;

	if (!message)
		return;
	flow.event = message->kind == NAME_HTTP ? EVENT_HTTP : EVENT_TLS;
	flow.time_ns = stream->observer->now_ns;
	if (response) {
		flow.flags |= FLOW_REPLY;
		flow.http_status = response->status;
		flow.duration_ns = response->latency_ns;
		flow.names[FLOW_SOURCE] = request->names[FLOW_DESTINATION];
		flow.names[FLOW_DESTINATION] = request->names[FLOW_SOURCE];
		tuple_reverse(&flow.tuple, &request->tuple);
		tuple_reverse(&flow.other, &request->other);
	}
	for (size_t i = 0; i < FLOW_SLOTS; i++)
		flow_name_ref(flow.names[i]);
	flow.names[FLOW_MESSAGE] = message;
	collector_add(stream->observer->collector, &flow);
}

static struct flow_name *message_of(const struct http_exchange *exchange)
{
	return flow_name_of_http(http_version_name(exchange->minor_version), exchange->method,
				 exchange->url);
}

static void on_request(void *context, struct http_exchange *exchange)
{
	struct observed_stream *stream = context;

	exchange->recorded = may_record(stream, false);
	if (exchange->recorded)
		record(stream, message_of(exchange), NULL);
	else
		stream->observer->skipped_records++;
}

static void on_response(void *context, struct http_exchange *exchange)
{
	struct observed_stream *stream = context;

	stats_count_http(stream->observer->collector->stats, flow_of(stream), exchange);
	if (exchange->recorded || (exchange->status >= 500 && may_record(stream, true)))
		record(stream, message_of(exchange), exchange);
	else
		stream->observer->skipped_records++;
}

static void on_handshake(void *context, const char *server_name, uint16_t version)
{
	struct observed_stream *stream = context;

	stats_count_tls(stream->observer->collector->stats, flow_of(stream), version);
	if (may_record(stream, !version))
		record(stream, flow_name_of_tls(tls_version_name(version), server_name), NULL);
	else
		stream->observer->skipped_records++;
}

static void on_unread(void *context, enum unread why)
{
	((struct observed_stream *)context)->observer->unread[why]++;
}

/* NULL for traffic that is not an observed pod's own, such as what a gateway pod forwards. */
static struct observed_stream *stream_new(struct observer *observer, const struct tap_event *event)
{
	static const struct payload_listener listener = { on_request, on_response, on_handshake,
							  on_unread };
	struct observed_pod *pod = observer_pod(observer, event->key.ifindex);
	const struct ip_addr *own = &event->key.tuple.saddr;
	struct observed_stream *stream = NULL;

	if (pod && addr_equal(own, &pod->addrs.addr[addr_family(own)]))
		stream = malloc(sizeof(*stream));
	if (!stream) {
		tap_ignore(observer->tap, &event->key, event->id);
		return NULL;
	}
	*stream =
		(struct observed_stream){ .id = event->id,
					  .observer = observer,
					  .pod = pod,
					  .key = event->key,
					  .pod_is_server = event->pod_side == TAP_SERVER,
					  .reader = { .listener = &listener, .context = stream } };
	hash_add(&observer->streams, stream, node, id);
	DL_APPEND(pod->streams, stream);
	return stream;
}

static void set_memory(struct observed_stream *stream, size_t memory)
{
	stream->pod->memory += memory - stream->memory;
	stream->observer->memory += memory - stream->memory;
	stream->memory = memory;
}

static void stream_free(struct observed_stream *stream, enum unread why)
{
	payload_stop(&stream->reader, why);
	set_memory(stream, 0);
	hash_remove(&stream->observer->streams, stream);
	DL_DELETE(stream->pod->streams, stream);
	flow_release(&stream->flow);
	free(stream);
}

/* The pod that uses the most memory loses its quietest connection. */
static void evict(struct observer *observer)
{
	struct observed_pod *largest = hash_next(&observer->pods, NULL);

	hash_for_each(struct observed_pod, pod, &observer->pods)
		largest = pod->memory > largest->memory ? pod : largest;
	tap_ignore(observer->tap, &largest->streams->key, largest->streams->id);
	stream_free(largest->streams, UNREAD_LIMIT);
}

static void read_piece(struct observed_stream *stream, const struct tap_event *event, size_t size)
{
	const struct payload_piece piece = { .from_server = event->side == TAP_SERVER,
					     .offset = event->offset,
					     .acked = event->acked,
					     .time_ns = event->time_ns,
					     .data = (const uint8_t *)(event + 1),
					     .size = size };

	payload_read(&stream->reader, &piece);
	set_memory(stream, sizeof(*stream) + payload_memory(&stream->reader));
	DL_DELETE(stream->pod->streams, stream);
	if (stream->reader.protocol != PAYLOAD_DONE) {
		DL_APPEND(stream->pod->streams, stream);
		return;
	}

	/* It stays only to absorb the events that are still in the ring, so it is evicted first. */
	DL_PREPEND(stream->pod->streams, stream);
	tap_ignore(stream->observer->tap, &stream->key, stream->id);
	flow_release(&stream->flow);
}

static void on_event(const struct tap_event *event, size_t size, void *context)
{
	struct observer *observer = context;
	struct observed_stream *stream =
		hash_find(&observer->streams, &event->id, sizeof(event->id));

	observer->now_ns = MAX(observer->now_ns, event->time_ns);
	if (!stream && size)
		stream = stream_new(observer, event);
	if (!stream)
		return;
	if (!size) {
		payload_close(&stream->reader, event->offset, event->acked);
		stream_free(stream, UNREAD_NONE);
	} else if (stream->reader.protocol != PAYLOAD_DONE) {
		read_piece(stream, event, size);
	}
	while (observer->memory > MEMORY_MAX)
		evict(observer);
}

static void pod_free(void *entry)
{
	struct observed_pod *pod = entry;

	while (pod->streams)
		stream_free(pod->streams, UNREAD_NONE);
	free(pod);
}

static void forget_leaving(struct observer *observer)
{
	hash_for_each(struct observed_pod, pod, &observer->pods) {
		if (!pod->leaving)
			continue;
		hash_remove(&observer->pods, pod);
		pod_free(pod);
	}
	observer->has_leaving = false;
}

bool observer_read(void *context)
{
	struct observer *observer = context;
	uint64_t period = clock_ns(CLOCK_MONOTONIC) / PERIOD_NS, began_ns;
	bool more;

	if (observer->period != period)
		observer->spent_ns = 0;
	observer->period = period;
	if (observer->spent_ns > PERIOD_BUDGET_NS)
		return false;
	began_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
	more = tap_read(observer->tap, BATCH_BYTES);
	if (!more && observer->has_leaving)
		forget_leaving(observer);
	observer->spent_ns += clock_ns(CLOCK_THREAD_CPUTIME_ID) - began_ns;
	return more;
}

struct observed_pod *observer_pod(const struct observer *observer, uint32_t ifindex)
{
	return hash_find(&observer->pods, &ifindex, sizeof(ifindex));
}

struct observed_pod *observer_add(struct observer *observer, const struct endpoint *endpoint)
{
	struct observed_pod *pod = observer_pod(observer, endpoint->value.ifindex);

	if (!pod && (pod = calloc(1, sizeof(*pod)))) {
		pod->ifindex = endpoint->value.ifindex;
		hash_add(&observer->pods, pod, node, ifindex);
	}
	if (pod) {
		pod->addrs = endpoint->addrs;
		pod->leaving = false;
	}
	return pod;
}

void observer_remove(struct observer *observer, uint32_t ifindex)
{
	struct observed_pod *pod = observer_pod(observer, ifindex);

	if (!pod)
		return;
	pod->attached = false;
	pod->leaving = observer->has_leaving = true;
}

uint64_t observer_unread(const struct observer *observer, enum unread why)
{
	if (why == UNREAD_MIDSTREAM && observer->tap)
		return tap_counters(observer->tap)->midstream;
	return observer->unread[why];
}

int observer_init(struct observer *observer, struct collector *collector, uint32_t record_rate)
{
	observer->collector = collector;
	observer->record_rate = record_rate;
	return tap_open(&observer->tap, on_event, observer);
}

void observer_destroy(struct observer *observer)
{
	hash_clear(&observer->pods, pod_free);
	tap_close(observer->tap);
}
