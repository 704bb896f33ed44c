/* The table is sent a batch at a time, as fast as the client reads. */
#include "agent/datapath/conntrack/listing.h"

#include <arpa/inet.h>

#include "agent/core/api.h"
#include "agent/datapath/datapath.h"
#include "lib/base/addr.h"
#include "lib/base/json.h"

struct listing {
	struct datapath *datapath;
	struct api_request *request;
	struct table_cursor cursor;
	bool wrote; /* since the client last asked for more */
};

static const char *const phase_names[] = {
	[PHASE_OPENING] = "unanswered", [PHASE_ANSWERED] = "answered", [PHASE_OPEN] = "open",
	[PHASE_CLOSING] = "closing",	[PHASE_CLOSED] = "closed",     [PHASE_LAST_ACK] = "closing",
};

static const char *const via_names[] = {
	[VIA_STACK] = "host",
	[VIA_POD] = "pod",
	[VIA_TUNNEL] = "tunnel",
	[VIA_UPLINK] = "uplink",
};

static void add_end(cJSON *object, const char *name, const struct ip_addr *addr, __be16 port)
{
	cJSON *end = cJSON_AddObjectToObject(object, name);

	cJSON_AddStringToObject(end, "address", addr_text(addr));
	cJSON_AddNumberToObject(end, "port", ntohs(port));
}

static cJSON *describe(const struct conn_key *key, const struct conn_value *forward,
		       const struct conn_value *reply)
{
	uint64_t age_ms = (clock_ns(CLOCK_MONOTONIC) - forward->orig.start_ns) / 1000000;
	cJSON *object = cJSON_CreateObject();

	cJSON_AddStringToObject(object, "protocol", proto_text(key->proto));
	add_end(object, "source", &key->tuple.saddr, key->tuple.sport);
	add_end(object, "destination", &key->tuple.daddr, key->tuple.dport);
	add_end(object, "translatedSource", &forward->out.saddr, forward->out.sport);
	add_end(object, "translatedDestination", &forward->out.daddr, forward->out.dport);
	cJSON_AddBoolToObject(object, "service", forward->flags & CONN_SERVICE);
	cJSON_AddStringToObject(object, "from", via_names[reply->via % ARRAY_SIZE(via_names)]);
	cJSON_AddStringToObject(object, "to", via_names[forward->via % ARRAY_SIZE(via_names)]);
	cJSON_AddStringToObject(object, "state",
				phase_names[forward->phase % ARRAY_SIZE(phase_names)]);
	cJSON_AddNumberToObject(object, "ageSeconds", (double)age_ms / 1000);
	cJSON_AddNumberToObject(object, "packets", forward->packets);
	cJSON_AddNumberToObject(object, "bytes", forward->bytes);
	cJSON_AddNumberToObject(object, "replyPackets", reply->packets);
	cJSON_AddNumberToObject(object, "replyBytes", reply->bytes);
	return object;
}

static int send_connection(const void *key, const void *value, void *context)
{
	const struct conn_value *forward = value;
	AUTO(cJSON_Delete) cJSON *object = NULL;
	struct listing *listing = context;
	struct conn_key reply_key;
	struct conn_value reply;

	conn_reverse_key(&reply_key, key, forward);
	if (forward->flags & CONN_REPLY ||
	    table_get(listing->datapath, TABLE_CONNS, &reply_key, &reply))
		return 0;
	object = describe(key, forward, &reply);
	listing->wrote |= object && !api_stream_json(listing->request, object);
	return 0;
}

static void send_slice(void *context)
{
	struct listing *listing = context;
	int more;

	listing->wrote = false;
	do
		more = table_scan(listing->datapath, TABLE_CONNS, &listing->cursor, send_connection,
				  listing);
	while (more > 0 && !listing->wrote);

	if (more <= 0) {
		api_stream_end(listing->request);
		free(listing);
	}
}

static void handle(struct api_request *request, void *context)
{
	struct listing *listing = calloc(1, sizeof(*listing));

	if (!listing) {
		api_reply_error(request, API_INTERNAL, "out of memory");
		return;
	}
	listing->datapath = context;
	listing->request = request;
	api_stream_start(request, API_JSON_LINES, free, listing);
	api_stream_on_drained(request, send_slice);
	send_slice(listing);
}

int connections_serve(struct api *api, struct datapath *datapath)
{
	return api_route(api, API_GET, "/v1/connections", handle, datapath);
}
