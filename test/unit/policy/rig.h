/*
 * The policy reconciler over a model of the kernel's tables, which can fill up or stop taking
 * writes, and which judges packets by the lookup that weft/policy.h specifies. Every step is given
 * a deadline that has passed, so the reconciler stops and resumes wherever it can.
 */
#pragma once

#include "agent/policy/reconcile.h"

#define RIG_PODS 4
#define RIG_LENGTH_SLOTS 16381

struct rig_entry;

struct rig_pod {
	struct rig *rig;
	struct policy_sandbox sandbox;
	struct policy_member *member; /* NULL for a free slot */
	struct policy_binding binding;
	char namespace[32], name[32];
};

struct rig {
	struct store *store;
	struct policies *policies; /* NULL while the agent is down */
	struct policy_settings settings;
	struct ip_prefix pod_ranges[FAMILY_COUNT]; /* 10.244.0.0/16 and fd00:244::/56 */
	struct rig_pod pods[RIG_PODS];

	struct rig_entry *entries[TABLE_COUNT];
	struct hash_index index[TABLE_COUNT];
	/* By a hash of set, class and protocol: a bit for each length of rule ever written. */
	uint32_t rule_lengths[RIG_LENGTH_SLOTS];
	uint32_t capacity[TABLE_COUNT];
	unsigned int writes, reads;
	unsigned int dies_at; /* no write is taken from this one on; 0 for never */

	bool marked;
	bool paused; /* only rig_step() runs the reconciler; otherwise every call here does */
	bool packets_linger; /* no grace period ends */
	uint64_t graces_begun, graces_passed;

	/* Called after each write. `key` is NULL for a binding. */
	void (*written)(struct rig *rig, enum table table, const void *key);
	void *context;
};

/* With a running agent and a synced, empty store. */
struct rig *rig_new(void);
void rig_free(struct rig *rig);
DEFINE_AUTO(struct rig *, rig_free)

void rig_stop(struct rig *rig);
void rig_start(struct rig *rig);
void rig_empty(struct rig *rig, enum table table);

/* One step. Returns false if the reconciler had not asked for one. */
bool rig_step(struct rig *rig);
void rig_reconcile(struct rig *rig);
void rig_tick(struct rig *rig);
void rig_flush(struct rig *rig);

/* One whole verification. Returns a bit for each table that needed repair. */
unsigned int rig_repair(struct rig *rig);

/* Ticks until the garbage is gone, and what did not fit has been tried again. */
void rig_rest(struct rig *rig);

void rig_apply(struct rig *rig, const char *format, ...) PRINTF(2, 3);
void rig_delete(struct rig *rig, enum kube_kind kind, const char *namespace, const char *name);

/* The pod in slot N has the addresses 10.244.1.(N+1) and fd00:244:0:1::(N+1). */
int rig_join(struct rig *rig, int slot, const char *namespace, const char *name, const char *uid,
	     char error[POLICY_ERROR_MAX]);
void rig_leave(struct rig *rig, int slot);

struct ip_addr rig_addr(const char *text);
uint32_t rig_count(const struct rig *rig, enum table table);
uint32_t rig_class(const struct rig *rig, const struct ip_addr *peer);
uint32_t rig_set(const struct rig *rig, int slot, enum direction direction);
uint32_t rig_decide(const struct rig *rig, uint32_t set, uint32_t class, uint8_t protocol,
		    uint16_t port);
uint32_t rig_decide_forwarded(const struct rig *rig, uint32_t set, uint32_t class,
			      enum family family, uint8_t protocol, uint16_t port);

/* The tables as the reconciler sees them, for meddling. */
struct policy_tables rig_tables(struct rig *rig);
struct policy_waker rig_waker(struct rig *rig);
