/* The state of the encryption module, which its files share. module.c describes the whole. */
#pragma once

#include "agent/core/reconciler.h"
#include "agent/fabric/encryption/plan.h"
#include "agent/fabric/route_table.h"
#include "lib/base/listener.h"

/* The addresses of a node that has left, which may still be its pods'. */
struct departure {
	char *addresses;
	uint64_t until_ms;
};

struct machines {
	struct event *timer; /* NULL unless there are unknown addresses to vouch for */
	struct table_cursor cursor;
	uint64_t drops; /* as last seen */
	bool must_review;
	int error;
	ARRAY(, struct departure) departed;
};

struct encryption {
	struct agent *agent;
	struct reconciler *reconciler;
	struct event *timer;
	struct listener routes_listener;
	struct device_context context;
	struct device devices[WIREGUARD_SLOTS];
	unsigned int current; /* the slot of the newer key */
	bool required;	      /* cleartext is neither sent nor accepted */
	bool synced;	      /* the store has been read */

	/* A pass checks the devices if asked, plans, writes the peers, and then writes the table.
	 */
	bool must_check, must_plan, must_write_peers;
	bool must_retry_handshakes;
	bool must_plan_all; /* and not only for the nodes in `changed` */
	ARRAY(, char *) changed;
	bool had_gateways;
	uint64_t plans; /* of the whole cluster */
	bool planned;	/* the next two describe the cluster */
	struct members members;
	struct wireguard_peers peers;
	struct route_table table;
	struct machines machines;
	char problem[DEVICE_ERROR_SIZE]; /* why the last pass failed */
	unsigned int poll_ms;		 /* between looks at the handshakes, while any is awaited */

	uint64_t unused_since_ms; /* since when the retiring devices have been unneeded, or 0 */
	uint64_t received_bytes;  /* by the devices, after encryption was turned off */
	uint64_t rotations;

	/* The node's own Lease. */
	bool published; /* the store has it as it should be, or has none as it should */
	bool has_been_ready;
	bool writing;
	unsigned int backoff_ms;
	uint64_t not_before_ms;
	char publish_error[DEVICE_ERROR_SIZE];
};

#define POLL_MAX_MS 5000

/* Whether the devices have been watched for long enough that a handshake should have happened. */
static inline bool handshakes_are_overdue(const struct encryption *encryption)
{
	return encryption->poll_ms == POLL_MAX_MS;
}

static inline bool member_is_silent(const struct member *member)
{
	return !member->fault && !member->knows_key && !member->old_handshake_s;
}

static inline bool has_device(const struct encryption *encryption)
{
	return encryption->devices[0].created_s || encryption->devices[1].created_s;
}

/* ---- pass.c ---- */

/* The reconciler's step, and two parts of it that a starting agent needs at once. */
int pass_step(void *context, uint64_t deadline_ns);
int pass_check_devices(struct encryption *encryption);
int pass_plan_table(struct encryption *encryption);

/* Empties `changed`. */
void pass_forget_changes(struct encryption *encryption);

/* ---- machines.c ---- */

void machines_start(struct encryption *encryption);
void machines_stop(struct machines *machines);

/* Takes the key Lease, or NULL, of a Node that has been deleted; or a deleted Lease. */
void machines_note_departure(struct machines *machines, const struct kube_lease *lease);

/* ---- publish.c ---- */

const char *leases_namespace(const struct agent *agent);

/* Sets `published`, and starts to write or delete the Lease if that is false. */
void publish_lease(struct encryption *encryption);

/* ---- rotation.c. Times are Unix times. ---- */

/* When the current key must be replaced, or INT64_MAX. */
int64_t rotation_due_s(const struct encryption *encryption);

/* Starts or finishes a rotation if it is time. Returns 1 if it did, 0, or a negative errno. */
int rotation_advance(struct encryption *encryption, int64_t now_s);

/* The nodes that the previous key is still kept for. */
size_t rotation_awaited(const struct encryption *encryption, int64_t now_s);

static inline bool rotation_is_under_way(const struct encryption *encryption)
{
	return encryption->devices[!encryption->current].created_s;
}

/* ---- report.c ---- */

void encryption_status(struct agent *agent, struct status *status);
void encryption_metrics(struct agent *agent, struct metrics *metrics);
