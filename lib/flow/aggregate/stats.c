/* A series is found by numbers alone. Its labels become text only when it is scraped. */
#include "lib/flow/aggregate/stats.h"

#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/addr.h"
#include "lib/base/hash_index.h"
#include "lib/flow/record/dns.h"

#define VALUES_MAX 4
#define VALUE_TEXT_SIZE 16

/* Stands for every value that found no room. */
#define VALUE_OTHER UINT32_MAX

enum label {
	LABEL_NONE,
	LABEL_TYPE,
	LABEL_SUBTYPE,
	LABEL_VERDICT,
	LABEL_PROTOCOL,
	LABEL_REASON,
	LABEL_FLAG,
	LABEL_FAMILY,
	LABEL_PORT,
	LABEL_ICMP_TYPE,
	LABEL_RCODE,
	LABEL_QTYPES,
	LABEL_IPS,
	LABEL_METHOD,
	LABEL_HTTP_VERSION,
	LABEL_STATUS,
	LABEL_REPORTER,
	LABEL_TLS_VERSION,
	LABEL_SENDER,
	LABEL_FAILURE,
};

static const char *const label_names[] = { NULL,	   "type",    "subtype",  "verdict",
					   "protocol",	   "reason",  "flag",	  "family",
					   "port",	   "type",    "rcode",	  "qtypes",
					   "ips_returned", "method",  "protocol", "status",
					   "reporter",	   "version", "sender",	  "reason" };

enum family_id {
	FLOWS,
	DROPS,
	TCP_FLAGS,
	TO_WORLD,
	PORTS,
	ICMP,
	QUERIES,
	RESPONSES,
	HTTP_REQUESTS,
	HTTP_DURATIONS,
	TLS_HANDSHAKES,
	RETRANSMITS,
	ZERO_WINDOWS,
	RESETS,
	FAILED_CONNECTS,
	TCP_HANDSHAKES,
	FAMILIES
};

static const struct {
	const char *name;
	const char *help;
	bool has_context;
	enum label labels[VALUES_MAX];
} families[FAMILIES] = {
	{ "hubble_flows_processed_total",
	  "Flow records.",
	  true,
	  { LABEL_TYPE, LABEL_SUBTYPE, LABEL_VERDICT, LABEL_PROTOCOL } },
	{ "hubble_drop_total",
	  "Dropped packets that were reported as flows.",
	  true,
	  { LABEL_REASON, LABEL_PROTOCOL } },
	{ "hubble_tcp_flags_total",
	  "TCP connections opened (SYN) and ended (FIN, RST).",
	  true,
	  { LABEL_FLAG, LABEL_FAMILY } },
	{ "hubble_flows_to_world_total",
	  "Connections and drops bound for outside the cluster.",
	  true,
	  { LABEL_PROTOCOL, LABEL_VERDICT } },
	{ "hubble_port_distribution_total",
	  "Connections by destination port.",
	  false,
	  { LABEL_PROTOCOL, LABEL_PORT } },
	{ "hubble_icmp_total",
	  "ICMP exchanges begun, and ICMP messages dropped.",
	  false,
	  { LABEL_FAMILY, LABEL_ICMP_TYPE } },
	{ "hubble_dns_queries_total",
	  "DNS queries that this node's pods sent.",
	  true,
	  { LABEL_QTYPES } },
	{ "hubble_dns_responses_total",
	  "DNS responses that this node's pods received.",
	  true,
	  { LABEL_RCODE, LABEL_QTYPES, LABEL_IPS } },
	{ "hubble_http_requests_total",
	  "HTTP requests that were answered, from or to pods that opted in.",
	  true,
	  { LABEL_METHOD, LABEL_HTTP_VERSION, LABEL_STATUS, LABEL_REPORTER } },
	{ "hubble_http_request_duration_seconds",
	  "Time from a request's headers to its response's.",
	  true,
	  { LABEL_METHOD, LABEL_REPORTER } },
	{ "weft_tls_handshakes_total",
	  "TLS handshakes from or to pods that opted in, by the version that the server chose.",
	  true,
	  { LABEL_TLS_VERSION, LABEL_REPORTER } },
	{ "weft_tcp_retransmits_total",
	  "TCP segments that were sent again.",
	  true,
	  { LABEL_SENDER } },
	{ "weft_tcp_zero_windows_total",
	  "Times that a TCP receiver closed its window.",
	  true,
	  { LABEL_SENDER } },
	{ "weft_tcp_resets_total",
	  "Established TCP connections that a reset ended.",
	  true,
	  { LABEL_SENDER } },
	{ "weft_tcp_failed_connects_total",
	  "TCP connections that were refused or never answered.",
	  true,
	  { LABEL_FAILURE } },
	{ "weft_tcp_handshake_duration_seconds",
	  "Time from a TCP connection's first SYN to the end of its handshake.",
	  true,
	  { LABEL_NONE } },
};

/* Values of LABEL_PROTOCOL and LABEL_SUBTYPE beyond IP's and enum conn_via's. */
enum {
	PROTOCOL_DNS = 256, /* and then HTTP and TLS, as with events */
	SUBTYPE_NONE = VIA_UPLINK + 1,
	SUBTYPE_DNS /* likewise */
};

struct series_key {
	uint32_t values[VALUES_MAX];
	uint32_t ends[2]; /* hashes of the context; 0 for none */
};

struct series {
	struct hash_node node;
	struct series_key key;
	uint64_t count;
	uint64_t used_ns;
	struct flow_name *ends[2];
	struct histogram *durations; /* only if is_histogram() */
};

struct stats {
	enum stats_context context;
	struct family_series {
		struct hash_index index;
		size_t with_context;
	} series[FAMILIES];
};

static bool is_histogram(enum family_id id)
{
	return id == HTTP_DURATIONS || id == TCP_HANDSHAKES;
}

/* Every record costs several lookups, so this is cheaper than hash_bytes(). */
static uint32_t key_hash(const struct series_key *key)
{
	return hash_mix((key->values[0] << 16 | key->values[1]) + key->ends[0],
			(key->values[2] << 16 | key->values[3]) ^ key->ends[1]);
}

static struct series *series_of(const struct hash_node *node)
{
	return hash_entry(node, struct series, node);
}

static uint32_t series_hash(const struct hash_node *node)
{
	return key_hash(&series_of(node)->key);
}

struct stats *stats_new(enum stats_context context)
{
	struct stats *stats = calloc(1, sizeof(*stats));

	if (!stats)
		return NULL;
	stats->context = context;
	for (size_t id = 0; id < FAMILIES; id++)
		stats->series[id].index.hash = series_hash;
	return stats;
}

static void series_free(struct hash_node *node)
{
	struct series *series = series_of(node);

	flow_name_unref(series->ends[0]);
	flow_name_unref(series->ends[1]);
	free(series->durations);
	free(series);
}

void stats_free(struct stats *stats)
{
	for (size_t id = 0; stats && id < FAMILIES; id++)
		hash_index_clear(&stats->series[id].index, series_free);
	free(stats);
}

/* Pods without a controller share the empty workload, since their own names have no bound. */
static uint32_t context_of(const struct stats *stats, const struct flow_name *end)
{
	uint32_t hash;

	if (stats->context == STATS_CONTEXT_NONE || flow_name_kind(end) != NAME_POD ||
	    !*end->namespace)
		return 0;
	hash = stats->context == STATS_CONTEXT_WORKLOAD ? end->workload_hash : end->namespace_hash;
	return hash ?: 1;
}

static bool has_context(const struct series_key *key)
{
	return key->ends[0] || key->ends[1];
}

static struct series *find(const struct family_series *all, const struct series_key *key)
{
	struct hash_node *node = hash_index_chain(&all->index, key_hash(key));

	for (; node; node = node->next)
		if (memcmp(&series_of(node)->key, key, sizeof(*key)) == 0)
			return series_of(node);
	return NULL;
}

/* NULL if the series would be one too many. */
static struct series *find_or_add(struct family_series *all, const struct series_key *key,
				  const struct flow *flow)
{
	struct series *series = find(all, key);
	size_t count;

	if (series)
		return series;
	count = has_context(key) ? all->with_context : all->index.count - all->with_context;
	if (count >= STATS_SERIES_MAX && key->values[VALUES_MAX - 1] != VALUE_OTHER)
		return NULL;
	series = malloc(sizeof(*series));
	if (!series)
		return NULL;
	*series = (struct series){ .key = *key };
	for (size_t i = 0; i < 2; i++)
		series->ends[i] = key->ends[i] ? flow_name_ref(flow->names[i]) : NULL;
	all->with_context += has_context(key);
	hash_index_add(&all->index, &series->node);
	return series;
}

static struct series *count(struct stats *stats, const struct flow *flow, enum family_id id,
			    uint32_t amount, struct series_key *key)
{
	struct series *series;

	for (size_t i = 0; i < 2 && families[id].has_context; i++)
		key->ends[i] = context_of(stats, flow->names[i]);
	series = find_or_add(&stats->series[id], key, flow);
	if (!series && has_context(key)) {
		key->ends[0] = key->ends[1] = 0;
		series = find_or_add(&stats->series[id], key, flow);
	}
	if (!series) {
		memset(key->values, 0xff, sizeof(key->values));
		series = find_or_add(&stats->series[id], key, flow);
	}
	if (series) {
		series->count += amount;
		series->used_ns = flow->time_ns;
	}
	return series;
}

#define COUNT_MANY(id, amount, ...) \
	count(stats, flow, id, amount, &(struct series_key){ .values = { __VA_ARGS__ } })
#define COUNT(id, ...) COUNT_MANY(id, 1, __VA_ARGS__)

static void observe(struct series *series, uint64_t duration_ns)
{
	if (series && !series->durations)
		series->durations = calloc(1, sizeof(*series->durations));
	if (series && series->durations)
		histogram_observe(series->durations, (double)duration_ns / NS_PER_S);
}

static void count_dns(struct stats *stats, const struct flow *flow)
{
	const struct flow_name *message = flow->names[FLOW_MESSAGE];
	uint32_t type = dns_type_is_known(flow->dns_type) ? (uint32_t)flow->dns_type : VALUE_OTHER;
	uint32_t addresses = 0;

	/* The server's node sees the same message, and a sum over nodes should count it once. */
	if (flow->flags & FLOW_INGRESS)
		return;
	if (!(flow->flags & FLOW_REPLY)) {
		COUNT(QUERIES, type);
		return;
	}
	for (size_t i = 0; i < message->item_count; i += 2)
		addresses += message->items[i][0] == 'A' && *message->items[i + 1];
	COUNT(RESPONSES, flow->dns_rcode <= ns_r_refused ? (uint32_t)flow->dns_rcode : VALUE_OTHER,
	      type, addresses);
}

/* A server chooses its statuses, so without a share one pod could take every series. */
static bool is_over_share(const struct family_series *all, const struct series_key *key)
{
	size_t held = 0;

	if (all->with_context < STATS_SERIES_MAX / 4 || !has_context(key) || find(all, key))
		return false;
	for (const struct hash_node *node = NULL; (node = hash_index_next(&all->index, node));)
		held += memcmp(series_of(node)->key.ends, key->ends, sizeof(key->ends)) == 0;
	return held >= STATS_SERIES_MAX / 10;
}

void stats_count_http(struct stats *stats, const struct flow *flow,
		      const struct http_exchange *exchange)
{
	uint32_t reporter = !!(flow->flags & FLOW_INGRESS);
	struct series_key key = {
		{ exchange->known_method, exchange->minor_version, exchange->status, reporter },
		{ context_of(stats, flow->names[0]), context_of(stats, flow->names[1]) },
	};

	observe(COUNT(HTTP_DURATIONS, exchange->known_method, reporter), exchange->latency_ns);
	if (is_over_share(&stats->series[HTTP_REQUESTS], &key))
		key.values[0] = key.values[1] = key.values[2] = VALUE_OTHER;
	count(stats, flow, HTTP_REQUESTS, 1, &key);
}

void stats_count_tls(struct stats *stats, const struct flow *flow, uint16_t version)
{
	COUNT(TLS_HANDSHAKES, version, !!(flow->flags & FLOW_INGRESS));
}

/* A healthy connection adds zeroes, because rate() misses what a series holds when it appears. */
void stats_count_health(struct stats *stats, const struct flow *flow)
{
	for (uint32_t server = 0; server < 2; server++) {
		if (!(flow->nearest & (server ? NEAREST_SERVER : NEAREST_CLIENT)))
			continue;
		COUNT_MANY(RETRANSMITS, flow->tcp[server].retransmits, server);
		COUNT_MANY(ZERO_WINDOWS, flow->tcp[server].zero_windows, server);
	}
	if (!(flow->nearest & NEAREST_CLIENT))
		return;
	COUNT_MANY(RESETS, flow->failure == FAILURE_CLIENT_RESET, false);
	COUNT_MANY(RESETS, flow->failure == FAILURE_SERVER_RESET, true);
	COUNT_MANY(FAILED_CONNECTS, flow->failure == FAILURE_REFUSED, FAILURE_REFUSED);
	COUNT_MANY(FAILED_CONNECTS, flow->failure == FAILURE_UNANSWERED, FAILURE_UNANSWERED);
	if (flow->handshake_us)
		observe(COUNT(TCP_HANDSHAKES, 0), flow->handshake_us * 1000ULL);
}

void stats_count(struct stats *stats, const struct flow *flow)
{
	enum family family = addr_family(&flow->tuple.saddr);
	bool dropped = flow->event == EVENT_DROP;

	if (flow_is_l7(flow)) {
		COUNT(FLOWS, EVENT_DNS, SUBTYPE_DNS + flow->event - EVENT_DNS, flow->verdict,
		      PROTOCOL_DNS + flow->event - EVENT_DNS);
		if (flow->event == EVENT_DNS)
			count_dns(stats, flow);
		return;
	}
	COUNT(FLOWS, dropped ? EVENT_DROP : EVENT_START, dropped ? SUBTYPE_NONE : flow->via,
	      flow->verdict, flow->proto);
	if (flow->event == EVENT_END && flow->proto == IPPROTO_TCP &&
	    (flow->reason == END_FIN || flow->reason == END_RESET))
		COUNT(TCP_FLAGS, __builtin_ctz(flow->reason == END_FIN ? TCP_FIN : TCP_RST),
		      family);
	if (!dropped && flow->event != EVENT_START)
		return;

	if (dropped)
		COUNT(DROPS, flow->reason, flow->proto);
	else if (flow_has_ports(flow))
		COUNT(PORTS, flow->proto, ntohs(flow->tuple.dport));
	if (!dropped && flow->proto == IPPROTO_TCP && flow->tcp_flags & TCP_SYN)
		COUNT(TCP_FLAGS, __builtin_ctz(TCP_SYN), family);
	if (flow->proto == IPPROTO_ICMP || flow->proto == IPPROTO_ICMPV6)
		COUNT(ICMP, family, family << 8 | flow->icmp_type);
	if (flow_name_kind(flow->names[FLOW_DESTINATION]) == NAME_WORLD &&
	    !(flow->flags & FLOW_REPLY) && !(dropped && flow->names[FLOW_SERVICE]))
		COUNT(TO_WORLD, flow->proto, flow->verdict);
}

void stats_expire(struct stats *stats, uint64_t now_ns)
{
	for (struct family_series *all = stats->series; all < stats->series + FAMILIES; all++) {
		for (struct hash_node *node = hash_index_next(&all->index, NULL), *next; node;
		     node = next) {
			next = hash_index_next(&all->index, node);
			if (!has_context(&series_of(node)->key) ||
			    series_of(node)->used_ns + STATS_EXPIRY_S * NS_PER_S > now_ns)
				continue;
			hash_index_remove(&all->index, node);
			all->with_context--;
			series_free(node);
		}
	}
}

static const char *icmp_type_text(uint32_t value)
{
	switch (value) {
	case 8:
	case FAMILY_V6 << 8 | 128:
		return "EchoRequest";
	case 0:
	case FAMILY_V6 << 8 | 129:
		return "EchoReply";
	case 3:
	case FAMILY_V6 << 8 | 1:
		return "DestinationUnreachable";
	case 11:
	case FAMILY_V6 << 8 | 3:
		return "TimeExceeded";
	case FAMILY_V6 << 8 | 2:
		return "PacketTooBig";
	default:
		return NULL;
	}
}

static const char *value_text(char text[VALUE_TEXT_SIZE], enum label label, uint32_t value)
{
	static const char *const subtypes[] = {
		"to-stack", "to-endpoint", "to-overlay", "to-network", "",
		"DNS",	    "HTTP",	   "TLS",	 NULL
	};

	if (value == VALUE_OTHER)
		return "other";
	switch (label) {
	case LABEL_TYPE:
		return value == EVENT_DNS ? "L7" : value == EVENT_DROP ? "Drop" : "Trace";
	case LABEL_SUBTYPE:
		return flow_word(subtypes, value);
	case LABEL_VERDICT:
		return flow_word(flow_verdicts, value);
	case LABEL_PROTOCOL:
		if (value >= PROTOCOL_DNS)
			return flow_word(flow_events, EVENT_DNS + value - PROTOCOL_DNS);
		return value == IPPROTO_ICMP ? "ICMPv4" : proto_format(text, value);
	case LABEL_METHOD:
		return http_methods[value] ?: "other";
	case LABEL_HTTP_VERSION:
		return http_version_name(value);
	case LABEL_REPORTER:
	case LABEL_SENDER:
		return value ? "server" : "client";
	case LABEL_TLS_VERSION:
		return value ? tls_version_name(value) : "none";
	case LABEL_FAILURE:
		return flow_word(flow_failures, value);
	case LABEL_REASON:
		return flow_word(flow_drops, value);
	case LABEL_FLAG:
		return flow_word(flow_tcp_flags, value);
	case LABEL_FAMILY:
		return family_name(value);
	case LABEL_RCODE:
		return dns_rcode_phrase(value);
	case LABEL_QTYPES:
		return dns_type_format(text, value);
	case LABEL_ICMP_TYPE:
		if (icmp_type_text(value))
			return icmp_type_text(value);
		value &= 0xff;
		break;
	default:
		break;
	}
	snprintf(text, VALUE_TEXT_SIZE, "%u", value);
	return text;
}

static void write_series(const struct stats *stats, enum family_id id, const struct series *series,
			 struct metrics *metrics)
{
	static const char *const context_names[][2] = {
		{ "source_namespace", "source_workload" },
		{ "destination_namespace", "destination_workload" },
	};
	const enum label *own = families[id].labels;
	const char *labels[2 * (VALUES_MAX + 4) + 1], **next = labels;
	char texts[VALUES_MAX][VALUE_TEXT_SIZE];

	for (size_t i = 0; i < VALUES_MAX && own[i]; i++) {
		*next++ = label_names[own[i]];
		*next++ = value_text(texts[i], own[i], series->key.values[i]);
	}
	for (size_t i = 0; i < 2; i++) {
		if (!series->ends[i])
			continue;
		*next++ = context_names[i][0];
		*next++ = series->ends[i]->namespace;
		if (stats->context == STATS_CONTEXT_WORKLOAD) {
			*next++ = context_names[i][1];
			*next++ = series->ends[i]->workload;
		}
	}
	*next = NULL;
	if (!is_histogram(id))
		metrics_sample(metrics, labels, (double)series->count);
	else if (series->durations)
		metrics_histogram(metrics, labels, series->durations);
}

void stats_write(const struct stats *stats, struct metrics *metrics)
{
	for (size_t id = 0; id < FAMILIES; id++) {
		const struct hash_index *index = &stats->series[id].index;

		metrics_family(metrics, families[id].name,
			       is_histogram(id) ? METRIC_HISTOGRAM : METRIC_COUNTER,
			       families[id].help);
		for (const struct hash_node *node = NULL; (node = hash_index_next(index, node));)
			write_series(stats, id, series_of(node), metrics);
	}
}
