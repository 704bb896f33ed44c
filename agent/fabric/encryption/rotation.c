/*
 * Replacing the node's key with no gap. The new key gets the other slot's device, and both keys are
 * published. Each peer moves to the new one as it hears of it, and the old device goes when all
 * have.
 */
#include <sys/param.h>

#include "agent/fabric/encryption/internal.h"
#include "lib/base/log.h"
#include "lib/base/text.h"

#define ROTATE_ANNOTATION "weft.io/rotate-key"

/* How long the old key waits for a node that neither learns the new one nor uses the old. */
#define SILENT_PEER_WAIT_S 3600

/* WireGuard shakes hands every two minutes while there is traffic. */
#define PEER_ACTIVE_S 300

/* For packets on their way, and for a peer that has the new key but has yet to write its table. */
#define RETIRE_GRACE_MS 3000

/* Each key falls due up to an eighth early, so that nodes that started together drift apart. */
int64_t rotation_due_s(const struct encryption *encryption)
{
	const struct agent *agent = encryption->agent;
	const struct device *device = &encryption->devices[encryption->current];
	const struct kube_node *node = store_node(agent->store, agent->node_name);
	const char *request = node ? labels_get(&node->meta.annotations, ROTATE_ANNOTATION) : NULL;
	int64_t interval_s =
		(int64_t)((config_duration_ms(agent->config, "wireguard.rotationInterval") + 999) /
			  1000);
	int64_t due_s = INT64_MAX, requested_s;

	if (interval_s)
		due_s = device->created_s + interval_s -
			interval_s * device->state.public_key.bytes[0] / (8 * 256);
	if (request && !text_parse_int(request, device->created_s, UINT32_MAX, &requested_s))
		due_s = MIN(due_s, requested_s + 1);
	return due_s;
}

size_t rotation_awaited(const struct encryption *encryption, int64_t now_s)
{
	bool patient =
		now_s - encryption->devices[encryption->current].created_s < SILENT_PEER_WAIT_S;
	size_t count = 0;

	for (size_t i = 0; i < encryption->members.count; i++) {
		const struct member *member = &encryption->members.items[i];

		count += !member->fault && !member->knows_key &&
			 (patient || now_s - member->old_handshake_s < PEER_ACTIVE_S);
	}
	return count;
}

static int retire_old_key(struct encryption *encryption, int64_t now_s)
{
	int err;

	if (rotation_awaited(encryption, now_s)) {
		encryption->unused_since_ms = 0;
		return 0;
	}
	if (!encryption->unused_since_ms)
		encryption->unused_since_ms = monotonic_ms();
	if (monotonic_ms() - encryption->unused_since_ms < RETIRE_GRACE_MS)
		return 0;
	err = device_remove(&encryption->context, &encryption->devices[!encryption->current]);
	if (err)
		return err;
	log_info("retired the previous WireGuard key");
	encryption->unused_since_ms = 0;
	encryption->rotations++;
	return 1;
}

/* A new key is always the younger of the two, which is how a new agent knows the current one. */
int rotation_advance(struct encryption *encryption, int64_t now_s)
{
	struct device *next = &encryption->devices[!encryption->current];
	int err;

	if (!encryption->published)
		return 0;
	if (rotation_is_under_way(encryption))
		return retire_old_key(encryption, now_s);
	if (now_s < rotation_due_s(encryption))
		return 0;
	err = device_new_key(next, now_s);
	if (!err)
		err = device_check(&encryption->context, next);
	if (err) {
		(void)device_remove(&encryption->context, next);
		return err;
	}
	log_info("rotating the WireGuard key to %s", wireguard_key_text(&next->state.public_key));
	encryption->current = next->slot;
	return 1;
}
