/*
 * The policy engine's state, shared by its files.
 *
 * An atom is a question that some rule asks about a peer. A class is a list of answers, and stands
 * for every address that gives them. A rule set is the policies of a pod in one direction. A cell
 * is the entries in weft_rules for one set and one class.
 *
 * Sets and classes never change, so neither does a cell. Every update is therefore a series of
 * single writes, each of which either changes no verdict or changes it from old to new:
 *
 *   1. A new set's atoms become active. Addresses move to finer classes, each once its cells for
 *      the present sets are written. Those sets do not ask the new questions, so nothing changes.
 *   2. The new set's cells are written, and pods are bound to it.
 *   3. Once no packet can hold the old set's id, its cells go, and classes merge again.
 *
 * If a table fills in 1 or 2, the pod stays bound to its old set, which goes on following its
 * peers. If its peers' labels change along with its rules, it crosses a bridge: see bridge.c.
 *
 * A set that asks about pods is active only while the store has those of every node. Until it does,
 * a pod that wants such a set stays on its old one, and a new pod cannot join.
 */
#pragma once

#include "agent/datapath/policy_tables.h"
#include "lib/policy/decisions.h"
#include "agent/policy/reconcile.h"

#include <uthash.h>
#include <utlist.h>

/* For addresses whose own class does not fit: every rule that denies applies, and no other. */
#define CLASS_QUARANTINE 1

enum atom_kind {
	ATOM_PEERS,	/* is it among a rule's peers? */
	ATOM_PORT,	/* what is its port of this name? */
	ATOM_UNKNOWN,	/* might it be a pod that we know too little about? */
	ATOM_INHERITED, /* what class did the previous agent give it? */
	ATOM_PREVIOUS,	/* what class had it before this pass? Only bridges read this. */
};

/* The pointers are interned, or NULL. */
struct atom_key {
	const struct kube_peer *peers;
	const char *name; /* of the port, or of the namespace that the peers are relative to */
	uint32_t peer_count;
	enum atom_kind kind;
};

struct atom {
	UT_hash_handle hh;
	struct atom_key key;
	uint64_t digest;
	uint32_t references; /* by sets and classes */
	uint32_t users;	     /* active sets; an atom with none is not asked */
	bool fresh;	     /* no set that asks it is bound yet */
	bool moves;	     /* some address changes its answer in this pass */
	bool has_pods, has_nodes, has_networks;
};

VECTOR(atoms, struct atom *);

struct namespace_entry {
	UT_hash_handle hh;
	const char *name;
	const struct kube_namespace *object; /* may be NULL */
	struct atoms atoms; /* the active ones that concern it, as of atoms_version */
	uint64_t atoms_version;
};

struct answer {
	struct atom *atom;
	uint64_t value; /* PORT_ANSWER(), or the id of an earlier class */
};

#define PORT_ANSWER(protocol, port) ((uint64_t)(protocol) << 16 | (port))

struct peer_class {
	UT_hash_handle hh, by_id;
	uint32_t id;
	uint32_t users;
	uint64_t idle_epoch;	     /* when it last lost a user */
	struct peer_class *previous; /* its answer to ATOM_PREVIOUS, of which it is a user */
	size_t count;
	struct answer answers[]; /* those that are not "no", in answer_compare() order */
};

struct set_rule {
	const struct kube_rule *rule;
	struct atom *peers; /* NULL for every peer */
	enum layer layer;
	enum kube_action action;
	bool all_traffic; /* whatever its ports are */
	uint32_t decision;
};

struct entry {
	struct rule_key key;
	uint32_t decision;
};

/* Identifies one part of a set by interned pointers. */
struct set_part {
	const void *what[3];
	uint64_t detail;
};

VECTOR(entries, struct entry);
VECTOR(answers, struct answer);
VECTOR(set_parts, struct set_part);

struct rule_set {
	UT_hash_handle hh, by_id;
	uint32_t id;
	uint32_t users;
	uint64_t idle_epoch;
	bool active;		/* its atoms are asked, and it has a cell for every class */
	struct failure failure; /* why it is not, in this pass */

	struct set_parts parts;
	enum direction direction;
	enum enforcement enforcement;
	struct sources sources; /* holds a reference to each */
	VECTOR(, struct set_rule) rules;
	struct atoms atoms;			  /* sorted by address */
	VECTOR(, struct kube_pod_port) own_ports; /* those that its ingress rules name */
	bool asks_about_pods;
	uint32_t isolation; /* the decision; 0 if no NetworkPolicy applies */

	/* A set that the previous agent wrote, and whose policies are gone, is only its cells. */
	bool inherited;
	struct entries old_cells; /* sorted */

	/* A bridge has no rules of its own, and is a user of its original. */
	struct rule_set *bridge, *original;
};

enum claim_kind {
	CLAIM_NETWORK,
	CLAIM_EXCEPTION,
	CLAIM_BOUNDARY, /* keeps an IPv6 prefix from matching IPv4 in the trie */
};

/* Why a prefix is in the trie. */
struct claim {
	struct atom *atom;
	const struct kube_peer *peer;
	enum claim_kind kind;
};

VECTOR(claims, struct claim);

enum holder_queue {
	QUEUE_NONE,
	QUEUE_DIRTY,
	QUEUE_STUCK, /* its class, or its entry, did not fit */
};

/* What has a class: an address in weft_peers, or a region in weft_prefixes. */
struct holder {
	UT_hash_handle hh;
	struct holder *prev, *next;
	struct ip_prefix prefix;
	struct peer_class *class;     /* NULL without an entry of ours */
	struct peer_class *previous;  /* its class before this pass, while pods are on bridges */
	struct policy_member *member; /* the local sandbox at this address */
	struct claims *claims;	      /* NULL unless it is a region */
	uint32_t old_class;
	uint8_t queue;	    /* enum holder_queue */
	bool has_old_class; /* from the previous agent, for whoever held the address then */
	bool has_old_entry; /* which is still in the table */
	bool verified;	    /* during a repair */
};

struct policy_member {
	struct policy_member *prev, *next;
	struct policy_sandbox sandbox; /* its strings are interned */
	const struct kube_pod *pod;    /* the last that matched, which outlasts its deletion */
	struct rule_set *set[DIRECTION_COUNT];
	struct policy_binding binding;
	struct failure failure; /* why its binding is out of date */
	bool dirty;
	bool joining;
	bool waiting; /* for other nodes' pods, and on an old set until then */
};

struct policies {
	struct store *store;
	struct policy_settings settings;
	struct policy_tables tables;
	bool started;	/* the store has synced, and the kernel's state has been taken over */
	bool changed;	/* the generation has to move */
	uint64_t epoch; /* what fell idle in an earlier one is out of every packet's reach */

	struct policy_member *members;
	struct atom *atoms;
	struct atom *unknown, *inherited, *previous; /* always present */
	uint64_t atoms_version; /* moves when one starts or stops being asked */
	struct namespace_entry *namespaces, any_namespace;
	struct rule_set *sets, *sets_by_id;
	struct peer_class *classes, *classes_by_id;
	struct peer_class *any, *quarantine;
	struct decisions decisions;

	struct holder *addresses, *regions;
	struct holder *dirty, *stuck;
	VECTOR(, struct holder *) movers; /* those with a previous class */
	uint32_t regions_of_length[ADDR_BITS + 1];
	struct failure failure;	     /* the latest */
	struct failure peer_failure; /* why some are stuck */
	uint64_t refusals;
	uint64_t rule_writes;
	uint64_t ticks;
	uint64_t
		refused_until; /* the tick up to which a pod that could not join counts as a need */

	/* The previous agent's rules are left alone until they can be swept all at once. */
	bool unswept;
	struct entries old_rules; /* sorted */
	size_t old_entry_count;	  /* holders with has_old_entry */
	uint64_t old_entry_epoch; /* when that last fell */

	/* Scratch space. */
	struct sources sources;
	struct answers answers;
	struct claims covering;
	struct entries cell;
};

/* ---- atoms.c ---- */

struct atom *atom_get(struct policies *policies, const struct atom_key *key);
void atom_put(struct policies *policies, struct atom *atom);
bool atom_selects(const struct atom *atom, const struct party *party);
int answer_compare(const void *left, const void *right);
bool answers_include(const struct answer *answers, size_t count, const struct atom *atom);

/* ---- namespaces.c ---- */

/* Call these when a namespace has gained or lost a pod, and when its object has changed. */
void namespace_note_pods(struct policies *policies, const char *name);
void namespace_note_object(struct policies *policies, const char *name);
void namespaces_clear(struct policies *policies);

/* Whether some pod there might answer. */
bool atom_concerns(const struct atom *atom, const struct namespace_entry *entry);

/* Includes every active atom that a party might answer. */
const struct atoms *atoms_for(struct policies *policies, const struct party *party);

/* ---- sets.c ---- */

/* The set that a pod needs, active or not, with no new user. NULL if no policy applies. */
struct rule_set *set_for(struct policies *policies, const struct party *subject,
			 enum direction direction);
struct rule_set *set_new_bare(struct policies *policies, uint32_t id);
struct rule_set *set_inherit(struct policies *policies, uint32_t id);
struct rule_set *set_by_id(const struct policies *policies, uint32_t id);

/* An id for a copy of a set, which neither a present set nor the previous agent's rules have. */
uint32_t set_spare_id(const struct policies *policies, uint32_t original);
bool set_asks(const struct rule_set *set, const struct atom *atom);
void set_free(struct policies *policies, struct rule_set *set);

/* Frees those that set_for() has made and nobody has activated. */
void sets_free_inactive(struct policies *policies);

/* ---- compile.c ---- */

/* Replaces `out`. Longer keys come before those that they override. */
void cell_compile(const struct rule_set *set, const struct peer_class *class, struct entries *out);
int entry_compare(const void *left, const void *right);

/* ---- cells.c: the writer of weft_rules ---- */

/* Notes which table refused, for whoever reports it, and returns `error`. */
int tables_refused(struct policies *policies, enum table table, int error);

/* Finds the class, or makes it and writes its cells. It gains no user. */
int class_for(struct policies *policies, const struct answers *answers, struct peer_class **out);
struct peer_class *class_new(struct policies *policies, uint32_t id, const struct answers *answers);
void class_free(struct policies *policies, struct peer_class *class);
void class_erase(struct policies *policies, const struct peer_class *class);

/* All or nothing. */
int set_write(struct policies *policies, const struct rule_set *set);
void set_erase(struct policies *policies, const struct rule_set *set);

/* Fills old_rules from the table. Entries found there are neither written again nor erased. */
int rules_read(struct policies *policies);

/* Deletes those of old_rules that no present set and class accounts for, and empties it. */
void rules_sweep(struct policies *policies);

/* ---- regions.c ---- */

void regions_claim(struct policies *policies, struct atom *atom);
void regions_unclaim(struct policies *policies, const struct atom *atom);

/* Adds to policies->answers what follows from where a prefix lies. */
void regions_answer(struct policies *policies, const struct holder *holder, bool anonymous);

/* ---- holders.c: the writer of weft_peers and weft_prefixes ---- */

enum settle_mode {
	SETTLE_TRY,	    /* what does not fit stays as it is, and is stuck */
	SETTLE_FRESH,	    /* the same, but fails if that leaves a fresh atom unanswered */
	SETTLE_LAST_RESORT, /* what does not fit, and is in a wrong class, is quarantined */
};

struct holder *address_find(const struct policies *policies, const struct ip_addr *addr);

/* These add the holder if need be, and queue it. */
struct holder *address_touch(struct policies *policies, const struct ip_addr *addr);
struct holder *region_touch(struct policies *policies, const struct ip_prefix *prefix);
void holder_touch(struct policies *policies, struct holder *holder);
void holders_touch_stuck(struct policies *policies);

/* Fills policies->answers, and returns whether the holder needs an entry. */
bool holder_answer(struct policies *policies, const struct holder *holder);

/* Gives every queued holder its class. */
int holders_settle(struct policies *policies, enum settle_mode mode);
void holders_clear(struct policies *policies);

/* ---- activate.c ---- */

/* Starts asking a set's atoms, and queues the holders that this may move. */
void set_ask(struct policies *policies, const struct rule_set *set);

void holders_touch_covered(struct policies *policies, const struct atom *atom);

/* Steps 1 and 2 above. On failure the tables mean what they meant before. */
int set_activate(struct policies *policies, struct rule_set *set);

/* Step 3, for what fell idle before this epoch. */
void garbage_collect(struct policies *policies);
bool garbage_exists(const struct policies *policies);

/* ---- bridge.c ---- */

/* These enclose a pass. In between, every dirty member must be bound anew. */
void bridges_enter(struct policies *policies);
void bridges_leave(struct policies *policies);
void bridge_release(struct policies *policies, const struct rule_set *bridge);

/* ---- takeover.c ---- */

/* Reads the kernel's tables, and gives each member the sets that it is bound to there. */
int takeover_begin(struct policies *policies);
bool takeover_can_sweep(const struct policies *policies);

/* ---- remote.c: the need for other nodes' pods ---- */

bool set_lacks_pods(const struct policies *policies, const struct rule_set *set);

/* Each of these declares a need if its answer is yes. */
bool remote_delays_takeover(struct policies *policies);
bool remote_delays_join(struct policies *policies, const struct policy_member *member);

/* These enclose an update: they queue the members that can stop waiting, and declare the need. */
void remote_wake_members(struct policies *policies);
void remote_declare(struct policies *policies);

/* ---- engine.c ---- */

struct party member_party(const struct policies *policies, const struct policy_member *member);

/* The set that it should be bound to, as set_for() gives it. */
struct rule_set *member_wants(struct policies *policies, const struct policy_member *member,
			      enum direction direction);

/* Binds it to a copy of its set, and leaves member->set as it is. */
int member_bind_copy(struct policies *policies, struct policy_member *member,
		     enum direction direction, uint32_t id);

/* ---- changes.c ---- */

void changes_note(void *context, const struct kube_object *old, const struct kube_object *new);

/* Takes the member's Pod from the store, if it is there. Returns whether that is news. */
bool member_refresh(const struct policies *policies, struct policy_member *member);
void addresses_touch(struct policies *policies, const struct ip_addr addr[FAMILY_COUNT]);
void member_touch(struct policies *policies, struct policy_member *member);
