/*
 * An agent's choice among the replicas of weft-api-relay, and what the two sides agree on.
 *
 * Each replica writes its address and its certificate into a ConfigMap that only replicas may
 * change. The agent reads that from the API server, and trusts no other certificate. It shows a
 * replica a token whose audience is the relay, which the API server would not accept.
 */
#pragma once

#include "lib/base/listener.h"
#include "lib/kube/client/client.h"
#include "lib/kube/store/store.h"

/* Of the ConfigMap, of the tokens' audience, and in the certificates. */
#define API_RELAY_NAME "weft-api-relay"
#define API_RELAY_ENTRY_VERSION 1

/* Answers 200 to an authenticated request, if the replica is following the API server. */
#define API_RELAY_PROBE_PATH "/readyz"

/* A replica sends something on each watch this often. One kind is enough to notice its death. */
static inline unsigned int api_relay_beat_ms(enum kube_kind kind)
{
	return kind == KUBE_NAMESPACE ? 2000 : 20000;
}
#define API_RELAY_SILENT_BEATS 4

/* The ConfigMap's path, which the caller frees. */
char *api_relay_directory_path(const char *namespace);

struct api_relay;

/* Its strings must last. */
struct api_relay_options {
	struct event_base *base;
	struct kube_client *client;
	const struct store *store; /* whose Nodes tell how many agents there are */
	const char *namespace;
	const char *token_file;
	const char *node_name;
};

/* The first search starts from the loop. */
int api_relay_new(struct api_relay **out, const struct api_relay_options *options);
void api_relay_free(struct api_relay *relay);
DEFINE_AUTO(struct api_relay *, api_relay_free)

/* The listener is told when the replica fails, and when a search ends. */
void api_relay_listen(struct api_relay *relay, struct listener *listener);

/* For a listener: whether the replica is another than before. */
bool api_relay_has_moved(const struct api_relay *relay);

/* The replica in use, or NULL. */
const struct kube_config *api_relay_replica(const struct api_relay *relay);

/* Whether a search is under way whose result is worth waiting for. */
bool api_relay_is_awaited(const struct api_relay *relay);

void api_relay_search(struct api_relay *relay);

/* Gives up the replica, and looks for another after a random wait. */
void api_relay_failed(struct api_relay *relay, const char *why);

/* Logs that a working replica does not serve a resource, but not at every try. */
void api_relay_note_refusal(struct api_relay *relay, const char *resource,
			    const struct fetch_result *result);

/* Why no replica is in use, or "" if one is, or if the first search has not ended. */
const char *api_relay_problem(const struct api_relay *relay);

/* A random wait before something that every agent may do at the same moment. */
unsigned int api_relay_spread_ms(const struct api_relay *relay);
