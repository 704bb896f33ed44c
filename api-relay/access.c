#include "api-relay/access.h"

#include <errno.h>
#include <openssl/sha.h>
#include <string.h>
#include <utlist.h>

#include "lib/base/hash_index.h"
#include "lib/kube/watch/api_relay.h"

#define TOKEN_REVIEWS "/apis/authentication.k8s.io/v1/tokenreviews"
#define ACCESS_REVIEWS "/apis/authorization.k8s.io/v1/subjectaccessreviews"
#define PER_POD_EXTRA "authentication.kubernetes.io/"

#define REVIEWS_MAX 65536
#define RUNNING_MAX 16
#define TIMEOUT_MS 5000
#define GRANT_MS 300000
#define REFUSAL_MS 5000
#define FAILURE_MS 500

/* An address that has sent a bad token gets no other reviewed for this long. */
#define PENALTY_MS 1000
#define PENALTY_SLOTS 4096

struct review {
	struct hash_node node;
	unsigned char digest[SHA256_DIGEST_LENGTH]; /* of the question */
	struct access *access;
	bool of_token;
	uint32_t peer;

	char *question; /* until it is sent */
	struct fetch *fetch;
	struct review *prev, *next; /* while it waits to be sent */
	struct access_waiter *waiters;

	int code; /* as access_check() returns it */
	cJSON *user;
	uint64_t expires_ms;
};

struct access {
	struct kube_client *client;
	const char *namespace;
	struct hash_index reviews;
	struct review *queue;
	size_t running;
	uint64_t penalized_until_ms[PENALTY_SLOTS];
};

static void review_free(void *entry)
{
	struct review *review = entry;

	fetch_cancel(review->fetch);
	free(review->question);
	cJSON_Delete(review->user);
	free(review);
}

void access_cancel(struct access_waiter *waiter)
{
	if (waiter->review)
		DL_DELETE(waiter->review->waiters, waiter);
	waiter->review = NULL;
}

static void conclude(struct review *review, int code)
{
	bool refused = code == 401 || code == 403;

	review->code = code;
	review->expires_ms = monotonic_ms() + (code == 200 ? GRANT_MS
					       : refused   ? REFUSAL_MS
							   : FAILURE_MS);
	while (review->waiters) {
		struct access_waiter *waiter = review->waiters;

		access_cancel(waiter);
		waiter->retry(waiter);
	}
}

/* An authenticator that knows nothing of audiences names none. */
static bool is_for_relay(const cJSON *status)
{
	const cJSON *audience;

	cJSON_ArrayForEach(audience, json_get(status, "audiences")) {
		if (strcmp(json_string(audience, "", ""), API_RELAY_NAME) == 0)
			return json_bool(status, "authenticated", false);
	}
	return false;
}

/* Without what names their pods and tokens, all agents are one user, and share their reviews. */
static cJSON *make_user(const cJSON *from)
{
	cJSON *user = cJSON_CreateObject();
	cJSON *extra = cJSON_AddObjectToObject(user, "extra");
	bool whole = cJSON_AddStringToObject(user, "user", json_string(from, "username", "")) &&
		     json_copy_member(user, from, "uid") && json_copy_member(user, from, "groups");
	const cJSON *each;

	cJSON_ArrayForEach(each, json_get(from, "extra")) {
		if (each->string &&
		    strncmp(each->string, PER_POD_EXTRA, strlen(PER_POD_EXTRA)) != 0)
			whole &= cJSON_AddItemToObject(extra, each->string,
						       cJSON_Duplicate(each, true));
	}
	if (!whole)
		cJSON_Delete(take(user));
	return user;
}

static int read_answer(struct review *review, const struct fetch_result *result)
{
	AUTO(cJSON_Delete) cJSON *answer = NULL;

	if (kube_errno(result) || json_parse(&answer, result->body, result->body_size, NULL))
		return 503;
	if (!review->of_token)
		return json_bool(answer, "status.allowed", false) ? 200 : 403;
	if (!is_for_relay(json_get(answer, "status"))) {
		review->access->penalized_until_ms[review->peer % PENALTY_SLOTS] =
			monotonic_ms() + PENALTY_MS;
		return 401;
	}
	review->user = make_user(json_get(answer, "status.user"));
	return review->user ? 200 : 503;
}

static void run_queue(struct access *access);

static void on_answer(void *context, const struct fetch_result *result)
{
	struct review *review = context;
	struct access *access = review->access;

	review->fetch = NULL;
	access->running--;
	conclude(review, read_answer(review, result));
	run_queue(access);
}

/* Returns ACCESS_PENDING, or the code that it ends with at once. */
static int send_review(struct review *review)
{
	AUTO(free) char *question = take(review->question);
	struct access *access = review->access;
	const struct kube_request request = {
		.method = "POST",
		.path = review->of_token ? TOKEN_REVIEWS : ACCESS_REVIEWS,
		.body = question,
		.timeout_ms = TIMEOUT_MS,
		.on_done = on_answer,
		.context = review,
	};
	struct parse_error error;

	if (review->of_token &&
	    monotonic_ms() < access->penalized_until_ms[review->peer % PENALTY_SLOTS])
		return 429;
	if (kube_start(access->client, &request, &review->fetch, &error))
		return 503;
	access->running++;
	return ACCESS_PENDING;
}

static void run_queue(struct access *access)
{
	while (access->queue && access->running < RUNNING_MAX) {
		struct review *review = access->queue;
		int code;

		DL_DELETE(access->queue, review);
		code = review->waiters ? send_review(review) : 429;
		if (code != ACCESS_PENDING)
			conclude(review, code);
	}
}

/* Gives the review of this question, which is new unless it was asked before. NULL if it cannot. */
static struct review *ask(struct access *access, const cJSON *body, bool of_token, uint32_t peer)
{
	AUTO(free) char *question = body ? cJSON_PrintUnformatted(body) : NULL;
	unsigned char digest[SHA256_DIGEST_LENGTH];
	struct review *review;
	int code;

	if (!question || !SHA256((const unsigned char *)question, strlen(question), digest))
		return NULL;
	review = hash_find(&access->reviews, digest, sizeof(digest));
	if (review || access->reviews.count >= REVIEWS_MAX)
		return review;
	review = calloc(1, sizeof(*review));
	if (!review)
		return NULL;
	*review = (struct review){
		.access = access, .of_token = of_token, .peer = peer, .question = take(question)
	};
	memcpy(review->digest, digest, sizeof(digest));
	hash_add(&access->reviews, review, node, digest);
	if (access->running >= RUNNING_MAX)
		DL_APPEND(access->queue, review);
	else if ((code = send_review(review)) != ACCESS_PENDING)
		conclude(review, code);
	return review;
}

static cJSON *make_token_review(const char *token)
{
	cJSON *body = cJSON_Parse("{\"spec\":{\"audiences\":[\"" API_RELAY_NAME "\"]}}");

	if (!cJSON_AddStringToObject(cJSON_GetObjectItem(body, "spec"), "token", token))
		cJSON_Delete(take(body));
	return body;
}

static cJSON *make_access_review(const struct access *access, const cJSON *user,
				 const struct request *request)
{
	const struct kube_kind_info *info = &kube_kinds[request->kind];
	const char *slash = strchr(info->api_version, '/');
	AUTO(free) char *group = strndup(info->api_version, slash ? slash - info->api_version : 0);
	AUTO(cJSON_Delete) cJSON *spec = cJSON_Duplicate(user, true);
	AUTO(cJSON_Delete) cJSON *body = cJSON_CreateObject();
	cJSON *what = cJSON_AddObjectToObject(spec, "resourceAttributes");

	if (!group || !cJSON_AddStringToObject(what, "group", group) ||
	    !cJSON_AddStringToObject(what, "resource", info->resource) ||
	    !cJSON_AddStringToObject(what, "verb",
				     request->verb == REQUEST_WATCH ? "watch" : "list") ||
	    !cJSON_AddStringToObject(what, "namespace",
				     request->kind == KUBE_LEASE ? access->namespace : "") ||
	    !cJSON_AddItemToObject(body, "spec", spec))
		return NULL;
	spec = NULL;
	return take(body);
}

static int await(struct review *review, struct access_waiter *waiter)
{
	if (!review)
		return 503;
	if (review->code == ACCESS_PENDING) {
		waiter->review = review;
		DL_APPEND(review->waiters, waiter);
	}
	return review->code;
}

int access_check(struct access *access, const char *token, const struct request *request,
		 struct access_waiter *waiter)
{
	AUTO(cJSON_Delete) cJSON *who = make_token_review(token);
	AUTO(cJSON_Delete) cJSON *whether = NULL;
	struct review *identity = ask(access, who, true, waiter->peer);
	int code = await(identity, waiter);

	if (code != 200 || request->verb == REQUEST_PROBE)
		return code;
	whether = make_access_review(access, identity->user, request);
	return await(ask(access, whether, false, waiter->peer), waiter);
}

void access_expire(struct access *access)
{
	uint64_t now = monotonic_ms();

	hash_for_each(struct review, review, &access->reviews) {
		if (review->code != ACCESS_PENDING && now >= review->expires_ms) {
			hash_remove(&access->reviews, review);
			review_free(review);
		}
	}
}

int access_new(struct access **out, struct kube_client *client, const char *namespace)
{
	struct access *access = calloc(1, sizeof(*access));

	if (!access)
		return -ENOMEM;
	access->client = client;
	access->namespace = namespace;
	*out = access;
	return 0;
}

void access_free(struct access *access)
{
	if (access)
		hash_clear(&access->reviews, review_free);
	free(access);
}
