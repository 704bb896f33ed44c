/* What the files of the endpoint module share. Functions return 0 or a negative errno. */
#pragma once

#include <limits.h>
#include <uthash.h>

#include "agent/core/agent.h"
#include "agent/core/api.h"
#include "lib/http/metrics.h"
#include "agent/endpoint/record.h"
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

struct sandbox {
	struct endpoint endpoint; /* first: the public functions convert between the two */
	enum sandbox_state state;
	struct endpoints *owner;
	struct policy_member *member;
	int logged_error; /* why it last could not stop waiting */
	struct sandbox *prev, *next;
	UT_hash_handle by_ifindex;
	struct sandbox_addr {
		struct sandbox *sandbox;
		struct ip_addr addr;
		UT_hash_handle hh;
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
	struct sandbox *by_ifindex;
	struct sandbox_addr *by_addr; /* of those that are not disconnected */
	struct endpoint_observer *observers;

	struct pending_add *pending; /* oldest first */
	struct event *advance;	     /* does the work that waits for a block, a sync or time */
	struct ipam_observer ipam_observer;
	uint64_t reclaimed_ms; /* when an ADD last looked for leaks */
	size_t unmanaged_reported;

	uint64_t adds[ADD_RESULT_COUNT];
	struct histogram add_seconds;
	uint64_t removals;
};

/* ---- registry.c ---- */

/* Takes over what the endpoint holds. The sandbox is listed, but has no addresses indexed yet. */
struct sandbox *sandbox_register(struct endpoints *endpoints, struct endpoint *endpoint);
void sandbox_index_addrs(struct sandbox *sandbox);
void sandbox_unindex_addrs(struct sandbox *sandbox);

/* Frees it, and touches nothing outside this module. */
void sandbox_unregister(struct sandbox *sandbox);

/* These find disconnected ones too. */
struct sandbox *sandbox_by_name(const struct endpoints *endpoints, const char *host_interface);
struct sandbox *sandbox_by_ifindex(const struct endpoints *endpoints, uint32_t ifindex);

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

/* Entries, then programs, and only then the link and its routes. mtu is 0 to keep the link's. */
int wiring_connect(struct sandbox *sandbox, uint32_t mtu, char why[WHY_SIZE]);

/* Writes value to the sandbox's entries, and keeps it. The caller moves the generation. */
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

/* Removes the entries that no connected sandbox has. Returns how many, or an error. */
int wiring_prune_entries(struct endpoints *endpoints);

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

/* Cuts off the sandboxes whose block another node has won. */
void sandboxes_disconnect_lost(struct endpoints *endpoints);

/* Connects the waiting sandboxes that can be, and keeps the agent unready while others wait. */
void sandboxes_connect_waiting(struct endpoints *endpoints);

/* Repairs a sandbox, or removes it if its link has gone. Returns wiring_repair()'s result. */
int sandbox_verify(struct sandbox *sandbox, char why[WHY_SIZE]);

/* Removes the sandboxes whose links have gone unannounced. */
void sandboxes_reclaim(struct endpoints *endpoints);

/* ---- restore.c ---- */

/* Takes up an earlier agent's sandboxes, and removes what is left of those that are gone. */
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

/* Takes each waiting ADD as far as it can go. */
void add_advance(struct endpoints *endpoints);

/* ---- module.c ---- */

/* Has the waiting ADDs and sandboxes tried again in a moment. */
void endpoints_retry_soon(struct endpoints *endpoints);

/* ---- pods.c: what Pod objects say about sandboxes and addresses ---- */

struct kube_pod;

/* The store's Pod for this very sandbox, or NULL. */
const struct kube_pod *pods_find(const struct endpoints *endpoints,
				 const struct endpoint *endpoint);

/* The flags under POD_FLAGS that the Pod asks for. It may be NULL. */
#define POD_FLAGS ENDPOINT_NO_SERVICES
uint16_t pods_flags(const struct kube_pod *pod);

/* Raises Events for what the Pod asks of its network and will not get. */
void pods_warn(const struct endpoints *endpoints, const struct kube_pod *pod);

/* Keeps the flags and records of a Pod's sandboxes in step with it. */
void pods_follow(struct endpoints *endpoints, const struct kube_pod *pod);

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
