/* The ARM calls of one visit. Each step either starts the next or finishes. */
#include "controller/nic_sync.h"

#include <errno.h>
#include <event2/event.h>
#include <string.h>

#define COMPUTE_VERSION "2024-07-01"
#define NETWORK_VERSION "2024-05-01"
#define POLL_DEFAULT_S 2
#define POLL_MAX_S 120
#define OPERATION_MAX_MS (15 * 60 * 1000)

struct visit {
	struct visit_plan plan;
	struct visit_result result;
	struct arm *arm;
	struct event *timer;
	struct fetch *fetch;
	void (*step)(struct visit *visit, const struct fetch_result *reply, cJSON *body);
	bool finished;
	bool writing;

	char *path; /* of what was read last */
	cJSON *vm;
	const cJSON *nic_reference; /* in `vm`: the one being read */
	char *operation;
	bool by_location;
	uint64_t deadline_ms;
};

static void wake_in(struct visit *visit, unsigned int seconds)
{
	evtimer_add(visit->timer, &(struct timeval){ .tv_sec = seconds });
}

static void finish(struct visit *visit, enum arm_fault fault, const char *why)
{
	visit->result.fault = fault;
	if (why)
		parse_fail(&visit->result.why, 0, 0, "%s", why);
	visit->finished = true;
	wake_in(visit, 0);
}

static void poll_later(struct visit *visit, const struct fetch_result *reply)
{
	unsigned int seconds = reply->retry_after_s ?: POLL_DEFAULT_S;

	if (monotonic_ms() > visit->deadline_ms)
		finish(visit, ARM_FAILED, "the operation did not end in 15 minutes");
	else
		wake_in(visit, seconds < POLL_MAX_S ? seconds : POLL_MAX_S);
}

static void on_reply(void *context, const struct fetch_result *reply)
{
	AUTO(cJSON_Delete) cJSON *body = NULL;
	struct visit *visit = context;
	bool passing = reply->error || reply->status == 429 || reply->status == 401 ||
		       reply->status >= 500;
	struct fetch *fetch = visit->fetch;

	json_parse(&body, reply->body, reply->body_size, NULL);
	if (reply->status == 401 || reply->status == 403)
		arm_renew_token(visit->arm);

	if (!reply->error && reply->status / 100 == 2) {
		visit->step(visit, reply, body);
	} else if (visit->operation && passing) {
		poll_later(visit, reply);
	} else if (reply->error) {
		finish(visit, ARM_FAILED, reply->message);
	} else {
		const char *code = json_string(body, "error.code", "");

		visit->result.retry_after_s = reply->retry_after_s;
		visit->result.throttles_all =
			reply->status == 429 &&
			(!visit->writing || strstr(code, "RequestsThrottled"));
		finish(visit, reply_fault(reply->status, body, &visit->result.why), NULL);
	}
	if (visit->fetch == fetch)
		visit->fetch = NULL;
}

static void call(struct visit *visit, const char *method, const char *target, const char *etag,
		 const cJSON *body)
{
	int err = arm_start(visit->arm, method, target, etag, body, on_reply, visit, &visit->fetch);

	if (err)
		finish(visit, ARM_FAILED,
		       err == -EPERM ? "ARM named an operation on another host" : strerror(-err));
}

static void on_poll(struct visit *visit, const struct fetch_result *reply, cJSON *body)
{
	enum operation_state state = reply_operation(body);

	if (visit->by_location)
		state = reply->status == 202 ? OPERATION_RUNNING : OPERATION_SUCCEEDED;
	if (state == OPERATION_RUNNING)
		poll_later(visit, reply);
	else if (state == OPERATION_FAILED)
		finish(visit, reply_fault(reply->status, body, &visit->result.why), NULL);
	else
		finish(visit, ARM_OK, NULL);
}

/* Status 200 does not mean that it has finished. */
static void on_written(struct visit *visit, const struct fetch_result *reply, cJSON *body)
{
	const char *url = fetch_header(visit->fetch, "Azure-AsyncOperation");

	visit->result.wrote = true;
	visit->by_location = !url;
	url = url ?: fetch_header(visit->fetch, "Location");
	visit->operation = url ? strdup(url) : NULL;
	visit->deadline_ms = monotonic_ms() + OPERATION_MAX_MS;
	visit->step = on_poll;
	if (visit->operation)
		poll_later(visit, reply);
	else
		finish(visit, ARM_OK, NULL);
}

static void write_back(struct visit *visit, const cJSON *resource)
{
	const char *etag = json_string(resource, "etag", fetch_header(visit->fetch, "ETag"));
	bool standalone = visit->plan.goal.standalone;
	AUTO(cJSON_Delete) cJSON *update = standalone ? NULL : instance_update(resource);

	visit->step = on_written;
	visit->writing = true;
	if (!etag || !*etag)
		finish(visit, ARM_FAILED, "ARM gave no ETag, so a write could undo another's");
	else if (!standalone && !update)
		finish(visit, ARM_FAILED, "out of memory");
	else if (monotonic_ms() >= *visit->plan.may_write_until_ms)
		finish(visit, ARM_BUSY, "no longer the leader");
	else
		call(visit, "PUT", visit->path, etag, update ?: resource);
}

static void count(struct visit *visit, const cJSON *nic)
{
	struct visit_result *result = &visit->result;

	result->counted = true;
	result->pods = NIC_ADDRESSES_MAX;
	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		unsigned int have = nic_secondaries(nic, family);

		result->secondaries += have;
		if (visit->plan.goal.families & 1u << family && have < result->pods)
			result->pods = have;
	}
}

/* `nic` is `resource`, or a part of it. */
static void stock(struct visit *visit, const cJSON *resource, cJSON *nic)
{
	const char *state = json_string(resource, "properties.provisioningState", "");
	struct nic_change *change = &visit->result.change;
	unsigned int taken = 0;
	int err;

	if (!visit->plan.dry_run &&
	    (strcmp(state, "Updating") == 0 || strcmp(state, "Deleting") == 0)) {
		finish(visit, ARM_BUSY, "another operation is under way");
		return;
	}
	if (strcmp(state, "Failed") == 0)
		taken = nic_take_back(nic, visit->plan.unassigned);
	count(visit, nic);
	err = nic_grow(nic, &visit->plan.goal, change);
	if (err)
		finish(visit, ARM_FAILED, "ARM's description of the NIC names no subnet");
	else if ((change->added || change->regrouped || taken) && !visit->plan.dry_run)
		write_back(visit, resource);
	else if (change->at_limit)
		finish(visit, ARM_LIMIT, "it holds 256 addresses, which is Azure's limit");
	else if (!change->added && !change->regrouped && visit->result.pods < visit->plan.goal.need)
		finish(visit, ARM_NO_NIC, "the host has no address in one of podCIDRs' families");
	else
		finish(visit, ARM_OK, NULL);
}

static void no_nic(struct visit *visit)
{
	const char *subnet = strrchr(visit->plan.subnet_id, '/');

	parse_fail(&visit->result.why, 0, 0, "ARM shows none %s%s",
		   subnet ? "in subnet " : "that is primary", subnet ? subnet + 1 : "");
	finish(visit, ARM_NO_NIC, NULL);
}

static void on_instance(struct visit *visit, const struct fetch_result *reply, cJSON *body)
{
	const cJSON *nics = json_get(body, INSTANCE_NICS);
	cJSON *nic;

	cJSON_ArrayForEach(nic, nics) {
		if (nic_is_wanted(nic, visit->plan.subnet_id, !nics->child->next)) {
			stock(visit, body, nic);
			return;
		}
	}
	no_nic(visit);
}

static void read_resource(struct visit *visit, const char *id, const char *version)
{
	free(visit->path);
	if (asprintf(&visit->path, "%s?api-version=%s", id, version) < 0) {
		visit->path = NULL;
		finish(visit, ARM_FAILED, "out of memory");
		return;
	}
	call(visit, "GET", visit->path, NULL, NULL);
}

static void read_nic(struct visit *visit, const cJSON *reference)
{
	const char *id = json_string(reference, "id", "");

	visit->nic_reference = reference;
	if (resource_type_of(id) == RESOURCE_NIC)
		read_resource(visit, id, NETWORK_VERSION);
	else
		no_nic(visit);
}

static void on_nic(struct visit *visit, const struct fetch_result *reply, cJSON *body)
{
	const cJSON *reference = visit->nic_reference;
	bool primary =
		reference->prev == reference || json_bool(reference, "properties.primary", false);

	if (nic_is_wanted(body, visit->plan.subnet_id, primary))
		stock(visit, body, body);
	else
		read_nic(visit, reference->next);
}

static void on_vm(struct visit *visit, const struct fetch_result *reply, cJSON *body)
{
	visit->vm = cJSON_Duplicate(json_get(body, "properties.networkProfile.networkInterfaces"),
				    true);
	visit->step = on_nic;
	read_nic(visit, visit->vm ? visit->vm->child : NULL);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	struct visit *visit = context;

	if (visit->finished)
		visit->plan.on_done(visit->plan.context, &visit->result);
	else
		call(visit, "GET", visit->operation, NULL, NULL);
}

int visit_start(struct visit **out, struct event_base *base, struct arm *arm,
		const struct visit_plan *plan)
{
	struct visit *visit = calloc(1, sizeof(*visit));

	if (!visit || !(visit->timer = evtimer_new(base, on_timer, visit))) {
		free(visit);
		return -ENOMEM;
	}
	visit->plan = *plan;
	visit->arm = arm;
	visit->plan.goal.standalone = resource_type_of(plan->resource_id) == RESOURCE_VM;
	visit->step = visit->plan.goal.standalone ? on_vm : on_instance;
	read_resource(visit, plan->resource_id, COMPUTE_VERSION);
	*out = visit;
	return 0;
}

void visit_free(struct visit *visit)
{
	if (!visit)
		return;
	fetch_cancel(visit->fetch);
	event_free(visit->timer);
	cJSON_Delete(visit->vm);
	free(visit->operation);
	free(visit->path);
	free(visit);
}
