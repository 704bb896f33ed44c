#include "lib/kube/watch/query.h"

#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#include "lib/base/backoff.h"
#include "lib/base/text.h"
#include "lib/kube/objects/fields.h"

#define PAGE_SIZE_DIVISOR 4
#define WATCH_SECONDS 600
#define CATCH_UP_SECONDS 60
#define STREAMED_LIST_SECONDS 86400

bool query_suits_relay(const struct watch *watch)
{
	if (!watch->listing)
		return true;
	if (watch->next_page || watch->needs_latest)
		return false;
	return watch->absent || watch->reflector.version ||
	       !(KUBE_BIT(watch->reflector.kind) & NEVER_STALE);
}

bool query_is_paged(const struct watch *watch)
{
	return !watch->via_relay &&
	       (watch->next_page || watch->method == LIST_PAGES || watch->needs_latest ||
		KUBE_BIT(watch->reflector.kind) & NEVER_STALE);
}

/*
 * A first list may come from any server's cache, which is far cheaper for it. Later ones must not
 * be older than what the store holds. Pages, and a stream without a version, are of the latest
 * state.
 */
static char *make_position(const struct watch *watch)
{
	const struct kube_kind_info *info = &kube_kinds[watch->reflector.kind];
	AUTO(free) char *page = text_url_encode(watch->next_page ?: "");
	uint64_t version = watch->reflector.version;
	bool is_brief = watch->catching_up && !watch->via_relay;

	if (!page)
		return NULL;
	if (!watch->listing)
		return text_printf("watch=1&allowWatchBookmarks=true&resourceVersion=%" PRIu64
				   "&timeoutSeconds=%u",
				   version,
				   backoff_jitter(is_brief ? CATCH_UP_SECONDS : WATCH_SECONDS));
	if (watch->via_relay && watch->absent)
		return text_printf("whileAbsent=%s,%s", info->api_version, info->other_api_version);
	if (watch->method == LIST_STREAMED)
		return text_printf("watch=1&allowWatchBookmarks=true&sendInitialEvents=true"
				   "&resourceVersionMatch=NotOlderThan&timeoutSeconds=%u",
				   STREAMED_LIST_SECONDS);
	if (watch->method == LIST_REPLAYED)
		return text_printf("watch=1&allowWatchBookmarks=true&resourceVersion=0"
				   "&timeoutSeconds=%u",
				   STREAMED_LIST_SECONDS);
	if (query_is_paged(watch))
		return text_printf("limit=%u%s%s", watch->page_size, *page ? "&continue=" : "",
				   page);
	if (version)
		return text_printf("resourceVersion=%" PRIu64 "&resourceVersionMatch=NotOlderThan",
				   version);
	return text_printf("limit=%u&resourceVersion=0", watch->page_size);
}

/* The relay is told which fields are read, so that one of another release can say if it lacks any.
 */
char *query_make(const struct watch *watch)
{
	enum kube_kind kind = watch->reflector.kind;
	AUTO(free)
	char *collection = kube_watched_path(kind, watch->options.namespace, watch->other_version);
	AUTO(free) char *fields = text_url_encode(watch->via_relay ? kube_fields(kind) : "");
	AUTO(free) char *labels = text_url_encode(kube_watched_labels(kind));
	AUTO(free) char *node = text_url_encode(watch->node ?: "");
	AUTO(free) char *position = make_position(watch);
	const char *by_node = kind == KUBE_NODE ? "&fieldSelector=metadata.name%3D"
						: "&fieldSelector=spec.nodeName%3D";

	if (!collection || !fields || !labels || !node || !position)
		return NULL;
	return text_printf("%s?%s%s%s%s%s%s%s", collection, position,
			   *labels ? "&labelSelector=" : "", labels, *node ? by_node : "", node,
			   *fields ? "&fields=" : "", fields);
}

/*
 * The version of the first page has been compacted away. The server offers to go on at its present
 * one, which will not do for policies: one that is replaced meanwhile could be missed altogether.
 */
static char *outlast_version(struct watch *watch, const struct fetch_result *result)
{
	AUTO(cJSON_Delete) cJSON *status = NULL;
	const char *token;

	if (KUBE_BIT(watch->reflector.kind) & KUBE_POLICY_KINDS) {
		watch->method = LIST_STREAMED;
		watch->outlasted_version = watch->reflector.list_version;
		return NULL;
	}
	json_parse(&status, result->body, result->body_size, NULL);
	token = json_string(status, "metadata.continue", "");
	return *token && strcmp(token, watch->next_page) != 0 ? strdup(token) : NULL;
}

char *query_adapt_list(struct watch *watch, const struct fetch_result *result)
{
	if (watch->method == LIST_STREAMED || watch->method == LIST_REPLAYED) {
		watch->method = watch->method == LIST_STREAMED ? LIST_REPLAYED : LIST_PAGES;
		return NULL;
	}
	if (result->status == 410 && watch->next_page)
		return outlast_version(watch, result);
	/* 410: the version is too old. 504: it is too new, or the server's minute is over. */
	if (watch->opened_ms || result->status == 504) {
		if (query_is_paged(watch))
			watch->page_size = MAX(watch->page_size / PAGE_SIZE_DIVISOR, 1);
		watch->method = LIST_PAGES;
	}
	watch->needs_latest |= result->status == 410 || result->status == 504;
	return result->status == 400 || watch->feed_error ? NULL : take(watch->next_page);
}
