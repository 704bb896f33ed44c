/* Shared names, and the words and times that describe a record. */
#include "lib/flow/record/flow.h"

#include <ctype.h>
#include <errno.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

#include "lib/flow/record/dns.h"
#include "lib/base/addr.h"
#include "lib/base/text.h"

#define NAME_TEXT_MAX 1024

const char *const flow_events[] = { "START", "UPDATE", "END", "DROP", "DNS", NULL };
const char *const flow_verdicts[] = { "FORWARDED", "DROPPED", "AUDIT", NULL };
const char *const flow_ends[] = { "IDLE", "FIN", "RESET", "UNANSWERED", "REPLACED", NULL };
const char *const flow_points[] = { "TO_STACK", "TO_ENDPOINT", "TO_OVERLAY", "TO_NETWORK", NULL };
const char *const flow_tcp_flags[] = {
	"FIN", "SYN", "RST", "PSH", "ACK", "URG", "ECE", "CWR", NULL
};

#define X(name, number, meaning) #name,
const char *const flow_drops[] = { "DROP_REASON_UNKNOWN", DROP_REASONS(X) NULL };
#undef X

int flow_word_index(const char *const *words, const char *word)
{
	for (int i = 0; words[i]; i++)
		if (strcasecmp(words[i], word) == 0)
			return i;
	return -1;
}

const char *flow_word(const char *const *words, unsigned int index)
{
	for (unsigned int i = 0; words[i]; i++)
		if (i == index)
			return words[i];
	return "UNKNOWN";
}

static bool is_plain(const char *text)
{
	for (; *text; text++)
		if (*text < ' ' || *text > '~')
			return false;
	return true;
}

/* Returns the size of the inert copy, and makes it unless `to` is NULL. */
static size_t copy_text(char *to, const char *text)
{
	char inert[NAME_TEXT_MAX];
	size_t size;

	if (!text)
		text = "";
	size = strlen(text) + 1;
	if (size > sizeof(inert) || !is_plain(text)) {
		text = text_escape(inert, sizeof(inert), text);
		size = strlen(text) + 1;
	}
	if (to)
		memcpy(to, text, size);
	return size;
}

static const char *append_text(char **cursor, const char *text)
{
	char *copy = *cursor;

	*cursor += copy_text(copy, text);
	return copy;
}

static uint32_t hash_text(uint32_t hash, const char *text)
{
	for (; *text; text++)
		hash = (hash ^ (uint8_t)*text) * 16777619;
	return hash_mix(hash, 0);
}

struct flow_name *flow_name_new(const struct name_spec *spec)
{
	size_t size = sizeof(struct flow_name) + spec->item_count * sizeof(char *) +
		      copy_text(NULL, spec->namespace) + copy_text(NULL, spec->name) +
		      copy_text(NULL, spec->workload_kind) + copy_text(NULL, spec->workload);
	struct flow_name *name;
	char *cursor;

	for (size_t i = 0; i < spec->item_count; i++)
		size += copy_text(NULL, spec->items[i]);
	name = malloc(size);
	if (!name)
		return NULL;

	*name = (struct flow_name){
		.references = 1, .size = size, .kind = spec->kind, .item_count = spec->item_count
	};
	cursor = (char *)&name->items[spec->item_count];
	name->namespace = append_text(&cursor, spec->namespace);
	name->name = append_text(&cursor, spec->name);
	name->workload_kind = append_text(&cursor, spec->workload_kind);
	name->workload = append_text(&cursor, spec->workload);
	for (size_t i = 0; i < spec->item_count; i++)
		name->items[i] = append_text(&cursor, spec->items[i]);

	name->namespace_hash = hash_text(2166136261, name->namespace);
	name->hash = hash_text(name->namespace_hash + spec->kind, name->name);
	name->workload_hash = hash_text(name->namespace_hash, name->workload);
	return name;
}

const char *flow_name_label(const struct flow_name *name, const char *key)
{
	for (size_t i = 0; name && i + 1 < name->item_count; i += 2)
		if (strcmp(name->items[i], key) == 0)
			return name->items[i + 1];
	return NULL;
}

void flow_release(struct flow *flow)
{
	for (size_t i = 0; i < FLOW_SLOTS; i++)
		flow_name_unref(take(flow->names[i]));
}

bool flow_has_ports(const struct flow *flow)
{
	return flow->proto == IPPROTO_TCP || flow->proto == IPPROTO_UDP ||
	       flow->proto == IPPROTO_SCTP;
}

static void append(char *out, const char *separator, const char *text)
{
	size_t used = strlen(out);

	snprintf(out + used, FLOW_SUMMARY_SIZE - used, "%s%s", separator, text);
}

static void summarize_dns(char *out, const struct flow *flow)
{
	const struct flow_name *message = flow->names[FLOW_MESSAGE];
	bool reply = flow->flags & FLOW_REPLY;

	snprintf(out, FLOW_SUMMARY_SIZE, "DNS %s %s %s", reply ? "Answer" : "Query", message->name,
		 dns_type_text(flow->dns_type));
	if (!reply)
		return;
	if (flow->dns_rcode || !message->item_count)
		append(out, " ", flow->dns_rcode ? dns_rcode_name(flow->dns_rcode) : "NODATA");
	for (size_t i = 1; i < message->item_count; i += 2)
		append(out, " ", *message->items[i] ? message->items[i] : message->items[i - 1]);
}

char *flow_summary(char out[FLOW_SUMMARY_SIZE], const struct flow *flow)
{
	const char *separator = " Flags: ";

	if (flow->names[FLOW_MESSAGE]) {
		summarize_dns(out, flow);
		return out;
	}
	if (flow->proto == IPPROTO_ICMP || flow->proto == IPPROTO_ICMPV6) {
		snprintf(out, FLOW_SUMMARY_SIZE, "%s type %u code %u", proto_text(flow->proto),
			 flow->icmp_type, flow->icmp_code);
		return out;
	}
	snprintf(out, FLOW_SUMMARY_SIZE, "%s", proto_text(flow->proto));
	for (size_t bit = 0; flow->proto == IPPROTO_TCP && flow_tcp_flags[bit]; bit++) {
		if (flow->tcp_flags & 1 << bit) {
			append(out, separator, flow_tcp_flags[bit]);
			separator = ", ";
		}
	}
	return out;
}

char *flow_time_format(char out[FLOW_TIME_SIZE], uint64_t time_ns)
{
	time_t seconds = time_ns / NS_PER_S;
	struct tm fields;
	size_t used = strftime(out, FLOW_TIME_SIZE, "%FT%T", gmtime_r(&seconds, &fields));

	snprintf(out + used, FLOW_TIME_SIZE - used, ".%09uZ", (unsigned int)(time_ns % NS_PER_S));
	return out;
}

int flow_time_parse(const char *text, uint64_t *out_ns)
{
	struct tm fields = {};
	uint64_t fraction_ns = 0;
	int64_t seconds;
	long offset_s;

	text = strptime(text, "%Y-%m-%d", &fields);
	if (text && *text) {
		text = strptime(text, "T%H:%M:%S", &fields);
		if (text && *text == '.') {
			uint64_t scale = NS_PER_S;

			for (text++; isdigit((unsigned char)*text); text++)
				fraction_ns += (scale /= 10) * (*text - '0');
		}
		if (text)
			text = strptime(text, "%z", &fields);
	}
	if (!text || *text)
		return -EINVAL;
	offset_s = fields.tm_gmtoff;
	seconds = timegm(&fields) - offset_s;
	if (seconds < 0 || seconds >= INT64_MAX / (int64_t)NS_PER_S)
		return -EINVAL;
	*out_ns = seconds * NS_PER_S + fraction_ns;
	return 0;
}
