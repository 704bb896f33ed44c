/*
 * The state of the policy reconciler, and the functions that its files share.
 *
 * lib/policy says what the tables should hold. Each local pod (a member) needs a rule set in each
 * direction. Each address or prefix (a peer) needs the class of the selectors that it matches.
 * weft_rules needs a block of entries for each set and class.
 *
 * Sets and classes never change, so neither does a block. Every update is therefore a series of
 * single writes, each of which either changes no verdict or changes it from old to new. The
 * reconciler goes round these phases, and can stop at its deadline anywhere in them:
 *
 *	plan	  Work out the new sets of the members that a change concerns.	members.c
 *	scan	  Activate their selectors, and queue the peers that may match.	scan.c
 *	classify  Move each queued peer to its class, once that class has its	peers.c
 *		  blocks. Old sets ignore new selectors, so these change nothing.
 *	write	  Write the blocks of the new sets, which no packet reads yet.	sets.c
 *	bind	  Point members at the sets that are complete.			binding.c
 *	collect	  Delete what is unused, once no packet can hold its id.	garbage.c
 *
 * Write and collect get one time slice in each round, so a large set delays only its own pods and
 * those that binding.c ties to them. If a table is full, a pod stays on its old set, whose peers
 * are still kept up to date. A pod also stays there if its new set selects pods and the store does
 * not yet have every node's pods.
 *
 * Functions that take a deadline return RECONCILE_MORE if it came first, and must be called again.
 */
#pragma once

#include <utlist.h>

#include "agent/policy/reconcile.h"
#include "agent/policy/rule_table.h"
#include "lib/policy/classify.h"
#include "lib/policy/digest.h"
#include "lib/policy/names/variants.h"

struct failure {
	int error;	  /* 0 if all is well */
	enum table table; /* the table that refused the write */
};

struct peer_class {
	struct hash_node by_id, by_matches;
	struct peer_class *prev, *next;
	uint32_t id;
	uint32_t users;
	uint64_t idle_epoch; /* when it last lost a user */
	struct matches matches;
};

enum set_state {
	SET_NEW,       /* its selectors are not in use yet */
	SET_SCANNING,  /* some peers have yet to be tested against them */
	SET_RESERVING, /* blocks are compiled, to see whether they all fit */
	SET_WRITING,
	SET_COMPLETE, /* it has a block for every class, and gets one for each new class */
	SET_FAILED,
};

/* A rule set, and how far it has got into the kernel. */
struct installed_set {
	struct installed_set *prev, *next;
	struct rule_set rules;
	struct set_names names;
	uint32_t id;
	uint32_t users;	  /* members that are bound to it, or are going to be */
	uint32_t leavers; /* members that are bound to it, and may be about to change sets */
	uint64_t idle_epoch;

	enum set_state state;
	struct failure failure;
	bool lacks_blocks; /* it was in force at the start, and its entries could not be put back */
	struct peer_class *last_class; /* the last class reserved or written, or NULL */
	uint32_t slices;	       /* time slices spent on writing it */

	/* While it is pinned (see peers.c), no member is given this set. */
	struct peer_selector *pin;
	ARRAY(, struct peer_class *) pinned_classes; /* it is a user of each */

	/* A bridge has no rules. It is a user of two sets, and passes what both of them pass. */
	struct installed_set *bridged[2];

	/* A set of the previous agent whose rules are not known is only its entries. */
	bool inherited;
	struct rule_entries old_entries;
};

enum peer_queue {
	QUEUE_NONE,
	QUEUE_DIRTY,
	QUEUE_STUCK, /* its class, or its entry, did not fit */
};

/* An address in weft_peers, or a prefix in weft_prefixes. */
struct peer {
	struct hash_node node;
	struct peer *prev, *next;
	struct peer *queue_prev, *queue_next;
	struct peer_class *class;     /* NULL without an entry of ours */
	struct policy_member *member; /* the local sandbox at this address */
	struct peer *guard;	      /* the prefix that is quarantined on its behalf */
	uint32_t guarded;	      /* peers whose guard it is */
	struct ip_prefix prefix;
	uint32_t old_class;
	uint8_t queue;	      /* enum peer_queue */
	uint8_t seen_in_pass; /* the last verification that knew its entry to be right */
	bool is_prefix;
	bool has_old_class; /* from the previous agent, for whoever had the address then */
	bool has_old_entry; /* the previous agent's entry is still in the table */
	bool has_new_owner; /* its owner or labels changed after this agent read the tables */
	bool changed_hands; /* a local sandbox came or went, which every set must see at once */
};

struct policy_member {
	struct policy_member *prev, *next;
	struct policy_sandbox sandbox; /* its strings are interned */
	const struct kube_pod *pod;    /* its Pod as last seen, kept after the Pod is deleted */
	struct policy_binding binding;
	struct installed_set *set[DIRECTION_COUNT];
	struct installed_set *interim[DIRECTION_COUNT]; /* in its binding, on the way to the plan */
	bool leaving[DIRECTION_COUNT];			/* it counts among that set's leavers */
	struct failure failure;				/* why its binding is out of date */
	unsigned int waiting; /* a bit for each direction that waits for other nodes' pods */
	bool dirty;	      /* it needs a new plan, once any present one is done */
	bool edited_late;     /* a policy of its has changed since the snapshot was taken */
	bool has_references;  /* its rules depend on objects of RESOLVED_KINDS */
	bool settled;	      /* a plan has been carried out for its present labels */

	uint64_t pass; /* of planning: the latest carried out, or begun when it asked to join */

	bool has_plan;
	struct {
		uint64_t pass;
		struct installed_set *set[DIRECTION_COUNT];
		struct failure failure;
		struct installed_set *bridge;
		unsigned int waiting;
	} plan;

	/* A candidate has asked to join. It has no addresses, and is forgotten at this tick. */
	uint64_t candidate_until;
};

ARRAY(selectors, struct peer_selector *);

struct scan {
	struct selectors selectors; /* holds a reference to each */
	size_t next_selector;
	bool pods, nodes, networks, retired, everyone; /* what is left to look for */
	size_t namespaces_left;
	struct peer *next_peer;
};

struct garbage {
	uint64_t epoch;	 /* rises with each grace period that is waited for */
	uint64_t period; /* from grace_begin(); 0 once its garbage has been collected */
	bool due;
	bool table_refused;	     /* in this round */
	unsigned int reclaim_cycles; /* collections to go before what failed is tried again */
	unsigned int reclaims_left;  /* until the next tick */
};

struct verification {
	enum {
		VERIFY_RULES,
		VERIFY_PREFIXES,
		VERIFY_ADDRESSES,
		VERIFY_MISSING
	} stage;
	uint8_t pass;
	struct table_cursor cursor;
	struct peer *next_peer;
	unsigned int repaired; /* a bit for each enum table */
};

struct policies {
	struct store *store;
	struct policy_settings settings;
	struct policy_tables tables;
	struct policy_waker waker;
	bool started;	  /* the store has synced, and the kernel's tables have been read */
	bool taking_over; /* this is the first round */
	bool in_force;	  /* every pod from before the start has had its rules applied */
	unsigned int phase;
	uint64_t ticks;
	uint64_t join_ns; /* spent on behalf of joining pods since the last step */
	bool joining;	  /* the phases are running on their behalf */

	bool planning;	     /* the plan phase was interrupted */
	bool plans_wait;     /* in this round, for outdated ones to be carried out */
	uint64_t passes;     /* of that phase */
	unsigned int edited; /* a bit for each direction, since every member was last settled */
	bool has_snapshot;
	struct policy_snapshot snapshot; /* as at the start of that phase, with references */

	struct classifier classifier;
	struct decisions decisions;
	struct rule_table rule_table;

	struct hash_index automata;
	bool automata_freed; /* so weft_patterns may have chunks that nobody needs */
	struct table_cursor automata_cursor;

	struct policy_member *members, *next_to_plan;
	struct installed_set *sets;
	uint32_t leavers, pins; /* of all sets */
	uint32_t pins_made;
	struct peer_selector *inherited;
	bool old_entries_cover_owners; /* the previous agent wrote one for each node that it knew */
	bool inherited_sets_stay;
	struct selectors unscanned; /* references to selectors that are newly used or unused */
	struct scan scan;

	struct peer_class *classes, *any, *quarantine, *host;
	struct hash_index classes_by_id, classes_by_matches;
	struct peer_class *new_class; /* whose blocks are being written */
	struct installed_set *new_class_next_set;

	struct peer *peers, *dirty, *stuck;
	struct hash_index addresses, prefixes;
	uint32_t prefixes_of_length[ADDR_BITS + 1];
	size_t old_entry_count;	  /* peers with has_old_entry */
	uint64_t old_entry_epoch; /* the garbage epoch in which that count last fell */

	struct failure failure;	     /* the latest */
	struct failure peer_failure; /* why some are stuck */
	bool retry_due;		     /* they go back into the queue once this round has planned */
	struct garbage garbage;
	struct verification verification;
};

/* Notes which table refused a write, for whoever reports it, and returns `error`. */
static inline int table_refused(struct policies *policies, enum table table, int error)
{
	policies->garbage.table_refused = true;
	policies->failure = (struct failure){ error, table };
	return error;
}

/* Each file below uses only those before it. */

/* ---- automata.c ---- */

/* Both accept the id 0. */
void automaton_get(struct policies *policies, uint32_t id);
void automaton_put(struct policies *policies, uint32_t id);

/* Compiles and writes the set's automaton, if it has one and that has not been done. */
int automaton_write(struct policies *policies, const struct installed_set *set,
		    uint64_t deadline_ns);
int automata_sweep(struct policies *policies, uint64_t deadline_ns);

/* Returns whether it had to repair something, or a negative errno. */
int automata_verify(const struct policies *policies);

/* ---- classes.c ---- */

struct peer_class *class_new(struct policies *policies, uint32_t id, const struct matches *matches);
void class_free(struct policies *policies, struct peer_class *class);
void class_put(struct policies *policies, struct peer_class *class);

/* Finds the class, or makes it and writes its blocks. It gains no user. */
int class_for(struct policies *policies, const struct matches *matches, uint64_t deadline_ns,
	      struct peer_class **out);

/* Goes on writing policies->new_class, if there is one. A failure frees it. */
int class_finish(struct policies *policies, uint64_t deadline_ns);

/* Both compile the block unless it is reserved already. */
int block_reserve(struct policies *policies, const struct installed_set *set,
		  const struct peer_class *class);
int block_write(struct policies *policies, const struct installed_set *set,
		const struct peer_class *class, uint64_t deadline_ns);

/* ---- sets.c ---- */

/* Finds or makes the set that a pod needs, with no new user. NULL if no policy applies. */
struct installed_set *set_for(struct policies *policies, const struct policy_settings *settings,
			      const struct ip_owner *subject, enum direction direction);
struct installed_set *set_inherit(struct policies *policies, uint32_t id);
struct installed_set *set_by_id(const struct policies *policies, uint32_t id);
struct installed_set *set_bridge(struct policies *policies, struct installed_set *from,
				 struct installed_set *to);

/* Replaces a reference to a set. Either may be NULL. */
void set_assign(struct policies *policies, struct installed_set **slot, struct installed_set *set);
void set_free(struct policies *policies, struct installed_set *set);

/* Frees those without users that are new or have failed. */
void sets_free_abandoned(struct policies *policies);

/* Whether the set selects pods while the store has only this node's pods. Accepts NULL. */
bool set_lacks_pods(const struct policies *policies, const struct installed_set *set);

/* Puts a new set's selectors to use. After their scan, sets_end_scan() lets it be written. */
void set_start(struct policies *policies, struct installed_set *set);
void sets_end_scan(struct policies *policies);
int sets_write(struct policies *policies, uint64_t deadline_ns);

/* Returns the match by which the set goes on seeing an address as one of this class. */
struct match set_pin(struct policies *policies, struct installed_set *set,
		     struct peer_class *class);
void set_unpin(struct policies *policies, struct installed_set *set);

/* ---- members.c ---- */

struct policy_member *member_new(struct policies *policies, const struct policy_sandbox *sandbox);
void member_free(struct policies *policies, struct policy_member *member);
struct ip_owner member_owner(const struct policies *policies, const struct policy_member *member);

/* Takes the member's Pod from the store, if it is there. Returns whether it differs. */
bool member_refresh(const struct policies *policies, struct policy_member *member);

/* Whether both exist, and are equal in all that selectors read. */
bool pods_look_alike(const struct kube_pod *a, const struct kube_pod *b);

/* Whether the labels that chose its policies have gone with their objects. */
bool member_lost_labels(const struct policies *policies, const struct policy_member *member);

/* The set that it should be bound to, as set_for() gives it. */
struct installed_set *member_wants(struct policies *policies, const struct policy_member *member,
				   enum direction direction);

/* Asks for a new plan after the present one. member_replan() drops the present one. */
void member_mark(struct policies *policies, struct policy_member *member);
void member_replan(struct policies *policies, struct policy_member *member);

/* The same as member_mark(), for when no more than its policies have changed. */
void member_edited(struct policies *policies, struct policy_member *member);

/* Plans are made from the store again. */
void snapshot_drop(struct policies *policies);

/* Asks for a new plan for each member that is bound to the set, or is going to be. */
void members_evict(struct policies *policies, const struct installed_set *set);

int members_plan(struct policies *policies, uint64_t deadline_ns);

/* Whether it must be planned again before any member may open something. */
bool member_lost_plan(const struct policy_member *member);
bool members_are_settled(const struct policies *policies);

/* Whether some running pod that is bound to the set could be given another. */
bool members_can_leave(const struct policies *policies, const struct installed_set *set);
bool members_may_have_sets(const struct policies *policies, enum direction direction);

/* The first carries out the member's plan. The second is a step on the way. */
void member_bind(struct policies *policies, struct policy_member *member);
void member_bind_interim(struct policies *policies, struct policy_member *member,
			 struct installed_set *ingress, struct installed_set *egress);

/* ---- binding.c ---- */

int members_bind(struct policies *policies, uint64_t deadline_ns);

/* Whether a running pod has yet to close a connection that the candidate's sets may open. */
bool candidate_is_entangled(const struct policies *policies, const struct policy_member *candidate);

/* ---- peers.c ---- */

struct peer *address_find(const struct policies *policies, const struct ip_addr *addr);
struct peer *prefix_find(const struct policies *policies, const struct ip_prefix *prefix);

/* These add the peer if need be, and queue it. */
struct peer *address_mark(struct policies *policies, const struct ip_addr *addr);
void addresses_mark(struct policies *policies, const struct ip_addr addr[FAMILY_COUNT]);
struct peer *prefix_mark(struct policies *policies, const struct ip_prefix *prefix);
void peer_mark(struct policies *policies, struct peer *peer);

/* Queues an address that has another owner, or whose owner has other labels. */
struct peer *address_changed(struct policies *policies, const struct ip_addr *addr);

/* The class that the previous agent's tables gave it, by its own entry or by a prefix's. */
uint32_t peer_old_class(const struct policies *policies, const struct peer *peer);

/* Takes one off the prefix's count of guarded peers. The last ends its quarantine. */
void guard_release(struct policies *policies, struct peer *guard);

/* Writes the peer's entry for a class, or removes it if that is NULL. */
int peer_write(struct policies *policies, struct peer *peer, const struct peer_class *class);

/* Gives a queued peer its class, or leaves it stuck. It may free one that is not a member's. */
int peer_classify(struct policies *policies, struct peer *peer, uint64_t deadline_ns);
int peers_classify(struct policies *policies, uint64_t deadline_ns);
void peers_clear(struct policies *policies);

/* ---- scan.c ---- */

int scan_step(struct policies *policies, uint64_t deadline_ns);

/* Queues the addresses of every node. */
void nodes_mark(struct policies *policies);

/* For when every peer that the scan has queued has its class. */
void scan_end(struct policies *policies);

/* Follows a change of a Node's pod ranges. Either may be NULL. */
void scan_pod_ranges(struct policies *policies, const struct kube_node *old,
		     const struct kube_node *new);

/* ---- changes.c ---- */

void changes_note(void *context, const struct kube_object *old, const struct kube_object *new);

/* ---- takeover.c ---- */

/* Whether the previous agent's tables cannot be taken over without other nodes' pods. */
bool takeover_must_wait(struct policies *policies);

/* Reads the kernel's tables, and gives each member the sets that it is bound to there. */
int takeover_begin(struct policies *policies);

/* For when every peer has had its turn to be classified. */
void takeover_end(struct policies *policies);

/* For when a pod could not leave an inherited set. */
void takeover_guard_inherited(struct policies *policies);

/* ---- garbage.c ---- */

bool garbage_exists(const struct policies *policies);
bool garbage_has_work(const struct policies *policies);
int garbage_step(struct policies *policies, uint64_t deadline_ns);
void failures_retry(struct policies *policies);

/* ---- reconcile.c ---- */

/* Runs the phases until the round ends. */
int round_run(struct policies *policies, uint64_t deadline_ns);
void policies_wake(void *context);
void failure_describe(const struct policies *policies, const struct failure *failure,
		      char out[POLICY_ERROR_MAX]);
