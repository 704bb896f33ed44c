/* The ARM calls of one sync. Each step either starts the next or finishes. */
#include "controller/nic_sync.h"

#include <errno.h>
#include <string.h>
#include <sys/param.h>

#include "lib/base/text.h"
#include "lib/base/timer.h"

#define COMPUTE_VERSION "2024-07-01"
#define NETWORK_VERSION "2024-05-01"
#define POLL_DEFAULT_S 2
#define POLL_MAX_S 120
#define OPERATION_MAX_MS (15 * 60 * 1000)

struct nic_sync {
	struct nic_sync_plan plan;
	struct nic_sync_result result;
	struct arm *arm;
	struct event *timer;
	struct fetch *fetch;
	void (*step)(struct nic_sync *sync, const struct fetch_result *reply, cJSON *body);
	bool finished;
	bool writing;

	char *path; /* of what was read last */
	cJSON *vm;
	const cJSON *nic_reference; /* in `vm`: the one being read */
	char *operation;	    /* the URL to poll while a write is under way */
	bool by_location; /* it came from the Location header, so the HTTP status tells the state */
	uint64_t deadline_ms;
};

static void finish(struct nic_sync *sync, enum arm_fault fault, const char *why)
{
	sync->result.fault = fault;
	if (why)
		parse_fail(&sync->result.why, 0, 0, "%s", why);
	sync->finished = true;
	timer_arm(sync->timer, 0);
}

static void poll_later(struct nic_sync *sync, const struct fetch_result *reply)
{
	unsigned int seconds = reply->retry_after_s ?: POLL_DEFAULT_S;

	if (monotonic_ms() > sync->deadline_ms)
		finish(sync, ARM_FAILED, "the operation did not end in 15 minutes");
	else
		timer_arm(sync->timer, MIN(seconds, POLL_MAX_S) * 1000ULL);
}

static void on_reply(void *context, const struct fetch_result *reply)
{
	AUTO(cJSON_Delete) cJSON *body = NULL;
	struct nic_sync *sync = context;
	bool transient = reply->error || reply->status == 429 || reply->status == 401 ||
			 reply->status >= 500;
	struct fetch *fetch = sync->fetch;

	json_parse(&body, reply->body, reply->body_size, NULL);
	if (reply->status == 401 || reply->status == 403)
		arm_renew_token(sync->arm);

	if (!reply->error && reply->status / 100 == 2) {
		sync->step(sync, reply, body);
	} else if (sync->operation && transient) {
		poll_later(sync, reply);
	} else if (reply->error) {
		finish(sync, ARM_FAILED, reply->message);
	} else {
		const char *code = json_string(body, "error.code", "");

		sync->result.retry_after_s = reply->retry_after_s;
		sync->result.throttles_all = reply->status == 429 &&
					     (!sync->writing || strstr(code, "RequestsThrottled"));
		finish(sync, reply_fault(reply->status, body, &sync->result.why), NULL);
	}
	if (sync->fetch == fetch)
		sync->fetch = NULL;
}

static void call(struct nic_sync *sync, const char *method, const char *target, const char *etag,
		 const cJSON *body)
{
	int err = arm_start(sync->arm, method, target, etag, body, on_reply, sync, &sync->fetch);

	if (err)
		finish(sync, ARM_FAILED,
		       err == -EPERM ? "ARM named an operation on another host" : strerror(-err));
}

static void on_poll(struct nic_sync *sync, const struct fetch_result *reply, cJSON *body)
{
	enum operation_state state = reply_operation(body);

	if (sync->by_location)
		state = reply->status == 202 ? OPERATION_RUNNING : OPERATION_SUCCEEDED;
	if (state == OPERATION_RUNNING)
		poll_later(sync, reply);
	else if (state == OPERATION_FAILED)
		finish(sync, reply_fault(reply->status, body, &sync->result.why), NULL);
	else
		finish(sync, ARM_OK, NULL);
}

/* Status 200 does not mean that it has finished. */
static void on_written(struct nic_sync *sync, const struct fetch_result *reply, cJSON *body)
{
	const char *url = fetch_header(sync->fetch, "Azure-AsyncOperation");

	sync->result.wrote = true;
	sync->by_location = !url;
	url = url ?: fetch_header(sync->fetch, "Location");
	sync->operation = url ? strdup(url) : NULL;
	sync->deadline_ms = monotonic_ms() + OPERATION_MAX_MS;
	sync->step = on_poll;
	if (sync->operation)
		poll_later(sync, reply);
	else
		finish(sync, ARM_OK, NULL);
}

static void write_back(struct nic_sync *sync, const cJSON *resource)
{
	const char *etag = json_string(resource, "etag", fetch_header(sync->fetch, "ETag"));
	bool standalone = sync->plan.goal.standalone;
	AUTO(cJSON_Delete) cJSON *update = standalone ? NULL : instance_update(resource);

	sync->step = on_written;
	sync->writing = true;
	if (!etag || !*etag)
		finish(sync, ARM_FAILED, "ARM gave no ETag, so a write could undo another's");
	else if (!standalone && !update)
		finish(sync, ARM_FAILED, "out of memory");
	else if (monotonic_ms() >= *sync->plan.may_write_until_ms)
		finish(sync, ARM_BUSY, "no longer the leader");
	else
		call(sync, "PUT", sync->path, etag, update ?: resource);
}

/* `nic` is `resource`, or a part of it. */
static void grow(struct nic_sync *sync, const cJSON *resource, cJSON *nic)
{
	const char *state = json_string(resource, "properties.provisioningState", "");
	struct nic_change *change = &sync->result.change;
	unsigned int taken = 0;
	int err;

	if (!sync->plan.dry_run &&
	    (strcmp(state, "Updating") == 0 || strcmp(state, "Deleting") == 0)) {
		finish(sync, ARM_BUSY, "another operation is under way");
		return;
	}
	if (strcmp(state, "Failed") == 0)
		taken = nic_take_back(nic, sync->plan.unassigned);
	sync->result.counted = true;
	sync->result.secondaries = nic_secondaries(nic);
	err = nic_grow(nic, &sync->plan.goal, change);
	if (err)
		finish(sync, ARM_FAILED, "ARM's description of the NIC names no subnet");
	else if ((change->added || change->regrouped || taken) && !sync->plan.dry_run)
		write_back(sync, resource);
	else if (change->at_limit)
		finish(sync, ARM_LIMIT, "it holds 256 addresses, which is Azure's limit");
	else
		finish(sync, ARM_OK, NULL);
}

static void no_nic(struct nic_sync *sync)
{
	const char *subnet = strrchr(sync->plan.subnet_id, '/');

	parse_fail(&sync->result.why, 0, 0, "ARM shows none %s%s",
		   subnet ? "in subnet " : "that is primary", subnet ? subnet + 1 : "");
	finish(sync, ARM_NO_NIC, NULL);
}

static void on_instance(struct nic_sync *sync, const struct fetch_result *reply, cJSON *body)
{
	const cJSON *nics = json_get(body, INSTANCE_NICS);
	cJSON *nic;

	cJSON_ArrayForEach(nic, nics) {
		if (nic_is_wanted(nic, sync->plan.subnet_id, !nics->child->next)) {
			grow(sync, body, nic);
			return;
		}
	}
	no_nic(sync);
}

static void read_resource(struct nic_sync *sync, const char *id, const char *version)
{
	free(sync->path);
	sync->path = text_printf("%s?api-version=%s", id, version);
	if (!sync->path) {
		finish(sync, ARM_FAILED, "out of memory");
		return;
	}
	call(sync, "GET", sync->path, NULL, NULL);
}

static void read_nic(struct nic_sync *sync, const cJSON *reference)
{
	const char *id = json_string(reference, "id", "");

	sync->nic_reference = reference;
	if (resource_type_of(id) == RESOURCE_NIC)
		read_resource(sync, id, NETWORK_VERSION);
	else
		no_nic(sync);
}

static void on_nic(struct nic_sync *sync, const struct fetch_result *reply, cJSON *body)
{
	const cJSON *reference = sync->nic_reference;
	bool primary =
		reference->prev == reference || json_bool(reference, "properties.primary", false);

	if (nic_is_wanted(body, sync->plan.subnet_id, primary))
		grow(sync, body, body);
	else
		read_nic(sync, reference->next);
}

static void on_vm(struct nic_sync *sync, const struct fetch_result *reply, cJSON *body)
{
	sync->vm = cJSON_Duplicate(json_get(body, "properties.networkProfile.networkInterfaces"),
				   true);
	sync->step = on_nic;
	read_nic(sync, sync->vm ? sync->vm->child : NULL);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	struct nic_sync *sync = context;

	if (sync->finished)
		sync->plan.on_done(sync->plan.context, &sync->result);
	else
		call(sync, "GET", sync->operation, NULL, NULL);
}

int nic_sync_start(struct nic_sync **out, struct event_base *base, struct arm *arm,
		   const struct nic_sync_plan *plan)
{
	struct nic_sync *sync = calloc(1, sizeof(*sync));

	if (!sync || !(sync->timer = evtimer_new(base, on_timer, sync))) {
		free(sync);
		return -ENOMEM;
	}
	sync->plan = *plan;
	sync->arm = arm;
	sync->plan.goal.standalone = resource_type_of(plan->resource_id) == RESOURCE_VM;
	sync->step = sync->plan.goal.standalone ? on_vm : on_instance;
	read_resource(sync, plan->resource_id, COMPUTE_VERSION);
	*out = sync;
	return 0;
}

void nic_sync_free(struct nic_sync *sync)
{
	if (!sync)
		return;
	fetch_cancel(sync->fetch);
	event_free(sync->timer);
	cJSON_Delete(sync->vm);
	free(sync->operation);
	free(sync->path);
	free(sync);
}
