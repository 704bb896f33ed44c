/* The names of a record's values, and its times as text. */
#include "lib/flow/record/flow.h"

#include <errno.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/timestamp.h"

const char *const flow_events[] = { "START", "UPDATE", "END", "DROP", "DNS", "HTTP", "TLS", NULL };
const char *const flow_verdicts[] = { "FORWARDED", "DROPPED", "AUDIT", NULL };
const char *const flow_ends[] = { "IDLE", "FIN", "RESET", "UNANSWERED", "REPLACED", NULL };
const char *const flow_failures[] = { "",  "REFUSED", "UNANSWERED", "CLIENT_RESET", "SERVER_RESET",
				      NULL };
const char *const flow_nearest_ends[] = { "", "CLIENT", "SERVER", "BOTH", NULL };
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
	uint32_t fraction_ns;
	int64_t seconds;

	if (timestamp_parse(text, &seconds, &fraction_ns))
		return -EINVAL;
	if (seconds < 0 || seconds >= INT64_MAX / (int64_t)NS_PER_S)
		return -EINVAL;
	*out_ns = seconds * NS_PER_S + fraction_ns;
	return 0;
}
