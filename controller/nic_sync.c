/* The ARM calls of one sync. Each step either starts the next or finishes. */
#include "controller/nic_sync.h"

#include <errno.h>
#include <string.h>
#include <sys/param.h>

#include "lib/base/text.h"
#include "lib/base/timer.h"

#define COMPUTE_VERSION "2024-07-01"
#define NETWORK_VERSION "2024-05-01"
#define INSTANCE_NETWORK_VERSION "2018-10-01"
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

	char *path; /* of what is to be written */
	char *etag;
	cJSON *instance;
	cJSON *instance_nic; /* in `instance` */
	bool listing;	     /* the request for its addresses is under way */
	bool listing_denied;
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

/* One address that is taken fails the whole write. If ARM names none, all count as refused. */
static void fail_with(struct nic_sync *sync, const struct fetch_result *reply, const cJSON *body)
{
	struct nic_sync_result *result = &sync->result;
	enum arm_fault fault = reply_fault(reply->status, body, &result->why);
	AUTO(free) char *text = cJSON_PrintUnformatted(json_get(body, "error"));
	const char *cursor = result->found.reclaimed.text;
	char addr[ADDR_TEXT_SIZE];

	if (text && fault != ARM_BUSY && reply->status <= 400) {
		while (addr_list_next(&cursor, addr)) {
			if (addr_list_has(text, addr))
				addr_list_add(&result->refused, addr);
		}
		if (!*result->refused.text)
			result->refused = result->found.reclaimed;
	}
	finish(sync, fault, NULL);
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
	} else if (sync->listing && reply->status == 403) {
		/* A role without this right must still be able to add addresses. */
		sync->listing_denied = true;
		reply_fault(reply->status, body, &sync->result.why);
		sync->step(sync, reply, NULL);
	} else if (sync->operation && transient) {
		poll_later(sync, reply);
	} else if (reply->error) {
		finish(sync, ARM_FAILED, reply->message);
	} else {
		const char *code = json_string(body, "error.code", "");

		sync->result.retry_after_s = reply->retry_after_s;
		sync->result.throttles_all = reply->status == 429 &&
					     (!sync->writing || strstr(code, "RequestsThrottled"));
		fail_with(sync, reply, body);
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
		fail_with(sync, reply, body);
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
	bool standalone = sync->plan.goal.standalone;
	AUTO(cJSON_Delete) cJSON *update = standalone ? NULL : instance_update(resource);

	sync->step = on_written;
	sync->writing = true;
	if (!sync->etag || !*sync->etag)
		finish(sync, ARM_FAILED, "ARM gave no ETag, so a write could undo another's");
	else if (!standalone && !update)
		finish(sync, ARM_FAILED, "out of memory");
	else if (monotonic_ms() >= *sync->plan.may_write_until_ms)
		finish(sync, ARM_BUSY, "no longer the leader");
	else
		call(sync, "PUT", sync->path, sync->etag, update ?: resource);
}

static bool has_state(const cJSON *resource, const char *state)
{
	return strcmp(json_string(resource, "properties.provisioningState", ""), state) == 0;
}

/* `nic` is `resource`, or a part of it. `live` has its addresses, unless it is NULL. */
static void edit(struct nic_sync *sync, const cJSON *resource, cJSON *nic, const cJSON *live)
{
	struct nic_sync_result *result = &sync->result;
	const struct nic_sync_plan *plan = &sync->plan;
	struct nic_goal goal = plan->goal;
	bool edited = false;
	int err = 0;

	if (!plan->dry_run &&
	    (has_state(resource, "Updating") || has_state(resource, "Deleting"))) {
		finish(sync, ARM_BUSY, "another operation is under way");
		return;
	}
	/* Much else can leave a VM Failed, so a full subnet or the Pods must bear the list out. */
	if (nic_has_addresses(live) && has_state(resource, "Failed") &&
	    (goal.step_max < NIC_ADDRESSES_MAX || nic_explains_pods(live, &plan->usage)))
		edited = nic_drop_unassigned(nic, live);
	result->listed = nic_has_addresses(live) && nic_is_assigned(nic, live);
	result->counted = true;
	result->secondaries = nic_secondaries(nic);
	if (result->listed)
		err = nic_edit(nic, live, &plan->goal, &plan->usage, &result->found);
	if (!result->found.removed)
		goal.need += result->found.set_aside;

	/* Addresses that Azure chooses come in a later write, lest it choose a reclaimed one. */
	if (!err && !*result->found.reclaimed.text)
		err = nic_grow(nic, &goal, &result->change);
	edited |= result->change.added || result->change.regrouped || result->found.removed ||
		  *result->found.reclaimed.text;

	if (err == -EINVAL)
		finish(sync, ARM_FAILED, "ARM's description of the NIC names no subnet");
	else if (err)
		finish(sync, ARM_FAILED, "out of memory");
	else if (edited && !plan->dry_run)
		write_back(sync, resource);
	else if (sync->listing_denied)
		finish(sync, ARM_DENIED, NULL);
	else if (plan->needs_addresses && !result->listed)
		finish(sync, ARM_FAILED, "ARM's description of the NIC lacks addresses");
	else if (result->change.at_limit)
		finish(sync, ARM_LIMIT, "it holds 256 addresses, which is Azure's limit");
	else
		finish(sync, ARM_OK, NULL);
}

static void keep_etag(struct nic_sync *sync, const cJSON *resource)
{
	const char *etag = json_string(resource, "etag", fetch_header(sync->fetch, "ETag"));

	sync->etag = etag ? strdup(etag) : NULL;
}

static void no_nic(struct nic_sync *sync)
{
	const char *subnet = strrchr(sync->plan.subnet_id, '/');

	parse_fail(&sync->result.why, 0, 0, "ARM shows none %s%s",
		   subnet ? "in subnet " : "that is primary", subnet ? subnet + 1 : "");
	finish(sync, ARM_NO_NIC, NULL);
}

static void on_addresses(struct nic_sync *sync, const struct fetch_result *reply, cJSON *body)
{
	const char *name = json_string(sync->instance_nic, "name", "");

	sync->listing = false;
	edit(sync, sync->instance, sync->instance_nic,
	     nic_find_named(json_get(body, "value"), name));
}

static void read_addresses(struct nic_sync *sync)
{
	AUTO(free)
	char *path = text_printf("%s/networkInterfaces?api-version=" INSTANCE_NETWORK_VERSION,
				 sync->plan.resource_id);

	sync->step = on_addresses;
	sync->listing = true;
	if (path)
		call(sync, "GET", path, NULL, NULL);
	else
		finish(sync, ARM_FAILED, "out of memory");
}

static void on_instance(struct nic_sync *sync, const struct fetch_result *reply, cJSON *body)
{
	const cJSON *nics;
	cJSON *nic;

	keep_etag(sync, body);
	sync->instance = cJSON_Duplicate(body, true);
	nics = json_get(sync->instance, INSTANCE_NICS);
	cJSON_ArrayForEach(nic, nics) {
		if (nic_is_wanted(nic, sync->plan.subnet_id, !nics->child->next))
			break;
	}
	sync->instance_nic = nic;
	if (!nic)
		no_nic(sync);
	else if (sync->plan.needs_addresses || has_state(body, "Failed"))
		read_addresses(sync);
	else
		edit(sync, sync->instance, nic, NULL);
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

	if (!nic_is_wanted(body, sync->plan.subnet_id, primary)) {
		read_nic(sync, reference->next);
		return;
	}
	keep_etag(sync, body);
	edit(sync, body, body, body);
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
	cJSON_Delete(sync->instance);
	free(sync->etag);
	free(sync->operation);
	free(sync->path);
	free(sync);
}
