/* What the files of the endpoint module share. Functions return 0 or a negative errno. */
#pragma once

#include <limits.h>

#include "agent/core/api.h"
#include "agent/core/reconciler.h"
#include "agent/datapath/datapath.h"
#include "agent/endpoint/record.h"
#include "lib/base/hash_index.h"
#include "lib/http/metrics.h"
#include "lib/linux/netlink.h"

enum sandbox_state {
	SANDBOX_CONNECTED,

	/*
	 * It was restored without its entries in weft_endpoints, so its rule sets are unknown. It
	 * keeps its addresses, and its link is left as it is until policy can be applied. The agent
	 * is not ready meanwhile, so programs that still know the pod are not replaced.
	 */
	SANDBOX_WAITING,

	/* Another node has its block. It holds nothing, and is kept to be reported until DEL. */
	SANDBOX_DISCONNECTED,
};

/* What the next step is to do for a sandbox. */
enum sandbox_task {
	TASK_REVIEW = 1 << 0, /* disconnect it if its address is lost, or connect it if it waits */
	TASK_REPAIR = 1 << 1,
	TASK_RENEW_ROUTES = 1 << 2,
};

struct sandbox {
	struct endpoint endpoint; /* first: the public functions convert between the two */
	enum sandbox_state state;
	struct endpoints *owner;
	struct policy_member *member;
	unsigned int tasks; /* enum sandbox_task */
	bool unverified;    /* the current verification has yet to reach it */
	int connect_error;  /* of the last attempt to connect it while it waits */
	int logged_error;
	struct sandbox *prev, *next;
	struct hash_node by_ifindex;
	struct sandbox_addr {
		struct sandbox *sandbox;
		struct ip_addr addr;
		struct hash_node node;
	} by_addr[FAMILY_COUNT];
};

enum add_result {
	ADD_OK,
	ADD_TRY_AGAIN,
	ADD_POOL_FULL,
	ADD_FAILED,
	ADD_RESULT_COUNT,
};

struct endpoints {
	struct agent *agent;
	struct netlink *netlink;
	char record_dir[PATH_MAX];

	struct sandbox *sandboxes; /* oldest first */
	struct hash_index by_ifindex;
	struct hash_index by_addr; /* of those that are not disconnected */
	struct endpoint_observer *observers;

	struct pending_add *pending; /* oldest first */
	struct reconciler *reconciler;
	struct event *retry;	    /* has the waiting sandboxes reviewed again */
	struct table_cursor cursor; /* of the verification, in weft_endpoints */
	bool pruned_any;	    /* during that verification */
	struct listener ipam_listener;
	uint64_t reclaimed_ms; /* when an ADD last looked for leaks */
	struct {
		bool found;
		uint64_t until_ms;
		size_t leases;
	} misplaced; /* the last answer of misplaced_backend_exists() */
	size_t unmanaged_reported;

	uint64_t adds[ADD_RESULT_COUNT];
	struct histogram add_seconds;
	uint64_t removals;
};

/* ---- registry.c ---- */

/* Moves the endpoint into a new sandbox, which is listed but has no addresses indexed yet. */
struct sandbox *sandbox_register(struct endpoints *endpoints, struct endpoint *endpoint);
void sandbox_index_addrs(struct sandbox *sandbox);
void sandbox_unindex_addrs(struct sandbox *sandbox);

/* Frees it, and touches nothing outside this module. */
void sandbox_unregister(struct sandbox *sandbox);

/* These find disconnected ones too. */
struct sandbox *sandbox_by_name(const struct endpoints *endpoints, const char *host_interface);
struct sandbox *sandbox_by_ifindex(const struct endpoints *endpoints, uint32_t ifindex);

/* Both ask for a step. */
void sandbox_mark(struct sandbox *sandbox, enum sandbox_task task);
void sandboxes_mark(struct endpoints *endpoints, enum sandbox_task task);

void sandbox_announce(const struct sandbox *sandbox, enum endpoint_change change);

/* For messages: NAMESPACE/NAME, or else the link's name. */
#define SANDBOX_NAME_SIZE 520
char *sandbox_name_format(char out[SANDBOX_NAME_SIZE], const struct endpoint *endpoint);
#define sandbox_name(endpoint) sandbox_name_format((char[SANDBOX_NAME_SIZE]){ 0 }, endpoint)

/* ---- wiring.c: the kernel's side of a sandbox ---- */

#define WHY_SIZE 768

/* Whether the link is the host end of a sandbox's veth, going by its kind and name. */
bool wiring_is_ours(const struct link_info *link);

/* -ENODEV once the link has gone, even if another has its ifindex. */
int wiring_get_link(struct endpoints *endpoints, const struct endpoint *endpoint,
		    struct link_info *out);

/*
 * Writes the entries and attaches the programs, and only then brings up the link and its routes.
 * An mtu of 0 keeps the link's.
 */
int wiring_connect(struct sandbox *sandbox, uint32_t mtu, char why[WHY_SIZE]);

/* Writes the value to the sandbox's entries, and keeps it. */
int wiring_write_entries(struct sandbox *sandbox, const struct endpoint_value *value);

void wiring_remove_entries(struct sandbox *sandbox);

/* Removes the entries, and takes the link down, with its routes, if it is still there. */
void wiring_disconnect(struct sandbox *sandbox);

/*
 * Puts back whatever a connected sandbox has lost, and counts it. -ENODEV if its link has gone.
 * Any other failure is described in why.
 */
int wiring_repair(struct sandbox *sandbox, char why[WHY_SIZE]);

/* Writes the host's routes again, as when their source address has changed. */
void wiring_renew_routes(struct sandbox *sandbox);

/* Visits weft_endpoints. It removes an entry that no connected sandbox has, and sets pruned_any. */
int wiring_prune_entry(const void *key, const void *value, void *context);

/* ---- lifecycle.c ---- */

/*
 * Applies policy and wires a registered sandbox that has addresses. On failure it has no entries
 * and no policy, and its link may be up.
 */
int sandbox_connect(struct sandbox *sandbox, uint32_t mtu, char why[WHY_SIZE]);

/* Hands a restored sandbox, whose value is what the kernel holds, back to policy. */
int sandbox_resume(struct sandbox *sandbox);

/* Releases all that it holds, deletes its record, and frees it. */
void sandbox_remove(struct sandbox *sandbox);

/* Does the sandboxes' tasks until the deadline, and returns whether any are left. */
bool sandboxes_step(struct endpoints *endpoints, uint64_t deadline_ns);

/* Repairs a sandbox, or removes it if its link has gone. Returns wiring_repair()'s result. */
int sandbox_verify(struct sandbox *sandbox, char why[WHY_SIZE]);

/* Removes the sandboxes whose links have gone unannounced. */
void sandboxes_reclaim(struct endpoints *endpoints);

/* Keeps the flags and records of a Pod's sandboxes in step with it. */
void sandboxes_follow_pod(struct endpoints *endpoints, const struct kube_pod *pod);

/* ---- restore.c ---- */

/* Restores an earlier agent's sandboxes, and removes what is left of those that are gone. */
int sandboxes_restore(struct endpoints *endpoints);

/* ---- adopt.c: sandboxes whose records are lost ---- */

/* Reads what the kernel knows of a link's sandbox. -ENOENT for an unfinished ADD. */
int adopt_from_kernel(struct endpoints *endpoints, const struct link_info *link,
		      struct endpoint *out);

/* Once the store has a rebuilt sandbox's Pod, gives it its host ports, labels and a record. */
void adopt_complete(struct sandbox *sandbox);

/* Why a waiting sandbox cannot be connected safely, or NULL. The store must have synced. */
const char *adopt_obstacle(const struct sandbox *sandbox);

/* ---- add.c ---- */

void add_handle(struct api_request *request, void *context);

/* Has every pending ADD tried again. */
void add_mark_all(struct endpoints *endpoints);

/* Takes marked ADDs as far as they can go, until the deadline. Returns whether any are left. */
bool add_step(struct endpoints *endpoints, uint64_t deadline_ns);

/* ---- pods.c: what Pod objects say about sandboxes and addresses ---- */

/* Whether the endpoint is a sandbox of this Pod, by name and UID. */
bool pods_match(const struct endpoint *endpoint, const struct kube_pod *pod);

/* The flags under POD_FLAGS that the Pod asks for. It may be NULL. */
#define POD_FLAGS ENDPOINT_NO_SERVICES
uint16_t pods_flags(const struct kube_pod *pod);

/* Raises Events for what the Pod asks of its network and will not get. */
void pods_warn(const struct endpoints *endpoints, const struct kube_pod *pod);

/* The context of pods_standing(), which is a struct addr_judge's function. */
struct applicant {
	const struct endpoints *endpoints;
	const struct endpoint *endpoint; /* that needs an address; may be NULL */
};

enum addr_standing pods_standing(const struct ip_addr *addr, void *context);

/* This node's running pods that something else wired. Pass NULL to start. */
const struct kube_pod *pods_next_unmanaged(const struct endpoints *endpoints,
					   const struct kube_pod *previous);

/* ---- report.c ---- */

void report_handle_list(struct api_request *request, void *context);
void report_status(struct agent *agent, struct status *status);
void report_metrics(struct agent *agent, struct metrics *metrics);

/* Logs, and raises an Event, when the number of unmanaged pods has grown. */
void report_unmanaged(void *context);
