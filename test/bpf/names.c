#include "test/bpf/names.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

#include "lib/policy/names/automaton.h"

#define ALLOW DECISION(VERDICT_ALLOW, 7)
#define GRACE_TICKS 100
#define DESTINATIONS VARIANT_FIRST_RULE
#define QUERIES (VARIANT_FIRST_RULE + 1)

static char allowed[1 << 18];
static uint32_t automaton_id;

static void append(struct message *message, const void *data, size_t size)
{
	assert_true(message->size + size <= sizeof(message->bytes));
	memcpy(message->bytes + message->size, data, size);
	message->size += size;
}

static void append16(struct message *message, uint16_t value)
{
	append(message, &(__be16){ htons(value) }, 2);
}

static void append_name(struct message *message, const char *name)
{
	for (uint8_t size; *name; name += size + (name[size] == '.')) {
		size = strcspn(name, ".");
		append(message, &size, 1);
		append(message, name, size);
	}
	append(message, "", 1);
}

struct message query_for(const char *name)
{
	struct message message = { 12, { DNS_ID >> 8, DNS_ID & 0xff, 1, 0, 0, 1 } };

	append_name(&message, name);
	append16(&message, frame_family == FAMILY_V4 ? 1 : 28);
	append16(&message, 1);
	return message;
}

struct message answer_for(const char *name)
{
	struct message message = query_for(name);

	message.bytes[2] |= 0x80;
	message.bytes[3] = 0x80;
	return message;
}

void message_add(struct message *message, uint16_t type, uint32_t ttl, const void *data,
		 size_t size)
{
	const uint16_t fields[] = { 0xc00c, type, 1, ttl >> 16, ttl, size };

	for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
		append16(message, fields[i]);
	append(message, data, size);
	message->bytes[7]++;
}

void message_add_address(struct message *message, const struct ip_addr *addr, uint32_t ttl)
{
	message_add(message, addr_is_v4(addr) ? 1 : 28, ttl, addr_bytes(addr), addr_size(addr));
}

void message_add_alias(struct message *message, const char *target, uint32_t ttl)
{
	struct message name = {};

	append_name(&name, target);
	message_add(message, 5, ttl, name.bytes, name.size);
}

void stream_add(struct message *stream, const struct message *message)
{
	append16(stream, message->size);
	append(stream, message->bytes, message->size);
}

enum drop send_bytes(enum entrance from, const void *bytes, size_t size, struct frame *out,
		     const char *format, ...)
{
	struct counters before = rig_counters(), after;
	char description[256];
	struct frame frame;
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(description, sizeof(description), format, arguments);
	va_end(arguments);
	frame_build_with(out ?: &frame, description, bytes, size);
	step_send_frame(from, out ?: &frame, 0);
	after = rig_counters();
	for (enum drop why = 1; why < DROP_COUNT; why++)
		if (after.drop_packets[why] != before.drop_packets[why])
			return why;
	return DROP_NONE;
}

static void put_rule(uint32_t variant, uint8_t proto, uint16_t port, uint32_t value)
{
	struct rule_key key = { proto ? RULE_BITS_PORT : RULE_BITS_CLASS, NAMES_SET,
				.variant = variant, .proto = proto,
				.port = { port >> 8, port & 0xff } };

	assert_int_equal(table_put(rig, TABLE_RULES, &key, &value), 0);
}

static void add_patterns(struct rule_patterns *out, char *words, uint32_t rule)
{
	for (char *word; (word = strsep(&words, " ")) && *word;) {
		struct kube_name_pattern pattern = { word + (*word == '!'), KUBE_NAMES_CILIUM };

		assert_non_null(array_push(out->items, out->count,
					   { name_glob_of(&pattern),
					     rule | (*word == '!' ? MATCH_CLUSTER_WIDE : 0) }));
	}
}

static void write_automaton(const char *query_patterns)
{
	AUTO(free) char *destinations = strdup(allowed);
	AUTO(free) char *queries = strdup(query_patterns);
	struct rule_patterns patterns = {};
	struct automaton_builder *builder;
	struct automaton_cells cells;
	int result;

	add_patterns(&patterns, destinations, DESTINATIONS);
	add_patterns(&patterns, queries, QUERIES | MATCH_QUERY);
	builder = automaton_builder_new(&patterns, 1);
	while ((result = automaton_builder_step(builder, &cells)))
		assert_int_equal(result, 1);
	automaton_id++;
	for (size_t i = 0; i < cells.count / CHUNK_CELLS; i++)
		assert_int_equal(table_put(rig, TABLE_PATTERNS,
					   &(struct chunk_key){ automaton_id, i },
					   cells.items + i * CHUNK_CELLS),
				 0);
	put_rule(VARIANT_AUTOMATON, 0, 0, automaton_id);
	automaton_builder_free(builder);
	free(patterns.items);
	free(cells.items);
}

void names_allow(const char *patterns)
{
	struct name_settings *settings = datapath_name_settings(rig);
	struct ip_addr resolver = host_named("svc");

	*settings = (struct name_settings){ settings->salt, GRACE_TICKS, .learn_always = true,
					    .domain_size = strlen(".cluster.local"),
					    .domain = ".cluster.local" };
	assert_int_equal(
		table_put(rig, TABLE_RESOLVERS, &resolver, &(uint32_t){ RESOLVER_SERVICE }), 0);
	rig_service("svc", 53, IPPROTO_UDP, "c:53", (struct frontend_value){});
	rig_service("svc", 53, IPPROTO_TCP, "c:53", (struct frontend_value){});
	put_rule(VARIANT_WHOLE, IPPROTO_UDP, 53, ALLOW);
	put_rule(VARIANT_WHOLE, IPPROTO_TCP, 53, ALLOW);
	put_rule(DESTINATIONS, IPPROTO_TCP, 443, ALLOW);
	snprintf(allowed, sizeof(allowed), "%s", patterns);
	write_automaton("");
	rig_endpoint("a", LINK_A, RULE_SET_NONE, NAMES_SET, *patterns ? ENDPOINT_NAME_RULES : 0);
}

void names_filter(const char *patterns)
{
	const uint32_t variants[] = { VARIANT_WHOLE, VARIANT_RESOLVERS, QUERIES };

	for (size_t i = 0; i < ARRAY_SIZE(variants); i++) {
		put_rule(variants[i], IPPROTO_UDP, 53, ALLOW);
		put_rule(variants[i], IPPROTO_TCP, 53, ALLOW);
		put_rule(variants[i], IPPROTO_UDP, 5353, ALLOW);
	}
	write_automaton(patterns);
	rig_endpoint("a", LINK_A, RULE_SET_NONE, NAMES_SET,
		     ENDPOINT_NAME_RULES | ENDPOINT_DNS_RULES | ENDPOINT_DNS_FILTER);
}

void look_up_with(const char *name, const struct message *answer)
{
	struct message query = query_for(name);

	assert_int_equal(send_bytes(FROM_A, query.bytes, query.size, NULL, "udp a:5000 > svc:53"),
			 DROP_NONE);
	assert_int_equal(
		send_bytes(FROM_N2, answer->bytes, answer->size, NULL, "udp c:53 > a:5000"),
		DROP_NONE);
}

void look_up(const char *name, const char *host)
{
	struct message answer = answer_for(name);
	struct ip_addr addr = host_named(host);

	message_add_address(&answer, &addr, 30);
	look_up_with(name, &answer);
}

bool reaches(const char *host)
{
	static uint16_t port;
	char description[64];
	struct ip_addr addr = host_named(host);
	struct counters before = rig_counters();
	struct frame frame;

	snprintf(description, sizeof(description), "tcp a:%d > x:443 S", 20000 + port++ % 9000);
	frame_build(&frame, description, 64);
	memcpy(frame.bytes + frame.l4_off - addr_size(&addr), addr_bytes(&addr), addr_size(&addr));
	step_send_frame(FROM_A, &frame, 0);
	return rig_counters().drop_packets[DROP_POLICY_DENIED] ==
	       before.drop_packets[DROP_POLICY_DENIED];
}

uint64_t names_counted(enum name_count what)
{
	struct name_counts counts;

	assert_int_equal(datapath_name_counts(rig, &counts), 0);
	return counts.count[what];
}

static int age_bucket(const void *key, const void *value, void *ticks)
{
	struct grant_bucket bucket = *(const struct grant_bucket *)value;

	for (size_t way = 0; way < GRANT_WAYS; way++)
		bucket.way[way].expires_tick -= *(uint32_t *)ticks;
	return table_put(rig, TABLE_GRANTS, key, &bucket);
}

void names_age(uint32_t ticks)
{
	assert_int_equal(table_each(rig, TABLE_GRANTS, age_bucket, &ticks), 0);
}
