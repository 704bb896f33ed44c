/* The queues that keep each sender's flows in order of age. See weft/eviction.h. */
#pragma once

#include "bpf/base/maps.h"

WEFT_INLINE struct conn_queue *queue_get(__u32 number)
{
	return bpf_map_lookup_elem(&weft_queues, &number);
}

WEFT_INLINE struct conn_key *queue_slot(struct queue_page *page, __u32 position)
{
	__u64 slot = position % QUEUE_PAGE_KEYS;

	barrier_var(slot);
	if (!page || slot >= QUEUE_PAGE_KEYS)
		return NULL;
	barrier_var(page);
	return &page->keys[slot];
}

WEFT_INLINE bool queue_read(struct conn_key *out, __u32 queue, __u32 position)
{
	struct queue_page_key page = { queue, position / QUEUE_PAGE_KEYS };
	const struct conn_key *slot =
		queue_slot(bpf_map_lookup_elem(&weft_tickets, &page), position);

	if (slot)
		*out = *slot;
	return slot;
}

/*
 * Appends a flow's key to the queue that fits its state, and notes the position in its entry. If a
 * race or a lack of memory loses the key, the flow cannot be evicted, but the agent's sweep still
 * expires it.
 */
SUBPROG weft_queue_push(const struct conn_key *key, struct conn_value *orig)
{
	struct queue_page_key where;
	struct queue_page *page;
	struct conn_queue *queue;
	struct conn_key *slot;
	__u32 position;

	if (!key || !orig)
		return 0;
	where.queue = orig->state & STATE_ESTABLISHED ? QUEUE_ESTABLISHED : orig->owner.sender;
	queue = queue_get(where.queue);
	if (!queue)
		return 0;
	bpf_spin_lock(&queue->lock);
	position = queue->tail++;
	bpf_spin_unlock(&queue->lock);
	orig->orig.queue = where.queue;
	orig->orig.position = position;

	where.page = position / QUEUE_PAGE_KEYS;
	page = bpf_map_lookup_elem(&weft_tickets, &where);
	if (!page) {
		bpf_map_update_elem(&weft_tickets, &where, &zeroes.page, BPF_NOEXIST);
		page = bpf_map_lookup_elem(&weft_tickets, &where);
	}
	slot = queue_slot(page, position);
	if (slot)
		*slot = *key;
	return 0;
}

/* Takes the oldest position, and frees the page before it once that is used up. False if empty. */
WEFT_INLINE bool queue_pop(__u32 number, __u32 *position)
{
	struct conn_queue *queue = queue_get(number);
	struct queue_page_key spent;
	bool any;

	if (!queue)
		return false;
	bpf_spin_lock(&queue->lock);
	*position = queue->head;
	any = queue->head != queue->tail;
	queue->head += any;
	bpf_spin_unlock(&queue->lock);

	if (any && *position % QUEUE_PAGE_KEYS == 0) {
		spent = (struct queue_page_key){ number, (*position - 1) / QUEUE_PAGE_KEYS };
		bpf_map_delete_elem(&weft_tickets, &spent);
	}
	return any;
}
