#include "api-relay/request.h"

#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "lib/base/json_fields.h"
#include "lib/base/text.h"
#include "lib/kube/decode/decode.h"
#include "lib/kube/objects/fields.h"
#include "lib/kube/watch/api_relay.h"
#include "lib/kube/watch/path.h"

#define NODE_SELECTOR "spec.nodeName="

/* An agent's rights are checked again at least this often. */
#define TIMEOUT_MAX_S 600

static void auto_evhttp_clear_headers(struct evkeyvalq *parameters)
{
	evhttp_clear_headers(parameters);
}

static const char *parameter(const struct evkeyvalq *parameters, const char *name)
{
	return evhttp_find_header(parameters, name) ?: "";
}

static bool find_kind(const char *path, const char *namespace, enum kube_kind *out)
{
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		AUTO(free) char *usual = kube_watched_path(kind, namespace, false);
		AUTO(free) char *other = kube_watched_path(kind, namespace, true);

		if (usual && other && (strcmp(path, usual) == 0 || strcmp(path, other) == 0)) {
			*out = kind;
			return true;
		}
	}
	return false;
}

static const char *find_unknown(const struct evkeyvalq *parameters)
{
	static const char *const known[] = {
		"allowWatchBookmarks",	"fieldSelector",  "fields",
		"labelSelector",	"limit",	  "resourceVersion",
		"resourceVersionMatch", "timeoutSeconds", "watch",
		"whileAbsent",
	};

	for (const struct evkeyval *each = parameters->tqh_first; each;
	     each = each->next.tqe_next) {
		size_t i = 0;

		while (i < ARRAY_SIZE(known) && strcmp(each->key, known[i]) != 0)
			i++;
		if (i == ARRAY_SIZE(known))
			return each->key;
	}
	return NULL;
}

static int read_selectors(struct request *request, const struct evkeyvalq *parameters,
			  struct parse_error *error)
{
	const char *selector = parameter(parameters, "fieldSelector");
	const char *fields = parameter(parameters, "fields");
	size_t start = strlen(NODE_SELECTOR);

	if (!*fields || !json_fields_cover(kube_fields(request->kind), fields))
		return parse_fail(error, 409, 0,
				  "release " WEFT_VERSION
				  " does not keep every field that is asked for");
	if (strcmp(parameter(parameters, "labelSelector"), kube_watched_labels(request->kind)) != 0)
		return parse_fail(error, 400, 0, "this labelSelector is not served");
	if (!*selector)
		return 0;
	if (request->kind != KUBE_POD || strncmp(selector, NODE_SELECTOR, start) != 0 ||
	    !selector[start] || strlen(selector + start) >= REQUEST_NAME_SIZE ||
	    strpbrk(selector + start, ",=\\"))
		return parse_fail(error, 400, 0, "this fieldSelector is not served");
	snprintf(request->node, sizeof(request->node), "%s", selector + start);
	return 0;
}

/* An agent that knows of a version that the relay does not must look for the kind by itself. */
static int read_absent(struct request *request, const char *versions, struct parse_error *error)
{
	const struct kube_kind_info *info = &kube_kinds[request->kind];
	AUTO(free)
	char *own = text_printf("%s,%s", info->api_version, info->other_api_version ?: "");

	request->verb = REQUEST_WHILE_ABSENT;
	if (!own || strcmp(own, versions) != 0)
		return parse_fail(error, 409, 0,
				  "release " WEFT_VERSION " looks for other versions");
	return 0;
}

static int read_verb(struct request *request, const struct evkeyvalq *parameters,
		     struct parse_error *error)
{
	const char *version = parameter(parameters, "resourceVersion");
	const char *match = parameter(parameters, "resourceVersionMatch");
	const char *watch = parameter(parameters, "watch");
	int64_t timeout_s = TIMEOUT_MAX_S;

	text_parse_int(parameter(parameters, "timeoutSeconds"), 1, TIMEOUT_MAX_S, &timeout_s);
	request->timeout_s = timeout_s;
	request->version = kube_parse_version(version);
	request->verb = *watch ? REQUEST_WATCH : REQUEST_LIST;
	if (*parameter(parameters, "whileAbsent"))
		return read_absent(request, parameter(parameters, "whileAbsent"), error);
	if (*watch && (strcmp(watch, "1") != 0 || !request->version))
		return parse_fail(error, 400, 0, "a watch must start from a resourceVersion");
	if ((!request->version && strcmp(version, "0") != 0) ||
	    (*match && strcmp(match, "NotOlderThan") != 0))
		return parse_fail(error, 412, 0, "only the API server can vouch for that version");
	return 0;
}

int request_parse(struct request *out, const char *path, const char *query, const char *namespace,
		  struct parse_error *error)
{
	AUTO(evhttp_clear_headers)
	struct evkeyvalq parameters = { .tqh_last = &parameters.tqh_first };
	struct request request = { .verb = REQUEST_PROBE };
	int code;

	if (strcmp(path, API_RELAY_PROBE_PATH) == 0) {
		*out = request;
		return 0;
	}
	if (!find_kind(path, namespace, &request.kind))
		return parse_fail(error, 404, 0, "release " WEFT_VERSION " does not watch this");
	if (evhttp_parse_query_str(query ?: "", &parameters))
		return parse_fail(error, 400, 0, "the query cannot be read");
	if (find_unknown(&parameters))
		return parse_fail(error, 400, 0, "unknown parameter %.40s",
				  find_unknown(&parameters));
	code = read_selectors(&request, &parameters, error);
	if (!code)
		code = read_verb(&request, &parameters, error);
	if (!code)
		*out = request;
	return code;
}
