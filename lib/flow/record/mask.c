#include "lib/flow/record/mask.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/text.h"

/* The names of a flow's fields at any depth. Lists and TCP flags can only be kept whole. */
/* clang-format off */
static const char *const words[] = {
	"ICMPv4", "ICMPv6", "IP", "SCTP", "Summary", "TCP", "Type", "UDP", "bytes", "cnames", "code",
	"connection", "destination", "destination_names", "destination_port", "destination_service",
	"dns", "drop_reason", "drop_reason_desc", "duration_us", "egress_allowed_by",
	"egress_denied_by", "encrypted", "end", "event", "event_type", "flags", "handshake_rtt_us",
	"failure", "identity", "nearest_to", "reply_retransmits", "reply_zero_windows",
	"retransmits", "zero_windows",
	"ingress_allowed_by", "ingress_denied_by", "ipVersion", "ip_protocol", "ips", "is_reply",
	"l4", "l7", "labels", "name", "namespace", "node_name", "original_destination",
	"original_destination_port", "packets", "pod_name", "qtypes", "query", "rcode",
	"reply_bytes", "reply_packets", "rrtypes", "source", "source_names", "source_port",
	"source_service", "source_xlated", "start_time", "sub_type", "time",
	"trace_observation_point", "traffic_direction", "translation", "ttl", "type", "uuid",
	"verdict", "workloads",
	"http", "latency_ns", "method", "protocol", "server_name", "tls", "url", "version",
};
/* clang-format on */

static int check_word(const char *word, struct parse_error *error)
{
	struct nearest nearest = { .word = word };

	for (size_t i = 0; i < ARRAY_SIZE(words); i++) {
		if (strcmp(words[i], word) == 0)
			return 0;
		nearest_offer(&nearest, words[i]);
	}
	if (nearest.best)
		return parse_fail(error, -EINVAL, 0, "no field is called \"%s\"; did you mean %s?",
				  word, nearest.best);
	return parse_fail(error, -EINVAL, 0, "no field is called \"%s\"", word);
}

int mask_check(const char *fields, struct parse_error *error)
{
	char word[64];
	int result;

	do {
		size_t size = strcspn(fields, ".,");

		snprintf(word, sizeof(word), "%.*s", (int)size, fields);
		result = check_word(word, error);
		fields += size;
	} while (!result && *fields++);
	return result;
}

/* Copies the field at the path, if there is one. Returns false without memory. */
static bool copy_field(cJSON *to, const cJSON *from, char *path)
{
	if (!json_get(from, path))
		return true;
	for (;;) {
		const char *key = strsep(&path, ".");
		cJSON *existing = cJSON_GetObjectItemCaseSensitive(to, key);

		from = cJSON_GetObjectItemCaseSensitive(from, key);
		if (!path) {
			cJSON_DeleteItemFromObjectCaseSensitive(to, key);
			return cJSON_AddItemToObject(to, key, cJSON_Duplicate(from, true));
		}
		to = existing ? existing : cJSON_AddObjectToObject(to, key);
	}
}

cJSON *mask_apply(const char *fields, const cJSON *line)
{
	AUTO(cJSON_Delete) cJSON *masked = cJSON_CreateObject();
	AUTO(free) char *paths = strdup(fields);
	const cJSON *from = json_get(line, "flow") ?: line;
	cJSON *to = cJSON_AddObjectToObject(masked, "flow");

	if (!paths || !to)
		return NULL;
	for (char *rest = paths; rest;)
		if (!copy_field(to, from, strsep(&rest, ",")))
			return NULL;
	return take(masked);
}
